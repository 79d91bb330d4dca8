"""Word error rate (WER), and character error rate (CER) for scripts without word spaces."""

from collections.abc import Iterable, Sequence

import regex
from rapidfuzz.distance import Levenshtein

UNSPACED_SCRIPT_PATTERN = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
"""Matches a character of a script without word spaces. It is valid in `regex` and in RE2."""

_UNSPACED_SCRIPT_REGEX = regex.compile(UNSPACED_SCRIPT_PATTERN)


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _UNSPACED_SCRIPT_REGEX.search(text) is not None


def compute_wer(pairs: Iterable[tuple[str, str]]) -> float | None:
    """Return the word edits per reference word over normalized (reference, hypothesis) pairs.

    Return None if the references contain no words.
    """
    return _compute_edit_rate((first.split(), second.split()) for first, second in pairs)


def compute_cer(pairs: Iterable[tuple[str, str]]) -> float | None:
    """Like `compute_wer`, for characters. Spaces are ignored, because their use varies."""
    return _compute_edit_rate(
        (first.replace(" ", ""), second.replace(" ", "")) for first, second in pairs
    )


def compute_error_rate(reference: str, hypothesis: str) -> float | None:
    """Return the CER if `reference` has a script without word spaces, and otherwise the WER."""
    compute_rate = compute_cer if has_unspaced_script(reference) else compute_wer
    return compute_rate([(reference, hypothesis)])


def _compute_edit_rate(pairs: Iterable[tuple[Sequence[str], Sequence[str]]]) -> float | None:
    edit_count = reference_length = 0
    for reference, hypothesis in pairs:
        edit_count += Levenshtein.distance(reference, hypothesis)
        reference_length += len(reference)
    return edit_count / reference_length if reference_length else None
