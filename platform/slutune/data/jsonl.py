"""Parses JSON and JSON Lines, and normalizes object keys in the same way as column names."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from slutune.data.columns import normalize_column_name
from slutune.data.records import Record, read_text
from slutune.data.sources import Source

_FORMAT_HINT = 'Each line must be one object, such as {"text": "...", "intent": "..."}.'


def read_records(file: Source) -> Iterator[Record]:
    """Yield one record per line, and raise `UserError` at the first line that is not an object."""

    def raise_error(line_number: int, message: str) -> None:
        raise Record(str(file), line_number, {}).create_error(message)

    objects = parse_lines(read_text(file), raise_error)
    return (Record(str(file), line_number, fields) for line_number, fields in objects)


def parse_lines(
    text: str, on_error: Callable[[int, str], None]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the line number and the object of each line that is not blank.

    `on_error(line_number, message)` is called for each line that is not a JSON object.
    """
    for line_number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            fields = JSON_DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            on_error(line_number, f"{line!r:.60} is not valid JSON ({reason}). {_FORMAT_HINT}")
            continue
        if isinstance(fields, dict):
            yield line_number, fields
        else:
            on_error(line_number, _FORMAT_HINT)


def _normalize_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object with normalized keys, and raise `ValueError` if two of them are equal."""
    fields = {normalize_column_name(key): value for key, value in pairs}
    if len(fields) < len(pairs):
        key_counts = Counter(normalize_column_name(key) for key, _ in pairs)
        [(duplicate_key, _)] = key_counts.most_common(1)
        raise ValueError(f"duplicate key {duplicate_key!r:.60}")
    return fields


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_normalize_keys)
