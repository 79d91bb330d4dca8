"""Parses slots from JSON: entities with a value, or with character or token offsets."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import regex

from slutune.data.cells import decode_collection
from slutune.text.error_rate import UNSPACED_SCRIPT_PATTERN

# Keys are compared in lowercase and without underscores. The first key that an entity has is used.
_TYPE_KEYS = (
    *("entity", "type", "label", "labels", "slot", "category", "tag", "entitytype", "slottype"),
    *("slotname", "entityname", "entitygroup", "name"),
)
_START_KEYS = (
    *("start", "startpos", "begin", "offset", "startchar", "startoffset", "beginoffset"),
    *("startindex", "startcharindex", "startbyte", "starttoken", "tokenstart"),
)
_INCLUSIVE_END_KEYS = ("stop", "endpos", "endcharindex", "tokenend")
_END_KEYS = (
    *("end", "exclusiveend", "endchar", "endoffset", "endindex", "limitbyte", "endtoken"),
    *_INCLUSIVE_END_KEYS,
)
_SURFACE_KEYS = ("text", "surface", "word", "rawvalue")
_TOKEN_REGEX = regex.compile(r"\w+|[^\w\s]")
_CONTRACTION_TOKEN_REGEX = regex.compile(r"\w+(?:['’]\w+)*|[^\w\s]")
# An entity may end before a Korean particle, or between a number and its unit, as in "5pm".
_WORD_INTERIOR_REGEX = regex.compile(
    rf"(?:(?!{UNSPACED_SCRIPT_PATTERN}|\p{{Hangul}})[\p{{L}}\p{{M}}]){{2}}|\d\d"
)
_MAX_SAMPLED_ENTITIES = 3000


class Entity(NamedTuple):
    type: str
    value: str | None = None
    """The text of the span, or a synonym of it."""
    start: int | None = None
    end: int | None = None
    is_value_verbatim: bool = False
    """Whether the key of `value` means the span's text, so that it cannot be a synonym."""
    has_inclusive_key: bool = False
    """Whether the key of `end` is that of a format with inclusive offsets."""


class Utterance:
    """An unnormalized text, which offsets index, with its lazily computed tokenizations."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def word_spans(self) -> list[tuple[int, int]]:
        return [match.span() for match in re.finditer(r"\S+", self.text)]

    @cached_property
    def token_spans(self) -> list[tuple[int, int]]:
        return [match.span() for match in _TOKEN_REGEX.finditer(self.text)]

    @cached_property
    def contraction_spans(self) -> list[tuple[int, int]]:
        return [match.span() for match in _CONTRACTION_TOKEN_REGEX.finditer(self.text)]


type _Span = tuple[int, int] | None
type _SpanConverter = Callable[[Utterance, int, int], _Span]
"""Converts a start and an exclusive end to characters, or to None if they are out of range."""


class OffsetConvention(NamedTuple):
    unit: str
    convert_span: _SpanConverter
    is_inclusive: bool
    reads_tokens_column: bool = False

    def __str__(self) -> str:
        return f"{self.unit}, with an {'inclusive' if self.is_inclusive else 'exclusive'} end"


class _SpanText(NamedTuple):
    text: str
    splits_first_word: bool
    splits_last_word: bool

    @property
    def is_word_aligned(self) -> bool:
        """Whether the span consists of whole words."""
        has_edge_separator = self.text != self.text.strip() or self.text[0] in ",.;:!?"
        return not (self.splits_first_word or self.splits_last_word or has_edge_separator)


class EntityRow(NamedTuple):
    entities: list[Entity]
    text: Utterance
    tokens: Utterance | None
    """The cell of the tokens column."""


def parse_entities(cell: str) -> list[Entity]:
    """Raise ValueError unless `cell` is a JSON or Python collection of entities."""
    value = decode_collection(cell)
    try:
        if isinstance(value, dict):
            value = _convert_object(value)
        entities = list(map(_parse_entity, value))
        for entity in entities:  # Encoding raises for a lone surrogate.
            (entity.type + (entity.value or "")).encode()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(cell) from error
    return entities


def _convert_object(fields: dict[str, Any]) -> list[Any]:
    """Convert spaCy's {"entities": [...]}, parallel lists, or a value for each type."""
    if isinstance(fields.get("entities"), list):
        return fields["entities"]
    if all(isinstance(value, list) for value in fields.values()) and fields.keys() & _TYPE_KEYS:
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    if fields.keys() & _TYPE_KEYS and fields.keys() & {"value", *_START_KEYS}:
        return [fields]
    return [
        {"type": slot_type, "value": value}
        for slot_type, values in fields.items()
        for value in (values if isinstance(values, list) else [values])
        if value not in (None, "")
    ]


