"""Collective operations between the workers that train one cohort."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    """Torch's default process group. With one worker, `torch.distributed` is not called."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_current(cls) -> Self:
        """Return the initialized default group, or else a group of one process."""
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls()

    def get_shard_slice(self, row_count: int) -> slice:
        """Return this worker's slice of the rows. Shards are in rank order and may be empty."""
        start = row_count * self.rank // self.world_size
        stop = row_count * (self.rank + 1) // self.world_size
        return slice(start, stop)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all workers in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_reduce_with_gradient(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all workers, with a gradient to the local term only.

        Every worker then computes the same loss, and the sum of their gradients is its gradient,
        even if the loss is nonlinear in the sum, as feature matching is in a batch mean.
        """
        if self.world_size == 1:
            return tensor
        total = self.all_reduce_sum(tensor.detach().contiguous().clone())
        return total + (tensor - tensor.detach())

    def all_gather_objects[T](self, value: T) -> list[T]:
        """Return every worker's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and broadcast its result to all workers."""
        result: list[Any] = [function() if self.rank == 0 else None]
        if self.world_size > 1:
            dist.broadcast_object_list(result)
        return result[0]
