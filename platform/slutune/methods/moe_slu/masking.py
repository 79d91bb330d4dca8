"""Pre-training batches: all views of one worker's rows, then masked copies of the first two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slutune.compute.distributed import ProcessGroup
from slutune.compute.packing import PackedBatch, TokenIds, split_micro_batches
from slutune.compute.schedule import Step
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.moe_slu.inputs import pack_sequences
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.views import Corpus

MASKED_VIEW_COUNT = 2
IGNORED_LABEL = -1


class MaskedSequence(NamedTuple):
    token_ids: TokenIds
    labels: NDArray[np.int64]
    """The original ID of each token that is selected for prediction, else `IGNORED_LABEL`."""


@dataclass(frozen=True)
class MaskedMicroBatch:
    rows: slice
    """The rows of the global batch that this micro-batch contains."""
    inputs: PackedBatch
    masked_indices: Tensor
    """The indices of the tokens to predict, in the flattened `inputs`."""
    labels: Tensor
    """The original IDs of those tokens."""
    output_indices: Tensor
    """The indices of all states that a loss uses: the pooled tokens, then `masked_indices`."""

    def to(self, device: torch.device) -> Self:
        tensors = self.masked_indices, self.labels, self.output_indices
        device_tensors = (tensor.to(device, non_blocking=True) for tensor in tensors)
        return type(self)(self.rows, self.inputs.to(device), *device_tensors)


@dataclass(frozen=True)
class MaskedBatch:
    micro_batches: list[MaskedMicroBatch]
    masked_count: int
    """The number of tokens to predict, over all workers."""


@dataclass(frozen=True)
class MaskingCollator:
    params: MoeSluParams
    corpus: Corpus
    tokenizer: TextTokenizer
    vocabulary_size: int
    seed: int
    process_group: ProcessGroup
    max_tokens: int
    """The approximate token limit of one micro-batch."""

    def sample_views(self, step: Step) -> tuple[list[list[list[int]]], list[list[MaskedSequence]]]:
        """Return the tokenized views and the masked views of the global batch, as [views][rows].

        The result does not depend on the number of workers.
        """
        seed_prefix = f"pre-training {self.seed} {step.epoch}"
        views = [
            self.tokenizer.encode_texts(self.corpus.generate_view(name, step.rows, seed_prefix))
            for name in self.params.pretraining_views
        ]
        rng = np.random.default_rng([self.seed, step.number])
        special_ids = self.tokenizer.get_special_ids()
        masked_views = [
            [self._mask_sequence(sequence, special_ids, rng) for sequence in view]
            for view in views[:MASKED_VIEW_COUNT]
        ]
        return views, masked_views

    def prepare_batch(self, step: Step) -> MaskedBatch:
        views, masked_views = self.sample_views(step)
        masked_count = sum(
            int((labels != IGNORED_LABEL).sum()) for view in masked_views for _, labels in view
        )
        shard = self.process_group.get_shard_slice(len(step.rows))
        lengths = np.array([list(map(len, view)) for view in (*views, *views[:MASKED_VIEW_COUNT])])
        row_slices = (
            slice(shard.start + local_rows.start, shard.start + local_rows.stop)
            for local_rows in split_micro_batches(lengths.sum(0)[shard], self.max_tokens)
        )
        micro_batches = [self._build_micro_batch(rows, views, masked_views) for rows in row_slices]
        return MaskedBatch(micro_batches, masked_count)

    def _mask_sequence(
        self, sequence: TokenIds, special_ids: Sequence[int], rng: np.random.Generator
    ) -> MaskedSequence:
        """Select tokens at `mask_rate`. As in BERT, mask 80%, randomize 10% and keep 10%."""
        assert self.tokenizer.mask is not None
        token_ids = np.array(sequence)
        selection_samples, replacement_samples = rng.random((2, len(sequence)))
        is_maskable = [token_id not in special_ids for token_id in sequence]
        is_selected = (selection_samples < self.params.mask_rate) & is_maskable
        random_ids = rng.integers(self.vocabulary_size, size=len(sequence))
        replacement_ids = np.where(
            replacement_samples < 0.8,
            self.tokenizer.mask,
            np.where(replacement_samples < 0.9, random_ids, token_ids),
        )
        return MaskedSequence(
            np.where(is_selected, replacement_ids, token_ids).tolist(),
            np.where(is_selected, token_ids, IGNORED_LABEL),
        )

    def _build_micro_batch(
        self,
        rows: slice,
        views: Sequence[Sequence[TokenIds]],
        masked_views: Sequence[Sequence[MaskedSequence]],
    ) -> MaskedMicroBatch:
        sequences = [sequence for view in views for sequence in view[rows]]
        masked_sequences = [sequence for view in masked_views for sequence in view[rows]]
        masked_ids = [sequence.token_ids for sequence in masked_sequences]
        inputs = pack_sequences([*sequences, *masked_ids], self.tokenizer)
        label_arrays = [sequence.labels for sequence in masked_sequences]
        labels = torch.from_numpy(np.concatenate(label_arrays))
        is_selected = labels != IGNORED_LABEL
        masked_indices = inputs.token_indices[-len(labels) :][is_selected]
        pooled_indices = inputs.get_pooled_indices(self.params.pooling, len(sequences))
        output_indices = torch.cat([pooled_indices, masked_indices])
        return MaskedMicroBatch(rows, inputs, masked_indices, labels[is_selected], output_indices)