def _parse_entity(item: Any) -> Entity:
    match item:
        case [int() as first, int() as last, str() as name] | [
            str() as name,
            int() as first,
            int() as last,
        ]:
            return Entity(name, None, first, last)
        case {"type": str() as name, "value": str() as text} if len(item) == 2:
            return Entity(name, text)
    fields = {
        key.lower().replace("_", ""): value for key, value in item.items() if value is not None
    }

    def get_value(keys: Sequence[str]) -> Any:
        return next((fields[key] for key in keys if key in fields), None)

    start, end = get_value(_START_KEYS), get_value(_END_KEYS)
    if start is not None and end is None and "length" in fields:
        end = int(start) + int(fields["length"])
    elif start is None and isinstance(span := get_value(("span", "offsets")), list):
        start, end = (span[0], span[-1]) if len(span) == 2 else (None, None)
    surface = get_value(_SURFACE_KEYS)
    value = fields.get("value") if surface is None else surface
    has_offsets = start is not None and end is not None
    if not has_offsets and "value" in fields:
        value = fields["value"]
    if isinstance(value, list | dict | bool):  # a resolved value, such as a date range
        value = None
    # `entity` is the text in a LUIS prediction, which also has a `type`.
    slot_type = fields["type"] if "type" in fields else get_value(_TYPE_KEYS)
    if isinstance(slot_type, list):
        [slot_type] = slot_type
    if not isinstance(slot_type, str | int) or (value is None and not has_offsets):
        raise ValueError(item)
    return Entity(
        str(slot_type),
        None if value is None else str(value),
        int(start) if has_offsets else None,
        int(end) if has_offsets else None,
        is_value_verbatim=surface is not None,
        has_inclusive_key=any(key in fields for key in _INCLUSIVE_END_KEYS) and "end" not in fields,
    )


def _convert_characters(utterance: Utterance, start: int, end: int) -> _Span:
    return (start, end) if 0 <= start < end <= len(utterance.text) else None


def _create_code_unit_converter(encoding: str, unit_bytes: int) -> _SpanConverter:
    def convert_span(utterance: Utterance, start: int, end: int) -> _Span:
        content = utterance.text.encode(encoding)
        if not 0 <= start < end <= len(content) // unit_bytes:
            return None
        start, end = (
            len(content[: offset * unit_bytes].decode(encoding, "ignore"))
            for offset in (start, end)
        )
        return (start, end) if start < end else None

    return convert_span


def _create_token_converter(attribute: str) -> _SpanConverter:
    def convert_span(utterance: Utterance, start: int, end: int) -> _Span:
        spans = getattr(utterance, attribute)
        return (spans[start][0], spans[end - 1][1]) if 0 <= start < end <= len(spans) else None

    return convert_span


_UNITS: list[tuple[str, _SpanConverter, bool]] = [
    ("characters", _convert_characters, False),
    ("UTF-16 code units", _create_code_unit_converter("utf-16-le", 2), False),
    ("UTF-8 bytes", _create_code_unit_converter("utf-8", 1), False),
    ("the items of the tokens column", _create_token_converter("word_spans"), True),
    ("words", _create_token_converter("word_spans"), False),
    ("words and punctuation marks", _create_token_converter("contraction_spans"), False),
    ("words, clitics and punctuation marks", _create_token_converter("token_spans"), False),
]
DEFAULT_CONVENTION = OffsetConvention("characters", _convert_characters, is_inclusive=False)


