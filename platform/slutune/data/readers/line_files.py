"""Reads a directory with one file per column and one line per utterance.

Phoneme-BERT's data sets and the `seq.in` format have this layout.
"""

from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.raw_table import RawTable
from slutune.data.records import read_lines
from slutune.data.sources import Source

_LAYOUTS = (
    {
        "text": "text_original.txt",
        "asr": "en.classification.txt",
        "intent": "labels.classification.txt",
    },
    {"text": "seq.in", "slots": "seq.out", "intent": "label"},
)


def detect_layout(file_names: list[str]) -> dict[str, str] | None:
    """Return the file name of each column, or None if `file_names` match no layout.

    Only the file of the `slots` column is optional.
    """
    for layout in _LAYOUTS:
        if layout["text"] in file_names:
            return {
                role: name for role, name in layout.items() if name in file_names or role != "slots"
            }
    return None


def read_table(directory: Source, layout: dict[str, str], config: DataConfig) -> RawTable:
    for name in layout.values():
        if not (directory / name).exists():
            raise UserError(f"{directory} has {layout['text']}, but no {name}.")
    columns = {role: read_lines(directory / name, config.encoding) for role, name in layout.items()}
    row_count = max(map(_find_last_nonblank_line, columns.values()))
    # A blank line is a value, such as an empty hypothesis, so a shorter file cannot be aligned.
    if any(len(lines) < row_count for lines in columns.values()):
        counts = ", ".join(f"{layout[role]} has {len(lines)}" for role, lines in columns.items())
        raise UserError(
            f"{directory}: the files must have one line for each utterance, but {counts}."
        )
    has_unequal_lengths = len({len(lines) for lines in columns.values()}) > 1
    table = RawTable(str(directory / layout["text"]))
    for index in range(row_count):
        fields = {role: lines[index] for role, lines in columns.items()}
        if not any(value.strip() for value in fields.values()):
            continue
        line_number = index + 1
        if not fields["text"].strip():
            table.add_error(line_number, "this line is blank here, but not in the other files.")
        elif has_unequal_lengths and not fields["intent"].strip():
            table.add_error(
                line_number,
                f"this line of {layout['intent']} is blank, and the files differ in length.",
            )
        table.append_row(line_number, fields)
    return table


def _find_last_nonblank_line(lines: list[str]) -> int:
    """Return a line number from 1, or 0 if all lines are blank."""
    return max((number for number, line in enumerate(lines, start=1) if line.strip()), default=0)
