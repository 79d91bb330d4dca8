"""Loads YAML data files from the events of PyYAML's parser.

No tag is resolved, so `yes`, `on` and `007` remain strings and no object is constructed. Unlike
`yaml.load`, this rejects duplicate keys, does not recurse, and bounds the expansion of aliases.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import yaml

from slutune.core.errors import UserError
from slutune.data import limits

_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


class Scalar(str):
    """A string with its position in the file."""

    line_number: int
    """The line on which the value starts, from 1."""
    is_literal_block: bool
    """Whether it is a `|` block, which preserves line breaks."""

    @classmethod
    def from_event(cls, event: yaml.ScalarEvent) -> Self:
        scalar = cls(event.value)
        scalar.is_literal_block = event.style == "|"
        scalar.line_number = event.start_mark.line + 1 + scalar.is_literal_block
        return scalar


@dataclass
class _OpenCollection:
    anchor: str | None
    start_size: int
    items: list[Any] = field(default_factory=list)
    """The elements of a sequence, or the alternating keys and values of a mapping."""


def load_documents(text: str, file: str) -> list[Any]:
    """Return the documents of `text` as lists, dicts and `Scalar`s. An omitted value is None."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Common in text pasted from a web page.
    max_size = limits.MAX_YAML_EXPANSION_RATIO * len(text)
    try:
        return list(_build_documents(yaml.parse(text, _LOADER), file, max_size))
    except yaml.MarkedYAMLError as error:
        raise UserError(
            f"{file}, line {error.problem_mark.line + 1}: this is not valid YAML: {error.problem}. "
            "Check the quotes and the indentation, which must be spaces."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error


def _build_documents(events: Iterable[yaml.Event], file: str, max_size: int) -> Iterator[Any]:
    """`max_size` limits the number of characters and nodes after alias expansion."""
    stack: list[_OpenCollection] = []
    anchored_values: dict[str, tuple[Any, int]] = {}
    size = 0
    value: Any

    def create_error(message: str) -> UserError:
        return UserError(f"{file}, line {event.start_mark.line + 1}: {message}")

    for event in events:
        anchor, start_size = None, size
        if isinstance(event, yaml.ScalarEvent):
            anchor, size = event.anchor, size + len(event.value) + 1
            value = Scalar.from_event(event) if event.value or event.style else None
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) == limits.MAX_YAML_DEPTH:
                raise create_error(f"the limit is {limits.MAX_YAML_DEPTH} nesting levels.")
            stack.append(_OpenCollection(event.anchor, size))
            size += 1
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            anchor, start_size, value = collection.anchor, collection.start_size, collection.items
            if isinstance(event, yaml.MappingEndEvent):
                value = _build_mapping(value, file)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored_values:
                raise create_error(f"the alias *{event.anchor:.40} has no complete anchor above.")
            value, value_size = anchored_values[event.anchor]
            if (size := size + value_size) > max_size:
                raise create_error(
                    f"aliases expand the file to over {limits.MAX_YAML_EXPANSION_RATIO} times its "
                    "size, which is the limit."
                )
        else:
            continue
        if anchor:
            anchored_values[anchor] = value, size - start_size
        if stack:
            stack[-1].items.append(value)
        elif value is not None:
            yield value


def _build_mapping(items: list[Any], file: str) -> dict[str, Any]:
    """Omit entries whose key is not a scalar. No supported format has such a key."""
    mapping: dict[str, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if isinstance(key, Scalar):
            if key in mapping:
                raise UserError(
                    f"{file}, line {key.line_number}: the key {key!r:.60} occurs twice in one "
                    "mapping. Merge the two, or start a new list item with '- '."
                )
            mapping[key] = value
    return mapping