def infer_convention(rows: Sequence[EntityRow]) -> OffsetConvention | None:
    """Return the convention under which the most offsets give their value, or else whole words.

    Return None if no convention fits most entities. A tie is resolved by the order of `_UNITS`.
    """
    sample = [(row, entity) for row in rows for entity in row.entities if entity.start is not None]
    if not sample:
        return DEFAULT_CONVENTION
    sample = sample[:: len(sample) // _MAX_SAMPLED_ENTITIES + 1]
    prefers_inclusive = sample[0][1].has_inclusive_key
    conventions = [
        OffsetConvention(unit, convert_span, is_inclusive, reads_tokens_column)
        for unit, convert_span, reads_tokens_column in _UNITS
        for is_inclusive in (prefers_inclusive, not prefers_inclusive)
    ]

    def count_matches(convention: OffsetConvention) -> tuple[int, int]:
        match_count = valid_count = 0
        for row, entity in sample:
            if span := _extract_span(row, entity, convention):
                is_match = _matches_value(span.text, entity)
                match_count += is_match
                valid_count += is_match or span.is_word_aligned
        return match_count, valid_count

    best_convention = max(conventions, key=count_matches)
    return best_convention if 2 * count_matches(best_convention)[1] > len(sample) else None


def resolve_value(row: EntityRow, entity: Entity, convention: OffsetConvention | None) -> str:
    """Return the text of `entity`. Raise ValueError, with a message, if its offsets are wrong."""
    if entity.start is None:
        assert entity.value is not None
        return entity.value
    span = None
    if convention:
        span = _extract_span(row, entity, convention)
        if span and _is_valid_span(span, entity):
            return span.text
        # The text may have been padded or decomposed after it was annotated.
        original_text = Utterance(unicodedata.normalize("NFC", row.text.text.lstrip()))
        original_span = _extract_span(row._replace(text=original_text), entity, convention)
        if original_span and _is_valid_span(original_span, entity):
            return original_span.text
    if entity.value and _fold_text(entity.value) in _fold_text(row.text.text):
        return entity.value
    offsets = f"the offsets {entity.start} and {entity.end} of {entity.type!r:.60}"
    if convention is None:
        raise ValueError(f"{offsets} fit neither the characters nor the tokens of the text.")
    if span is None:
        outcome = "are outside the text"
    elif entity.is_value_verbatim:
        outcome = f"give {span.text!r:.60}, not {entity.value!r:.60}"
    elif span.splits_first_word or (span.splits_last_word and span.text[0].isspace()):
        outcome = f"give {span.text!r:.60}, which splits a word"
    else:
        return span.text  # a word without its suffix, or with an adjacent space
    raise ValueError(f"{offsets} {outcome}. The column's offsets count {convention}.")


def _is_valid_span(span: _SpanText, entity: Entity) -> bool:
    return _matches_value(span.text, entity) or (
        span.is_word_aligned and not entity.is_value_verbatim
    )


def _extract_span(row: EntityRow, entity: Entity, convention: OffsetConvention) -> _SpanText | None:
    assert entity.start is not None
    assert entity.end is not None
    utterance = row.tokens if convention.reads_tokens_column else row.text
    end = entity.end + convention.is_inclusive
    if not utterance or not (span := convention.convert_span(utterance, entity.start, end)):
        return None
    text, (start, end) = utterance.text, span
    return _SpanText(text[start:end], _is_inside_word(text, start), _is_inside_word(text, end))


def _is_inside_word(text: str, offset: int) -> bool:
    return offset > 0 and _WORD_INTERIOR_REGEX.match(text, offset - 1) is not None


def _matches_value(text: str, entity: Entity) -> bool:
    if entity.value is None:
        return False
    return text == entity.value or (
        text == text.strip() and _fold_text(text) == _fold_text(entity.value)
    )


def _fold_text(text: str) -> str:
    return "".join(text.split()).casefold()
