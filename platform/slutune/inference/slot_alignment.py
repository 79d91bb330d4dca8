"""Aligns predicted slot values to spans of the normalized text, for prediction and for scoring.

A generative decoder can repair an ASR error, but it can also output a training value in place of an
unseen one. A value that is not in the text is therefore kept only where a span is similar to it.
"""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

import regex
from rapidfuzz.distance import Indel, LCSseq

from slutune.inference.offsets import Span
from slutune.inference.predictions import Slot
from slutune.text.numbers import spell_numbers

# Selected on the dev split of slurp-tts, with benchmarks/slot_alignment.py.
_MIN_SPAN_SIMILARITY = 0.6
"""A slot is dropped if no span has this similarity to its value."""
_MAX_EXTRA_SPAN_TOKENS = 2  # ASR can split one word into several

# Scripts in which a value can start or end between any two characters.
_UNSEGMENTED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_TOKEN_PATTERN = regex.compile(rf"[{_UNSEGMENTED}]\p{{M}}*|[^\s{_UNSEGMENTED}]+")
_WORD_CHARACTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSEGMENTED}]]"
_WORD_INTERIOR_PATTERN = regex.compile(
    rf"(?<={_WORD_CHARACTER}){_WORD_CHARACTER}|(?<=\d)[.,:/]\d|(?<=\d[.,:/])\d", regex.V1
)
_DIGITS_PATTERN = regex.compile(r"\d+")
# Letters with similar sounds in English map to one letter.
_SOUND_CLASSES = str.maketrans("eiouybdgcqzvm", "aaaaaptkkksfn", "h' ")
_SOUND_REWRITES = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [("ph", "f"), ("c(?=[eiy])", "s"), ("x", "ks"), (r"gh|\Be\b", "")]
]
_REPEATED_CHARACTER_PATTERN = regex.compile(r"(.)\1+")


class AlignedSlot(NamedTuple):
    type: str
    value: str
    """The words of `span`, with the predicted repairs that they support."""
    span: Span


def align_slots(text: str, slots: Sequence[Slot]) -> list[AlignedSlot]:
    """Return those of `slots` that the normalized `text` supports, in order, with disjoint spans.

    Exact occurrences are assigned first, from the longest value to the shortest.
    """
    aligned: dict[int, AlignedSlot] = {}
    indices = [index for index, (_, value) in enumerate(slots) if value.strip()]
    indices.sort(key=lambda index: -len(slots[index][1]))
    for index in indices:
        slot_type, value = slots[index]
        if spans := _select_free_spans(_find_occurrences(text, value), aligned):
            # A decoder outputs slots in the order of the text, so prefer a later occurrence.
            min_start = max((aligned[i].span[1] for i in aligned if i < index), default=0)
            span = next((span for span in spans if span[0] >= min_start), spans[0])
            aligned[index] = AlignedSlot(slot_type, value, span)
    for index in indices:
        if index in aligned:
            continue
        slot_type, value = slots[index]
        spans = _select_free_spans(_enumerate_spans(text, value), aligned)
        similarities = [_compute_similarity(text[start:end], value) for start, end in spans]
        if spans and (similarity := max(similarities)) >= _MIN_SPAN_SIMILARITY:
            start, end = span = spans[similarities.index(similarity)]
            aligned[index] = AlignedSlot(slot_type, _apply_repairs(text[start:end], value), span)
    return [aligned[index] for index in sorted(aligned)]


def _find_occurrences(text: str, value: str) -> Iterator[Span]:
    """Yield the occurrences of `value` that neither start nor end inside a word or a number."""
    start = -1
    while (start := text.find(value, start + 1)) >= 0:
        span = start, start + len(value)
        if not any(_WORD_INTERIOR_PATTERN.match(text, pos=offset) for offset in span):
            yield span


def _enumerate_spans(text: str, value: str) -> Iterator[Span]:
    """Yield the token sequences of `text` that are not much longer than `value`."""
    tokens = [match.span() for match in _TOKEN_PATTERN.finditer(text)]
    max_token_count = len(_TOKEN_PATTERN.findall(value)) + _MAX_EXTRA_SPAN_TOKENS
    for index, (start, _) in enumerate(tokens):
        yield from ((start, end) for _, end in tokens[index : index + max_token_count])


def _select_free_spans(spans: Iterator[Span], aligned: dict[int, AlignedSlot]) -> list[Span]:
    used_spans = [slot.span for slot in aligned.values()]
    return [
        (start, end)
        for start, end in spans
        if all(end <= used_start or used_end <= start for used_start, used_end in used_spans)
    ]


def _apply_repairs(span_text: str, value: str) -> str:
    """Return `span_text` with each differing run of words taken from `value`, if it is supported.

    Runs are compared separately, so that a shared "smith" does not turn "mary" into "john".
    """
    span_words, value_words = span_text.split(), value.split()
    opcodes = SequenceMatcher(None, span_words, value_words, autojunk=False).get_opcodes()
    runs = []
    for _, span_start, span_end, value_start, value_end in opcodes:
        original = " ".join(span_words[span_start:span_end])
        repair = " ".join(value_words[value_start:value_end])
        runs.append(repair if _is_supported_repair(original, repair) else original)
    return " ".join(filter(None, runs))


def _is_supported_repair(original: str, repair: str) -> bool:
    """Return whether the two differ only in spaces, doubled letters or the spelling of numbers.

    No similarity threshold separates a misspelling from another name, such as "maria" and "mario".
    """
    if _DIGITS_PATTERN.findall(original) != _DIGITS_PATTERN.findall(repair):
        return spell_numbers(original) == spell_numbers(repair)  # A similar number is another one.
    original, repair = original.replace(" ", ""), repair.replace(" ", "")
    if _DIGITS_PATTERN.search(original) or _is_copy_error(original, repair):
        return original == repair
    return _collapse_repeats(original) == _collapse_repeats(repair)


def _collapse_repeats(text: str) -> str:
    return _REPEATED_CHARACTER_PATTERN.sub(r"\1", text)


def _is_copy_error(original: str, repair: str) -> bool:
    """Return whether `repair` only omits or repeats parts of `original`.

    A decoder does this to the subword tokens of a rare name, as in "jane" for "janek".
    """
    if len(repair) > len(original):
        return repair.startswith(original) and repair[len(original) :] in original
    return repair != original and LCSseq.similarity(original, repair) == len(repair)


def _compute_similarity(first: str, second: str) -> float:
    """Return the mean of the similarities in spelling and in sound, in [0, 1]."""
    encodings = zip(_encode_text(first), _encode_text(second), strict=True)
    return sum(Indel.normalized_similarity(*pair) for pair in encodings) / 2


@lru_cache(maxsize=1024)
def _encode_text(text: str) -> tuple[str, str]:
    """Return the spelling of `text` without spaces or digits, and its phonetic code."""
    code = text = spell_numbers(text)
    for pattern, replacement in _SOUND_REWRITES:
        code = pattern.sub(replacement, code)
    return text.replace(" ", ""), _collapse_repeats(code.translate(_SOUND_CLASSES))
