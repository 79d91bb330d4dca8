"""Formats the summary and the statistics of a data set."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from slutune.cli.output.rows import Row, align_columns, label_lines
from slutune.core.formatting import format_count, format_names
from slutune.data.findings import format_unknown_intents
from slutune.data.summary import NO_ASR_HINT, DataSummary, ErrorRates
from slutune.data.table import get_out_of_scope_mask


def format_data_summary(summary: DataSummary) -> str:
    parts = [_format_split_counts(summary.rows), format_count(summary.intents, "intent")]
    if summary.slot_types:
        parts.append(format_count(summary.slot_types, "slot type"))
    if summary.unlabelled:
        parts.append(format_count(summary.unlabelled, "unlabeled row"))
    if summary.out_of_scope:
        parts.append(format_count(summary.out_of_scope, "out-of-scope row"))
    if error_rates := str(ErrorRates(summary.wer, summary.cer)):
        parts.append(error_rates)
    if oracle_rates := str(ErrorRates(summary.oracle_wer, summary.oracle_cer)):
        parts.append(f"oracle {oracle_rates}")
    return "; ".join(parts)


def format_evaluation_note(
    table: pa.Table, model_intents: Collection[str], *, is_test_split: bool
) -> str:
    """Describe the rows that `slutune evaluate` scored, and those with an unknown intent."""
    intent_counts = Counter(table["intent"].drop_null().to_pylist())
    row_count = intent_counts.total()
    if is_test_split:
        note = f"Scored {format_count(row_count, 'test row')}."
    else:
        note = f"Scored {format_count(row_count, 'row')}, since the data has no test split."
    if out_of_scope_count := int(get_out_of_scope_mask(table).sum()):
        note += f" Accuracy excludes {format_count(out_of_scope_count, 'out-of-scope row')}."
    if unknown_intents := sorted(intent_counts.keys() - model_intents):
        unknown_counts = {intent: intent_counts[intent] for intent in unknown_intents}
        note += f" The model lacks the intents of {format_unknown_intents(unknown_counts)}."
    return note


def format_statistics(statistics: Mapping[str, Any]) -> str:
    """Return the text that `slutune data check` prints for the result of `compute_statistics`."""
    rows = list(_generate_statistics_rows(statistics))
    return "\n".join(align_columns(rows, gap_width=1))


def _generate_statistics_rows(statistics: Mapping[str, Any]) -> Iterator[Row]:
    yield "Rows", _format_split_counts(statistics["rows"])
    if missing_splits := [split for split in ("dev", "test") if not statistics["rows"][split]]:
        yield "", f"a sweep samples {' and '.join(missing_splits)} from train"
    yield "Columns", _format_columns(statistics["columns"], statistics["ignored_columns"])
    unlabeled_rows = format_count(statistics["unlabelled"], "unlabeled row")
    yield "Intents", f"{statistics['intents']:,}; {unlabeled_rows}"
    if statistics["out_of_scope"]:
        yield "Out of scope", f"{format_count(statistics['out_of_scope'], 'row')}, not in Rows"
    yield "Slot types", f"{statistics['slot_types']:,}"
    language_lines = (
        f"{language}: {_format_split_counts(split_counts)}"
        for language, split_counts in statistics["languages"].items()
    )
    yield from label_lines("Languages", language_lines)
    yield from _format_asr_statistics(statistics)
    if counts := statistics["nbest"]:
        text = (
            f"{counts['hypotheses']:,} distinct hypotheses in {format_count(counts['rows'], 'row')}"
        )
        oracle_rates = str(ErrorRates(statistics["oracle_wer"], statistics["oracle_cer"]))
        yield "N-best", f"{text}; oracle {oracle_rates}" if oracle_rates else text
    overlaps = (
        f"{text_count:,} in {split_pair.replace('_', ' and ')}"
        for split_pair, text_count in statistics["shared_texts"].items()
    )
    yield "Shared texts", ", ".join(overlaps)
    unknown_intent_lines = [
        f"{split}: {format_unknown_intents(intent_counts)}"
        for split, intent_counts in statistics["labels_missing_from_train"].items()
        if intent_counts
    ]
    yield from label_lines("New intents", unknown_intent_lines or ["none in dev or test"])
    yield "Conflicts", f"texts with more than one intent: {statistics['conflicting_labels']:,}"
    truncated_texts = format_count(statistics["truncated"], "text")
    yield "Truncated", f"about {truncated_texts}, at {statistics['max_tokens']} tokens"
    yield from (("Note", warning) for warning in statistics["remarks"])


def _format_split_counts(split_counts: Mapping[str, int]) -> str:
    return ", ".join(f"{row_count:,} {split}" for split, row_count in split_counts.items())


def _format_columns(columns_by_role: Mapping[str, list[str]], ignored_columns: list[str]) -> str:
    roles = ", ".join(
        role if column_names == [role] else f"{role} ({', '.join(column_names)})"
        for role, column_names in columns_by_role.items()
    )
    return f"{roles}; not used: {format_names(ignored_columns)}" if ignored_columns else roles


def _format_asr_statistics(statistics: Mapping[str, Any]) -> Iterator[Row]:
    """Yield a WER row, a CER row, or both if the references have scripts of both kinds."""
    if "asr" not in statistics["columns"]:
        yield "WER", NO_ASR_HINT
        return
    texts_by_label = {}
    for name in ErrorRates._fields:
        rates = statistics[f"{name}_by_asr"] or {"": statistics[name]}
        if any(rate is not None for rate in rates.values()):
            parts = (f"{recognizer} {_format_rate(rate)}" for recognizer, rate in rates.items())
            texts_by_label[name.upper()] = ", ".join(parts).lstrip()
    *rows, (label, text) = (texts_by_label or {"WER": _format_rate(None)}).items()
    if not statistics["wer_by_asr"]:
        text += f"; empty hypotheses: {statistics['empty_hypotheses']:,}"
    yield from (*rows, (label, text))


def _format_rate(rate: float | None) -> str:
    return "unknown without references" if rate is None else f"{rate:.1%}"
