"""Formats counts, name lists and durations for messages, and escapes control characters."""

import re
from collections.abc import Sequence

GREEK_TO_PARAM_NAME = {"λ": "lambda", "γ": "gamma", "τ": "tau", "α": "alpha", "β": "beta"}

CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
"""C0 and C1 controls, line and paragraph separators, and bidirectional overrides."""

_MAX_LISTED_NAMES = 30


def escape_control_characters(text: str, *, keep_newlines: bool = False) -> str:
    """Replace each control character with its Python escape, so that a terminal shows it."""
    if keep_newlines:
        return "\n".join(map(escape_control_characters, text.split("\n")))
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_count(count: float, noun: str) -> str:
    """Return `count` followed by `noun` in the singular or plural: "1 row", "1,200 rows"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, truncating the list, and truncating and escaping each name."""
    text = ", ".join(f"{name:.40}" for name in names[:_MAX_LISTED_NAMES]) or "none"
    text = escape_control_characters(text)
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_duration(seconds: float) -> str:
    minutes, remaining_seconds = divmod(max(0, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {remaining_seconds} s" if minutes else f"{remaining_seconds} s"
