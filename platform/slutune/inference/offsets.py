"""Maps each character of a normalized text to the span of the raw text that produced it.

`preprocess_text` is treated as opaque. The raw text is split recursively at separators, and a split
is accepted only if normalizing its two parts gives the same result as normalizing the whole.
"""

import unicodedata
from collections.abc import Callable, Iterator
from heapq import nsmallest

import regex
from rapidfuzz.distance import LCSseq

type Span = tuple[int, int]
"""The (start, end) character offsets of a substring."""

_SEPARATOR_PATTERN = regex.compile(r"[^\p{L}\p{M}\p{N}]")
_MAX_SPLIT_ATTEMPTS = 16  # per segment, which bounds the cost at O(n log n)
_CLOSING_BRACKETS = {"(": ")", "[": "]", "“": "”", "«": "»"}


class OffsetMap:
    """Converts spans of `normalized_text`, which is `preprocess_text(text)`, to spans of `text`."""

    def __init__(
        self, text: str, normalized_text: str, preprocess_text: Callable[[str], str]
    ) -> None:
        self._text = text
        self._preprocess_text = preprocess_text
        # A text that is already normalized, as in evaluation, needs no mapping.
        self._character_spans = (
            None if text == normalized_text else [*self._map_segment(0, len(text), normalized_text)]
        )

    def get_raw_span(self, normalized_span: Span) -> Span:
        """Return the span of `text` for a non-empty span. It includes its own closing bracket."""
        if self._character_spans is None:
            return normalized_span
        starts, ends = zip(*self._character_spans[slice(*normalized_span)], strict=True)
        start, end = min(starts), max(ends)
        for opening, closing in _CLOSING_BRACKETS.items():
            if self._text.startswith(closing, end):
                end += self._text.count(opening, start, end) > self._text.count(closing, start, end)
        return start, end

    def extend_span(self, normalized_span: Span) -> Span:
        """Extend a span to the adjacent characters that come from the same part of `text`."""
        if (spans := self._character_spans) is None:
            return normalized_span
        raw_start, raw_end = self.get_raw_span(normalized_span)
        start, end = normalized_span
        while start > 0 and raw_start <= spans[start - 1][0] < raw_end:
            start -= 1
        while end < len(spans) and raw_start < spans[end][1] <= raw_end:
            end += 1
        return start, end

    def _map_segment(self, start: int, end: int, normalized: str) -> Iterator[Span]:
        """Yield a span for each character of `normalized`, the normalized `text[start:end]`."""
        segment = self._text[start:end]
        if not normalized:
            return
        if len(segment) == len(normalized) and segment.lower() == normalized:
            yield from ((index, index + 1) for index in range(start, end))
            return
        separators = (match.start() for match in _SEPARATOR_PATTERN.finditer(segment))
        for index in nsmallest(
            _MAX_SPLIT_ATTEMPTS, separators, key=lambda index: abs(2 * index - len(segment))
        ):
            left, right = map(self._preprocess_text, (segment[:index], segment[index + 1 :]))
            if normalized == f"{left} {right}".strip():
                yield from self._map_segment(start, start + index, left)
                if left and right:
                    yield start + index, start + index + 1
                yield from self._map_segment(start + index + 1, end, right)
                return
        for span_start, span_end in _align_characters(segment, normalized):
            yield start + span_start, start + span_end


def _align_characters(segment: str, normalized: str) -> Iterator[Span]:
    """Yield a span of `segment` for each character of `normalized`.

    A rewritten substring, such as "7" in "7am", is the span of every character of its replacement.
    An inserted character, as in "dollars" for "$5 million", has the whole segment as its span.
    """
    folded = [unicodedata.normalize("NFKC", character).lower() for character in segment]
    raw_index = normalized_index = 0
    for block in LCSseq.editops(folded, list(normalized)).as_matching_blocks():
        rewritten_span = (raw_index, block.a) if raw_index < block.a else (0, len(segment))
        yield from [rewritten_span] * (block.b - normalized_index)
        raw_index, normalized_index = block.a + block.size, block.b + block.size
        yield from ((index, index + 1) for index in range(block.a, raw_index))
