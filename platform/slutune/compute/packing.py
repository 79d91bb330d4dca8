"""Sequence packing: concatenates short sequences into rows, which minimizes padding.

A token index is an index into a [rows, width] grid after it is flattened.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slutune.compute.cpu_kernels import VECTOR_WIDTH

type TokenIds = Sequence[int]

PADDING = -1
"""The sequence index of a padding token."""


def assign_rows(lengths: Sequence[int]) -> NDArray[np.int64]:
    """Return the row index of each sequence, by best-fit decreasing bin packing.

    The row capacity is the smallest multiple of `VECTOR_WIDTH` that fits the longest sequence,
    because the cost of attention is quadratic in it.
    """
    capacity = -(-max(1, *lengths) // VECTOR_WIDTH) * VECTOR_WIDTH
    rows_by_free_space: list[list[int]] = [[] for _ in range(capacity + 1)]
    row_indices = np.empty(len(lengths), np.int64)
    row_count = 0
    for index in np.argsort(lengths, kind="stable")[::-1].tolist():
        length = lengths[index]
        free_space = next(
            (space for space in range(length, capacity) if rows_by_free_space[space]), capacity
        )
        if free_space == capacity:
            row = row_count
            row_count += 1
        else:
            row = rows_by_free_space[free_space].pop()
        rows_by_free_space[free_space - length].append(row)
        row_indices[index] = row
    return row_indices


@dataclass(frozen=True)
class TokenGrid:
    """Rows of packed sequences. These three tensors have shape [rows, width]."""

    ids: Tensor
    positions: Tensor
    """The position of each token within its sequence, from 0."""
    sequence_indices: Tensor
    """The index of each token's sequence, or `PADDING`."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=True) for tensor in vars(self).values()))

    def build_attention_mask(self, keys: TokenGrid) -> Tensor:
        """Return a boolean mask of shape [rows, width of this grid, width of `keys`].

        A token attends to the keys of its own sequence. A padding token attends to all keys.
        """
        query_sequences = self.sequence_indices[:, :, None]
        return (query_sequences == keys.sequence_indices[:, None, :]) | (query_sequences == PADDING)


def to_additive_mask(mask: Tensor) -> Tensor:
    """Convert a boolean [rows, queries, keys] mask to 0 and -inf, with a dimension for heads."""
    return torch.where(mask, 0.0, -torch.inf)[:, None]


def gather_tokens(grid: Tensor, token_indices: Tensor) -> Tensor:
    """Select tokens from `grid` of shape [rows, width, ...], as [tokens, ...]."""
    return grid.flatten(0, 1).index_select(0, token_indices)


def scatter_tokens(states: Tensor, token_indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Add `states` of shape [tokens, size] to zeros of shape [shape[0], shape[1], size]."""
    grid = states.new_zeros(shape[0] * shape[1], states.shape[-1])
    return grid.index_add_(0, token_indices, states).unflatten(0, shape[:2])


@dataclass(frozen=True)
class PackedBatch(TokenGrid):
    """A token grid, with the indices that recover its sequences."""

    token_indices: Tensor
    """The token index of every non-padding token, in sequence order."""
    start_indices: Tensor
    """The token index of each sequence's first token."""
    lengths: Tensor
    """The number of tokens in each sequence."""

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[TokenIds], row_indices: NDArray[np.int64], pad_id: int
    ) -> Self:
        """Pack each sequence into the row that `row_indices` assigns. A sequence may be empty."""
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        row_lengths = np.bincount(row_indices, lengths).astype(np.int64)
        width = max(1, int(row_lengths.max()))

        order = np.argsort(row_indices, kind="stable")
        sorted_rows = row_indices[order]
        columns = _compute_offsets(lengths[order]) - _compute_offsets(row_lengths)[sorted_rows]
        start_indices = np.empty_like(lengths)
        start_indices[order] = sorted_rows * width + columns

        sequence_indices = np.repeat(np.arange(len(sequences)), lengths)
        positions = np.arange(len(sequence_indices)) - _compute_offsets(lengths)[sequence_indices]
        token_indices = start_indices[sequence_indices] + positions
        ids = np.fromiter(chain.from_iterable(sequences), np.int64, len(sequence_indices))

        def build_grid(values: NDArray[np.int64], fill_value: int) -> Tensor:
            grid = np.full(len(row_lengths) * width, fill_value, np.int64)
            grid[token_indices] = values
            return torch.from_numpy(grid).view(-1, width)

        return cls(
            ids=build_grid(ids, pad_id),
            positions=build_grid(positions, 0),
            sequence_indices=build_grid(sequence_indices, PADDING),
            token_indices=torch.from_numpy(token_indices),
            start_indices=torch.from_numpy(start_indices),
            lengths=torch.from_numpy(lengths),
        )

    def pool_states(self, states: Tensor, pooling: Literal["first", "mean"]) -> Tensor:
        """Pool `states` of shape [rows, width, size] to fp32 vectors of shape [sequences, size]."""
        if pooling == "first":
            return gather_tokens(states, self.start_indices).float()
        flat_states = states.flatten(0, 1).float()
        # Row 0 accumulates the padding tokens, and is discarded.
        sums = flat_states.new_zeros(1 + len(self.start_indices), flat_states.shape[-1])
        sums = sums.index_add(0, self.sequence_indices.flatten() - PADDING, flat_states)
        return sums[1:] / self.lengths[:, None]

    def get_pooled_indices(self, pooling: Literal["first", "mean"], sequence_count: int) -> Tensor:
        """Return the token indices that pooling reads for the first `sequence_count` sequences."""
        if pooling == "first":
            return self.start_indices[:sequence_count]
        return self.token_indices[: int(self.lengths[:sequence_count].sum())]


def split_micro_batches(token_counts: NDArray[np.int64], max_tokens: int) -> list[slice]:
    """Split examples into contiguous slices with similar token totals.

    A slice exceeds `max_tokens` by less than the token count of its last example.
    """
    if not len(token_counts):
        return []
    batch_count = -(-int(token_counts.sum()) // max_tokens)
    target_offsets = np.arange(batch_count) * token_counts.sum() / batch_count
    starts = np.searchsorted(_compute_offsets(token_counts), target_offsets)
    boundaries = sorted({*starts.tolist(), len(token_counts)})
    return [slice(start, stop) for start, stop in pairwise(boundaries)]


def bucket_by_length(
    sequences: Sequence[TokenIds], max_tokens: int, min_tokens: float = math.inf
) -> Iterator[list[int]]:
    """Yield the indices of batches of sequences with similar lengths, shortest first.

    After padding, a batch has at most `max_tokens` tokens, unless it is a single sequence. Once a
    batch has `min_tokens` tokens, it accepts no longer sequence, so large inputs need little
    padding. With `min_tokens=0`, no sequence is padded.
    """
    bucket: list[int] = []
    width = 0
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        length = len(sequences[index])
        is_full = (len(bucket) + 1) * length > max_tokens
        if bucket and (is_full or (length > width and len(bucket) * width >= min_tokens)):
            yield bucket
            bucket = []
        bucket.append(index)
        width = length
    if bucket:
        yield bucket


def _compute_offsets(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the exclusive prefix sum of `counts`."""
    return np.cumsum(counts) - counts
