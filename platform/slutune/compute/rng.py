"""Random numbers that depend only on the seed, the step and the row.

A member's results are then independent of its cohort, of the worker count and of any resumption.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.compute.dropout import sample_dropout_mask


def create_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator whose seed is derived from `key`."""
    return torch.Generator(device).manual_seed(_derive_seed(key))


def seed_dropout(*key: int | str) -> None:
    """Seed torch's global generator, which standard modules use for dropout, from `key`.

    Their masks are reproducible for the same rows in the same forward pass, but they depend on the
    worker count.
    """
    torch.manual_seed(_derive_seed(key))


def _derive_seed(key: tuple[int | str, ...]) -> int:
    entropy = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in key]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])


@dataclass(frozen=True)
class StepRng:
    """The random numbers of one step, with an independent generator for each `name`.

    Every worker samples values for the whole batch and then selects its shard.
    """

    seed: int
    step_number: int
    row_count: int
    """The number of rows in the whole batch."""
    device: Device
    process_group: ProcessGroup

    def sample_normal(self, name: str, width: int) -> Tensor:
        """Return standard normal noise with shape [shard rows, `width`]."""
        generator = self._create_generator(name)
        noise = torch.randn(
            self.row_count, width, generator=generator, device=self.device.torch_device
        )
        return noise[self.process_group.get_shard_slice(self.row_count)].to(self.device.dtype)

    def apply_dropout(
        self, name: str, inputs: Tensor, rate: float, stream_count: int = 1
    ) -> Tensor:
        """Apply dropout to `inputs` of shape [..., `stream_count` × shard rows, width].

        The mask is broadcast over the leading dimensions, so all members use the same one.
        """
        if rate == 0:
            return inputs
        shape = (stream_count, self.row_count, inputs.shape[-1])
        mask = sample_dropout_mask(shape, rate, inputs, self._create_generator(name))
        return inputs * mask[:, self.process_group.get_shard_slice(self.row_count)].flatten(0, 1)

    def _create_generator(self, name: str) -> torch.Generator:
        return create_generator(self.seed, self.step_number, name, device=self.device.torch_device)
