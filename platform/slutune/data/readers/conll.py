"""Reads files with one token per line, such as xSID's and MixATIS's.

Blank lines separate the utterances. The intent is in a comment, in a field of each token line, or
on a line of its own before or after the tokens.
"""

import itertools
import re

from slutune.data.config import DataConfig
from slutune.data.names import detect_split
from slutune.data.raw_table import RawTable
from slutune.data.records import read_lines
from slutune.data.sources import Source

_COMMENT_PATTERN = re.compile(r"#\s*(text|intent|id)\s*[=:](.*)", re.IGNORECASE)
_TAG_PATTERN = re.compile(r"O|[BI]-\S+")
_MISSING_SEPARATOR_MESSAGE = "another utterance begins here. Insert a blank line before it."
_FIELD_COUNT_MESSAGE = (
    "a token line must have a token and a tag, or 4 tab-separated fields: index, token, intent, "
    "tag."
)


def has_token_lines(text: str) -> bool:
    """Return whether a third or more of the lines are a token with a BIO tag."""
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    tagged_count = sum(
        len(fields) in (2, 4) and bool(_TAG_PATTERN.fullmatch(fields[-1]))
        for fields in map(_split_fields, lines)
    )
    return tagged_count > 0 and 3 * tagged_count >= len(lines)


def read_tables(file: Source, config: DataConfig) -> list[RawTable]:
    table = RawTable(str(file), split=detect_split(file.stem, is_format_1=config.is_format_1))
    lines = enumerate((line.strip() for line in read_lines(file, config.encoding)), start=1)
    for has_content, block in itertools.groupby(lines, key=lambda line: bool(line[1])):
        if has_content:
            _append_utterance(table, list(block))
    return [table]


def _split_fields(line: str) -> list[str]:
    """Only the line of four fields requires tabs, because its token may contain a space."""
    tab_fields = line.split("\t")
    if len(tab_fields) in (2, 4):
        return [field.strip() for field in tab_fields]
    fields = line.split()
    return fields if len(fields) <= 2 else []


def _append_utterance(table: RawTable, block: list[tuple[int, str]]) -> None:
    """Append the row for `block`, a list of line numbers and lines."""
    comments: dict[str, str] = {}
    tokens, tags = [], []
    intent = first_index = None
    for line_number, line in block:
        fields = _split_fields(line)
        if line[0] == "#" and not (fields[:1] == ["#"] and _TAG_PATTERN.fullmatch(fields[-1])):
            if comment := _COMMENT_PATTERN.fullmatch(line):
                if (name := comment[1].lower()) in comments:
                    table.add_error(line_number, _MISSING_SEPARATOR_MESSAGE)
                comments[name] = comment[2]
        elif len(fields) == 2:
            tokens.append(fields[0])
            tags.append(fields[1])
        elif len(fields) == 4:
            if fields[0] == first_index:
                table.add_error(line_number, _MISSING_SEPARATOR_MESSAGE)
            first_index, intent = first_index or fields[0], intent or fields[2]
            tokens.append(fields[1])
            tags.append(fields[3])
        elif len(fields) != 1 or intent or "intent" in comments or len(block) == 1:
            table.add_error(line_number, _FIELD_COUNT_MESSAGE)
        elif tokens and line_number != block[-1][0]:
            table.add_error(
                line_number,
                f"{line!r:.60} has no tag. Add one, or if it is the intent, insert a blank line "
                "after it.",
            )
        else:
            intent = line
    if tokens or "text" in comments:
        row = {"text": " ".join(tokens), "intent": intent, **comments}
        table.append_row(block[0][0], {**row, "tokens": tokens, "slots": tags or None})
