"""Writes a table as Markdown, LaTeX or CSV. A cell's text is never interpreted by the reader."""

import csv
import io
import re
from collections.abc import Container, Sequence

from slutune.core.formatting import escape_control_characters

type Rows = Sequence[Sequence[str]]
"""The header, followed by the body."""

# GitHub also interprets $math$, :emoji:, @mentions, #references and bare URLs.
_MARKDOWN_SYNTAX_PATTERN = re.compile(r"[\\`*_\[\]<>|~&$:@#]|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # `\\` at the end of the previous row would read these as its arguments.
        **{character: f"{{{character}}}" for character in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
    }
)
_FORMULA_PATTERN = re.compile(r"\s*[=+\-@]")


def format_markdown_table(rows: Rows, right_aligned: Container[int]) -> str:
    header, *body = (
        [_MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", escape_control_characters(cell)) for cell in row]
        for row in rows
    )
    alignments = ["---:" if index in right_aligned else "---" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *body))


def format_latex_table(rows: Rows, right_aligned: Container[int]) -> str:
    """Return a `tabular` environment, which needs no package."""
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    alignments = "".join("r" if index in right_aligned else "l" for index in range(len(rows[0])))
    lines = [r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{{alignments}}}", *lines, r"\end{tabular}"])


def format_csv_table(rows: Sequence[Sequence[str | float | None]]) -> str:
    """A text that a spreadsheet would evaluate as a formula gets an apostrophe as a prefix."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        [_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return stream.getvalue().removesuffix("\n")


def _escape_latex(text: str) -> str:
    # An empty group prevents the ligature that converts -- to a dash.
    return re.sub("-(?=-)", "-{}", escape_control_characters(text).translate(_LATEX_ESCAPES))


def _escape_formula(text: str) -> str:
    text = escape_control_characters(text)
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text
