"""The batches and learning rate schedule of a training run. This module does not import torch."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MAX_WARMUP_STEPS = 4000  # the value in the MoE-SLU paper


@dataclass(frozen=True)
class Step:
    """The inputs of one optimizer step."""

    number: int
    """The index of the step in the whole run, from 0."""
    epoch: int
    """The epoch number, from 1."""
    rows: NDArray[np.int64]
    """The whole batch, as indices in the train split. Each worker processes one shard of it."""
    rate: float
    """The factor by which each member's learning rate is multiplied."""


@dataclass(frozen=True)
class Schedule:
    """A deterministic sequence of steps, with the rows shuffled in each epoch."""

    rows: NDArray[np.int64]
    """The row indices of one epoch."""
    batch_size: int
    seed: int
    warmup: float
    """The fraction of all steps over which the learning rate increases."""
    decays: bool
    """Whether the learning rate decreases linearly after the warmup."""

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size)

    def get_epoch_steps(self, epoch: int, total_steps: int) -> list[Step]:
        """Return the steps of `epoch`, which counts from 1, in a run of `total_steps` steps.

        Batch sizes differ by at most 1, so there is no small remainder batch.
        """
        shuffled_rows = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        batches = np.array_split(shuffled_rows, self.steps_per_epoch)
        return [
            Step(number, epoch, rows, self._compute_rate(number, total_steps))
            for number, rows in enumerate(batches, start=(epoch - 1) * len(batches))
            if number < total_steps
        ]

    def iterate_steps(self, total_steps: int) -> Iterator[Step]:
        """Yield all steps of a run of `total_steps` steps. The last epoch may be partial."""
        for epoch in range(1, math.ceil(total_steps / self.steps_per_epoch) + 1):
            yield from self.get_epoch_steps(epoch, total_steps)

    def _compute_rate(self, step_number: int, total_steps: int) -> float:
        warmup_steps = min(int(self.warmup * total_steps), _MAX_WARMUP_STEPS)
        if step_number < warmup_steps:
            return (step_number + 1) / warmup_steps
        if self.decays:
            return 1 - (step_number - warmup_steps) / (total_steps - warmup_steps)
        return 1


def prefetch_batches[T](
    prepare_batch: Callable[[Step], T], steps: Iterable[Step]
) -> Iterator[tuple[Step, T]]:
    """Yield each step with its batch, while a background thread prepares the next batch."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        yield from executor.map(lambda step: (step, prepare_batch(step)), steps, buffersize=1)
