"""Computes the accuracy breakdowns and the error list from the rows of `predictions.parquet`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import regex

from slutune.report.class_scores import ClassScores, compute_intent_scores, compute_slot_type_scores
from slutune.text.error_rate import compute_error_rate, has_unspaced_script

type PredictionRow = Mapping[str, Any]

_MAX_CONFUSIONS = 12
_MAX_ERRORS = 40
_ERROR_RATE_BINS = ["0", *(f"{low}–{low + 10}%" for low in range(0, 60, 10)), "over 60%"]


@dataclass(frozen=True)
class GroupAccuracy:
    name: str
    row_count: int
    accuracy: float


class DiffSegment(NamedTuple):
    """Consecutive words or characters of a reference or of its ASR hypothesis."""

    text: str
    is_different: bool


@dataclass(frozen=True)
class MisclassifiedRow:
    reference: list[DiffSegment]
    hypothesis: list[DiffSegment]
    separator: str
    """The text between two segments."""
    intent: str
    predicted_intent: str
    confidence: float


@dataclass(frozen=True)
class PredictionBreakdown:
    row_count: int
    error_count: int
    by_wer: list[GroupAccuracy]
    by_cer: list[GroupAccuracy]
    """The rows in scripts without word spaces, which `by_wer` excludes."""
    by_language: list[GroupAccuracy]
    """Empty if there is only one language, unless it is a zero-shot language."""
    by_intent: list[ClassScores]
    by_slot_type: list[ClassScores]
    confusions: list[tuple[tuple[str, str], int]]
    """The most frequent (intent, predicted intent) pairs, with their row counts."""
    errors: list[MisclassifiedRow]
    """The errors with the highest confidence, in descending order."""


def compute_breakdown(
    rows: Sequence[PredictionRow], trained_languages: Collection[str], *, fills_slots: bool = False
) -> PredictionBreakdown:
    error_rows = [row for row in rows if row["predicted"] != row["intent"]]
    error_counts = Counter((row["intent"], row["predicted"]) for row in error_rows)
    error_rows.sort(key=lambda row: -row["confidence"])
    by_language = _compute_group_accuracies(rows, lambda row: row["language"])
    has_zero_shot_language = trained_languages and any(
        group.name not in trained_languages for group in by_language
    )
    return PredictionBreakdown(
        row_count=len(rows),
        error_count=len(error_rows),
        by_wer=_compute_error_rate_accuracies(rows, is_unspaced=False),
        by_cer=_compute_error_rate_accuracies(rows, is_unspaced=True),
        by_language=by_language if len(by_language) > 1 or has_zero_shot_language else [],
        by_intent=compute_intent_scores(rows),
        by_slot_type=compute_slot_type_scores(rows) if fills_slots else [],
        confusions=error_counts.most_common(_MAX_CONFUSIONS),
        errors=[
            MisclassifiedRow(
                *_diff_texts(row["text"], row["asr"]),
                intent=row["intent"],
                predicted_intent=row["predicted"],
                confidence=row["confidence"],
            )
            for row in error_rows[:_MAX_ERRORS]
        ],
    )


def _compute_group_accuracies(
    rows: Sequence[PredictionRow], get_group_name: Callable[[PredictionRow], str | None]
) -> list[GroupAccuracy]:
    """Return the groups in order of name. A row whose group name is None is skipped."""
    correct_flags = defaultdict(list)
    for row in rows:
        if (name := get_group_name(row)) is not None:
            correct_flags[name].append(row["predicted"] == row["intent"])
    return [
        GroupAccuracy(name, len(flags), sum(flags) / len(flags))
        for name, flags in sorted(correct_flags.items())
    ]


def _compute_error_rate_accuracies(
    rows: Sequence[PredictionRow], *, is_unspaced: bool
) -> list[GroupAccuracy]:
    rows = [row for row in rows if has_unspaced_script(row["text"] or "") == is_unspaced]
    groups = _compute_group_accuracies(rows, _get_error_rate_bin)
    return sorted(groups, key=lambda group: _ERROR_RATE_BINS.index(group.name))


def _get_error_rate_bin(row: PredictionRow) -> str | None:
    """Return the bin of the row's error rate, if it has one. A bin includes its upper bound."""
    if row["asr"] is None or (rate := compute_error_rate(row["text"] or "", row["asr"])) is None:
        return None
    return _ERROR_RATE_BINS[min(math.ceil(round(10 * rate, 9)), len(_ERROR_RATE_BINS) - 1)]


def _diff_texts(
    reference: str | None, hypothesis: str | None
) -> tuple[list[DiffSegment], list[DiffSegment], str]:
    """Return the segments of both texts, and their separator.

    The tokens are words, or grapheme clusters in a script without word spaces. No segment is
    marked as different if a text is None.
    """
    token_pattern, separator = (
        (r"\X", "") if has_unspaced_script(reference or "") else (r"\S+", " ")
    )
    reference_tokens = regex.findall(token_pattern, reference or "")
    hypothesis_tokens = regex.findall(token_pattern, hypothesis or "")
    has_both_texts = reference is not None and hypothesis is not None
    matcher = SequenceMatcher(a=reference_tokens, b=hypothesis_tokens, autojunk=False)
    reference_segments, hypothesis_segments = [], []
    opcodes = matcher.get_opcodes()
    for tag, reference_start, reference_end, hypothesis_start, hypothesis_end in opcodes:
        is_different = has_both_texts and tag != "equal"
        if tokens := reference_tokens[reference_start:reference_end]:
            reference_segments.append(DiffSegment(separator.join(tokens), is_different))
        if tokens := hypothesis_tokens[hypothesis_start:hypothesis_end]:
            hypothesis_segments.append(DiffSegment(separator.join(tokens), is_different))
    return reference_segments, hypothesis_segments, separator
