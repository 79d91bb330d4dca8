"""Converts token sequences to the input tensors of a Hugging Face encoder."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from slutune.compute.packing import PADDING, PackedBatch, TokenIds, assign_rows, to_additive_mask
from slutune.inference.tokenizer import TextTokenizer


def assign_encoder_rows(
    sequences: Sequence[TokenIds], tokenizer: TextTokenizer
) -> NDArray[np.int64]:
    """Return each sequence's row index. Sequences share rows only if the encoder supports it."""
    if tokenizer.first_position is None:
        return np.arange(len(sequences))
    return assign_rows([len(sequence) for sequence in sequences])


def pack_sequences(sequences: Sequence[TokenIds], tokenizer: TextTokenizer) -> PackedBatch:
    row_indices = assign_encoder_rows(sequences, tokenizer)
    return PackedBatch.from_sequences(sequences, row_indices, tokenizer.pad)


def pad_sequences(sequences: Sequence[TokenIds], tokenizer: TextTokenizer) -> PackedBatch:
    """Return a batch with one sequence per row."""
    return PackedBatch.from_sequences(sequences, np.arange(len(sequences)), tokenizer.pad)


def build_encoder_inputs(batch: PackedBatch, tokenizer: TextTokenizer) -> dict[str, Tensor]:
    """Return the keyword arguments of the encoder's forward pass."""
    if tokenizer.first_position is None:
        is_token = batch.sequence_indices != PADDING
        return {"input_ids": batch.ids, "attention_mask": is_token.long()}
    return {
        "input_ids": batch.ids,
        "position_ids": batch.positions + tokenizer.first_position,
        "attention_mask": to_additive_mask(batch.build_attention_mask(batch)),
    }
