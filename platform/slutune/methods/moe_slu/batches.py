"""Fine-tuning batches: the packed views of one worker's rows, with intent and slot targets."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from slutune.compute.distributed import ProcessGroup
from slutune.compute.packing import PackedBatch, TokenIds, split_micro_batches
from slutune.compute.schedule import Step
from slutune.data.table import select_splits
from slutune.inference.labels import END_SYMBOL, LabelVocabulary
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.base import Task
from slutune.methods.moe_slu.decoder import DecoderSource
from slutune.methods.moe_slu.inputs import assign_encoder_rows
from slutune.methods.moe_slu.labels import encode_slot_targets
from slutune.methods.moe_slu.views import Corpus


@dataclass(frozen=True)
class SlotTargets:
    """Teacher-forcing data. All views use the same unedited target, so their steps are aligned."""

    source: DecoderSource
    decoder_inputs: PackedBatch
    """The targets shifted right by one symbol, repeated for each view."""
    columns: Tensor
    """The target output column at each decoder step of one view."""
    step_rows: Tensor
    """The row of each of those steps, as an index into the micro-batch."""

    def to(self, device: torch.device) -> Self:
        return type(self)(*(value.to(device) for value in vars(self).values()))


@dataclass(frozen=True)
class MicroBatch:
    start_row: int
    """The index of the first row in the global batch."""
    inputs: PackedBatch
    """The sequences in view-major order."""
    intent_indices: Tensor
    slot_targets: SlotTargets | None

    def to(self, device: torch.device) -> Self:
        slot_targets = self.slot_targets and self.slot_targets.to(device)
        return type(self)(
            self.start_row, self.inputs.to(device), self.intent_indices.to(device), slot_targets
        )


class FineTuningCollator:
    def __init__(
        self,
        view_names: list[str],
        corpus: Corpus,
        vocabulary: LabelVocabulary,
        tokenizer: TextTokenizer,
        task: Task,
    ) -> None:
        self._view_names, self._corpus, self._seed = view_names, corpus, task.seed
        self._vocabulary, self._tokenizer = vocabulary, tokenizer
        train_table = select_splits(task.table, "train")
        self._intent_indices = task.intent_numbers(train_table)
        self._slot_targets = encode_slot_targets(train_table, vocabulary.slot_types, tokenizer)
        self.labeled_rows = np.flatnonzero(self._intent_indices >= 0)

    def prepare_batch(
        self, step: Step, process_group: ProcessGroup, max_tokens: int
    ) -> list[MicroBatch]:
        """Split this worker's shard of `step.rows` into micro-batches of about `max_tokens`."""
        shard = process_group.get_shard_slice(len(step.rows))
        rows, seed_prefix = step.rows[shard].tolist(), f"fine-tuning {self._seed} {step.epoch}"
        views = [
            self._tokenizer.encode_texts(self._corpus.generate_view(name, rows, seed_prefix))
            for name in self._view_names
        ]
        token_counts = np.array([list(map(len, view)) for view in views], np.int64).sum(0)
        return [
            self._build_micro_batch(
                shard.start + row_slice.start,
                rows[row_slice],
                [sequence for view in views for sequence in view[row_slice]],
            )
            for row_slice in split_micro_batches(token_counts, max_tokens)
        ]

    def _build_micro_batch(
        self, start_row: int, rows: list[int], sequences: list[TokenIds]
    ) -> MicroBatch:
        packed_rows = assign_encoder_rows(sequences, self._tokenizer)
        inputs = PackedBatch.from_sequences(sequences, packed_rows, self._tokenizer.pad)
        targets, slot_targets = [self._slot_targets[row] for row in rows], None
        if any(targets):
            shifted_targets = [[END_SYMBOL, *target[:-1]] if target else [] for target in targets]
            decoder_sequences = shifted_targets * len(self._view_names)
            symbols = [symbol for target in targets for symbol in target]
            slot_targets = SlotTargets(
                DecoderSource.from_batch(inputs, self._vocabulary, self._tokenizer),
                PackedBatch.from_sequences(decoder_sequences, packed_rows, END_SYMBOL),
                torch.from_numpy(np.searchsorted(self._vocabulary.output_symbols, symbols)),
                torch.from_numpy(np.repeat(np.arange(len(rows)), list(map(len, targets)))),
            )
        intent_indices = torch.from_numpy(self._intent_indices[rows])
        return MicroBatch(start_row, inputs, intent_indices, slot_targets)
