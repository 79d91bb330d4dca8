"""The summary of a data set that a sweep prints and stores."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from slutune.core.formatting import escape_control_characters
from slutune.data import arrays
from slutune.data.findings import inspect_table
from slutune.data.table import (
    NBEST_COLUMN,
    count_rows,
    get_asr_columns,
    get_intents,
    get_languages,
    get_metadata,
    get_out_of_scope_mask,
    get_slot_types,
    hash_table,
    replace_column,
)
from slutune.text.error_rate import (
    UNSPACED_SCRIPT_PATTERN,
    compute_cer,
    compute_error_rate,
    compute_wer,
)

NO_ASR_HINT = "The data has no ASR hypotheses. `slutune data speak` generates them from the text."

_BATCH_ROWS = 50_000


class ErrorRates(NamedTuple):
    """Each row counts in one rate, by the script of its reference. A rate without rows is None."""

    wer: float | None
    cer: float | None

    def __str__(self) -> str:
        rates = self._asdict().items()
        return ", ".join(f"{name.upper()} {rate:.1%}" for name, rate in rates if rate is not None)


class DataSummary(BaseModel):
    """The `data` record of summary.json. The field names and their order are the file format."""

    model_config = ConfigDict(frozen=True)

    rows: dict[str, int]
    """The row count of each split."""
    unlabelled: int
    """The number of rows without an intent."""
    intents: int
    slot_types: int
    wer: float | None
    hash: str
    """The result of `hash_table`."""
    cer: float | None = None
    """The error rate of the rows in scripts without word spaces, which `wer` excludes."""
    out_of_scope: int = Field(default=0, exclude_if=lambda row_count: not row_count)
    """The number of out-of-scope rows, which `rows` and `unlabelled` exclude."""
    oracle_wer: float | None = Field(default=None, exclude_if=lambda rate: rate is None)
    """The WER of each N-best list's hypothesis with the fewest errors."""
    oracle_cer: float | None = Field(default=None, exclude_if=lambda rate: rate is None)
    warnings: list[str] = Field(default_factory=list)

    @classmethod
    def from_table(cls, table: pa.Table, warnings: Iterable[str] = ()) -> Self:
        error_rates, oracle_rates = compute_error_rates(table), compute_oracle_rates(table)
        out_of_scope_count = int(get_out_of_scope_mask(table).sum())
        return cls(
            rows=count_rows(table),
            unlabelled=table["intent"].null_count - out_of_scope_count,
            intents=len(get_intents(table)),
            slot_types=len(get_slot_types(table)),
            wer=error_rates.wer,
            hash=hash_table(table),
            cer=error_rates.cer,
            out_of_scope=out_of_scope_count,
            oracle_wer=oracle_rates.wer,
            oracle_cer=oracle_rates.cer,
            warnings=list(map(escape_control_characters, warnings)),
        )


def summarize_table(table: pa.Table, max_tokens: int | None = None) -> DataSummary:
    """Summarize a sweep's table. Its warnings include all that `slutune data check` finds."""
    return DataSummary.from_table(table, _generate_warnings(table, max_tokens))


def compute_error_rates(table: pa.Table, column: str = "asr") -> ErrorRates:
    """Return the error rates of `column` over the rows that have a reference and a hypothesis.

    Both are None if the table pairs translations.
    """
    if get_metadata(table).has_translations:
        return ErrorRates(None, None)
    pairs = table.select(["text", column]).drop_null()
    is_unspaced = arrays.match_pattern(pairs["text"], UNSPACED_SCRIPT_PATTERN)
    return ErrorRates(
        wer=compute_wer(_iterate_pairs(pairs.filter(~is_unspaced) if is_unspaced.any() else pairs)),
        cer=compute_cer(_iterate_pairs(pairs.filter(is_unspaced))),
    )


def compute_oracle_rates(table: pa.Table) -> ErrorRates:
    """Like `compute_error_rates`, with each row's most accurate hypothesis. None without lists."""
    if NBEST_COLUMN not in table.column_names:
        return ErrorRates(None, None)
    rows = table.select(["text", "asr", NBEST_COLUMN]).filter(table["text"].is_valid())
    chunks = []
    for batch in rows.to_batches(_BATCH_ROWS):
        lists = batch[NBEST_COLUMN]
        texts = arrays.build_lists(
            lists.flatten().field("text"), arrays.get_parent_indices(lists), lists
        )
        columns = (column.to_pylist() for column in (batch["text"], batch["asr"], texts))
        hypotheses = (
            _select_closest_hypothesis(reference, candidates) if candidates else hypothesis
            for reference, hypothesis, candidates in zip(*columns, strict=True)
        )
        chunks.append(pa.array(hypotheses, pa.string()))
    return compute_error_rates(replace_column(rows, "asr", pa.chunked_array(chunks, pa.string())))


def _select_closest_hypothesis(reference: str, hypotheses: list[str]) -> str:
    if reference in hypotheses:
        return reference
    return min(
        hypotheses,
        key=lambda text: compute_error_rate(reference, text) or 0 if reference else len(text),
    )


def _iterate_pairs(pairs: pa.Table) -> Iterator[tuple[str, str]]:
    batches = (batch.to_pydict().values() for batch in pairs.to_batches(_BATCH_ROWS))
    return itertools.chain.from_iterable(zip(*columns, strict=True) for columns in batches)


def _generate_warnings(table: pa.Table, max_tokens: int | None) -> Iterator[str]:
    if drawn_splits := get_metadata(table).drawn_splits:
        yield f"It has no {' or '.join(drawn_splits)} split, so that was drawn from train."
    yield from inspect_table(table, max_tokens).generate_warnings()
    has_hypotheses = table["asr"].null_count < len(table) or get_asr_columns(table)
    if not has_hypotheses and len(get_languages(table)) < 2:
        yield NO_ASR_HINT
