"""Prints rows of a label and a text, and aligns table columns."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slutune.core.formatting import escape_control_characters
from slutune.storage.paths import StoragePath

type Row = tuple[str, str]
"""A label and its text. An empty label continues the previous row."""

_LABEL_WIDTH = 11
_UNLIMITED_WIDTH = 2**30

# User-supplied text is never parsed as markup, and a path is never wrapped.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_rows(rows: Iterable[Row], target_console: Console = console) -> None:
    """Print `rows` with a fixed label width, so that the output of separate calls is aligned."""
    for label, text in rows:
        line = Text.assemble((label.ljust(_LABEL_WIDTH), "bold"), escape_control_characters(text))
        line.rstrip()
        target_console.print(line, soft_wrap=True)


def label_lines(label: str, lines: Iterable[str]) -> Iterator[Row]:
    """Yield one row per line, with `label` on the first row only."""
    for index, line in enumerate(lines):
        yield label if index == 0 else "", line


def align_columns(
    rows: Sequence[Sequence[str]], *, right_aligned: Container[int] = (), gap_width: int = 2
) -> list[str]:
    """Return the lines of a table. `right_aligned` holds column indices.

    The terminal width is ignored, so no cell is wrapped or truncated.
    """
    grid = Table.grid(padding=(0, gap_width, 0, 0))
    for index in range(len(rows[0])):
        grid.add_column(justify="right" if index in right_aligned else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    lines = console.render_lines(grid, console.options.update_width(_UNLIMITED_WIDTH), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def format_relative_path(path: StoragePath | Path | str) -> str:
    """Return `path` relative to the current directory if it is inside it, and otherwise in full."""
    storage_path = path if isinstance(path, StoragePath) else StoragePath.from_uri(path)
    # Ray replaces a job's working directory when another node on the same machine unpacks it.
    with suppress(ValueError, FileNotFoundError):
        return str(Path(storage_path.path).relative_to(Path.cwd()))
    return str(storage_path)
