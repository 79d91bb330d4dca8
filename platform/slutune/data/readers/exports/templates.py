"""Fills templates such as `fly to {city}` with slot values."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from slutune.core.errors import UserError
from slutune.core.formatting import format_count, format_names
from slutune.core.hashing import hash_json
from slutune.data import limits
from slutune.data.readers.exports.builder import ExportBuilder, Labels
from slutune.data.readers.exports.builtin_values import get_builtin_values
from slutune.data.table import TEMPLATE_ID_PREFIX

MAX_ROWS_PER_TEMPLATE = 10
BRACE_PATTERN = re.compile(r"\{\s*([^{}\s][^{}]*)\}")


class Placeholder(NamedTuple):
    slot_type: str
    entity: str
    """The name of the value set, such as `AMAZON.City`. Several slot types can share one."""
    values: Sequence[str]
    """The values that the export defines for `entity`."""


type Template = list[str | Placeholder]


def parse_template(
    text: str, pattern: re.Pattern[str], resolve: Callable[[re.Match[str]], Placeholder | None]
) -> Template:
    """Split `text` at the matches of `pattern`. A match that resolves to None remains text."""
    parts: Template = []
    position = 0
    for match in pattern.finditer(text):
        if placeholder := resolve(match):
            parts += [text[position : match.start()], placeholder]
            position = match.end()
    return [*parts, text[position:]]


def deduplicate_values(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, values))))


class TemplateFiller:
    """Adds the rows of templates to `builder`. `report` must follow the last template."""

    def __init__(self, builder: ExportBuilder) -> None:
        self._builder = builder
        self._template_count = self._row_count = self._character_count = 0
        self._builtin_entities: set[str] = set()
        self._empty_entities: set[str] = set()

    def add_template(self, labels: Labels, template: Template) -> None:
        """Add up to `MAX_ROWS_PER_TEMPLATE` rows with one id, or one row if there is no slot."""
        literal_text = "".join(part for part in template if isinstance(part, str))
        placeholders = [part for part in template if isinstance(part, Placeholder)]
        if not placeholders:
            self._builder.add_example(labels, literal_text, [])
            return
        value_lists = [self._resolve_values(part, labels.language) for part in placeholders]
        if not (any(value_lists) or literal_text.strip()):
            self._builder.count_unused("templates that are only slots without values")
            return
        is_annotated = all(value_lists)
        value_lists = [
            values or [_split_identifier(part.slot_type)]
            for part, values in zip(placeholders, value_lists, strict=True)
        ]
        slot_types = [part.slot_type for part in placeholders]
        key = [part if isinstance(part, str) else [part.slot_type] for part in template]
        digest = hash_json([labels.intent, key])[:12]
        self._template_count += 1
        for values in _select_values(value_lists, int(digest, 16)):
            self._count_row(labels, len(literal_text) + sum(map(len, values)))
            remaining_values = iter(values)
            text = "".join(
                part if isinstance(part, str) else next(remaining_values) for part in template
            )
            slots = zip(slot_types, values, strict=True) if is_annotated else None
            self._builder.add_example(labels, text, slots, TEMPLATE_ID_PREFIX + digest)

    def report(self) -> None:
        if self._template_count:
            self._builder.add_warning(
                f"filled {format_count(self._template_count, 'template')} with slot values, which "
                f"gives {format_count(self._row_count, 'row')}."
            )
        if entities := sorted(self._builtin_entities):
            self._builder.add_warning(
                f"the export has no values for {format_names(entities)}, so slutune's sample "
                "values are used."
            )
        if entities := sorted(self._empty_entities):
            self._builder.add_warning(
                f"there are no values for {format_names(entities)}, so their templates have the "
                "slot's name as text, and no slots. Add values to these types."
            )

    def _resolve_values(self, placeholder: Placeholder, language: str | None) -> Sequence[str]:
        if placeholder.values:
            return placeholder.values
        values = get_builtin_values(placeholder.entity, language)
        (self._builtin_entities if values else self._empty_entities).add(placeholder.entity)
        return values

    def _count_row(self, labels: Labels, character_count: int) -> None:
        self._row_count += 1
        self._character_count += character_count
        if self._character_count > limits.MAX_TEMPLATE_CHARACTERS:
            raise UserError(
                f"{labels.location}: the filled templates have over "
                f"{limits.MAX_TEMPLATE_CHARACTERS:,} characters, which is the limit."
            )


def _select_values(value_lists: list[Sequence[str]], offset: int) -> Iterator[list[str]]:
    """Yield one value of each list per row.

    `offset` differs between templates, so that together they cover a long list. It is shifted for
    each slot, so that `from {city} to {city}` gets two cities.
    """
    for row_index in range(min(MAX_ROWS_PER_TEMPLATE, max(map(len, value_lists)))):
        yield [
            values[(offset + row_index + slot_index) % len(values)]
            for slot_index, values in enumerate(value_lists)
        ]


def _split_identifier(name: str) -> str:
    """Convert `songTitle` or `song_title` to words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]", " ", name)
