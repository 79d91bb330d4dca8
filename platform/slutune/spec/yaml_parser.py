"""Parses YAML 1.2 with limits on its size and depth."""

from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from slutune.core.errors import UserError

# The shipped specs have fewer than 1,000 bytes, 4 levels and 100 values.
MAX_SPEC_BYTES = 64_000
MAX_DEPTH = 20
MAX_VALUE_COUNT = 10_000


def parse_yaml(text: str, source_name: str) -> Any:
    """Parse `text`, or raise a `UserError` whose message starts with `source_name`."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # Common in text pasted from a web page.
    try:
        _validate_size(text, source_name)
        return YAML(typ="safe", pure=True).load(text)  # In YAML 1.2, 1e-5 is a number.
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(
            f"{source_name}{line}: this is not valid YAML: {error.problem}.{hint}"
        ) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{source_name}: this is not valid YAML: {error}") from None


def _validate_size(text: str, source_name: str) -> None:
    """Check the depth and the value count after alias expansion, without constructing a value."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            # An alias of an open collection is recursive, so it must exceed the limit.
            anchor_sizes[event.anchor] = MAX_VALUE_COUNT
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if isinstance(event, events.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, events.NodeEvent):
            value_count += 1
        location = f"{source_name}, line {event.start_mark.line + 1}"
        if len(open_collections) > MAX_DEPTH:
            raise UserError(
                f"{location}: the YAML is nested too deeply. The limit is {MAX_DEPTH} levels."
            )
        if value_count > MAX_VALUE_COUNT:
            raise UserError(
                f"{location}: the YAML is too large. The limit is {MAX_VALUE_COUNT:,} values, "
                "with aliases expanded."
            )
