"""Decides whether an empty ASR cell is the hypothesis for silence, or a missing hypothesis."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import UserError
from slutune.data import arrays
from slutune.data.config import DataConfig
from slutune.data.names import SPLITS
from slutune.data.raw_table import RawTable
from slutune.data.table import get_asr_columns, get_metadata
from slutune.text.normalization import FORMAT_1_NORMALIZATION

# 0.3% of the hypotheses in Phoneme-BERT's ATIS are empty. The limit is an estimate.
_MAX_SILENCE_FRACTION = 0.02
_EMPTY_ASR_HINT = (
    "If these rows were not transcribed, add --set data.empty_asr=missing. If the recognizer "
    "returned no words for them, add --set data.empty_asr=silence."
)


def resolve_empty_cells(hypotheses: pa.Array, config: DataConfig) -> pa.Array:
    """Return `hypotheses` with null for each empty string, if `data.empty_asr` is `missing`."""
    if config.empty_asr != "missing":
        return hypotheses
    return arrays.nullify_unless(hypotheses, arrays.is_nonempty(hypotheses))


def validate_empty_cell_count(
    raw_table: RawTable,
    hypotheses: Mapping[str, pa.Array],
    texts: pa.Array,
    splits: pa.Array,
    config: DataConfig,
) -> None:
    """Raise UserError if a format without nulls has too many empty ASR cells to be silence.

    The limit applies to the file and to each of its `splits`. `texts` are normalized references.
    """
    if raw_table.supports_null or config.empty_asr:
        return
    row_masks = {"rows": np.ones(len(raw_table), bool)}
    row_masks |= {f"{split} rows": arrays.is_in(splits, [split]) for split in SPLITS}
    for column_name, column in hypotheses.items():
        for row_noun, row_mask in row_masks.items():
            if len(indices := _find_excess_empty_rows(column, texts, row_mask)):
                raise UserError(
                    f"{raw_table.file}: '{column_name}' is empty in {len(indices):,} of "
                    f"{row_mask.sum():,} {row_noun}, first in {raw_table.unit} "
                    f"{raw_table.line_numbers[int(indices[0])]}. {_EMPTY_ASR_HINT}"
                )


def detect_empty_hypotheses(table: pa.Table) -> Iterator[str]:
    """Yield a warning for each ASR column with a split that exceeds the limit on silence."""
    metadata = get_metadata(table)
    if metadata.is_empty_asr_set:
        return
    hint = _EMPTY_ASR_HINT
    if metadata.normalization == FORMAT_1_NORMALIZATION:
        hint += " The value missing changes the data hash, so it requires a new sweep name."
    row_masks = {split: arrays.is_in(table["split"], [split]) for split in SPLITS}
    for column_name in get_asr_columns(table).values() or ["asr"]:
        if counts := [
            f"{len(indices):,} of {row_mask.sum():,} {split} rows"
            for split, row_mask in row_masks.items()
            if len(indices := _find_excess_empty_rows(table[column_name], table["text"], row_mask))
        ]:
            yield f"'{column_name}' is empty (read as silence) in {', '.join(counts)}. {hint}"


def _find_excess_empty_rows(
    hypotheses: pa.Array, texts: pa.Array, row_mask: arrays.Mask
) -> arrays.Indices:
    """Return the indices of the empty hypotheses in `row_mask`, or none if within the limit.

    An empty hypothesis is not counted if its reference has no word.
    """
    is_empty = arrays.to_mask(pc.equal(hypotheses, "")) & arrays.is_nonempty(texts) & row_mask
    return np.flatnonzero(
        is_empty & (is_empty.sum() > max(1, _MAX_SILENCE_FRACTION * row_mask.sum()))
    )
