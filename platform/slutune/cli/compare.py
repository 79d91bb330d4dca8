"""The `compare` command."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from slutune.cli.options import DEFAULT_OUTPUT_DIRECTORY, OutputDirectoryOption
from slutune.core.errors import UserError
from slutune.core.formatting import escape_control_characters

if TYPE_CHECKING:
    from slutune.report.sweep_comparison import FinishedSweep

app = typer.Typer()


@app.command("compare")
def show_comparison(
    sweeps: Annotated[
        list[str],
        typer.Argument(
            metavar="SWEEP...", help="A sweep's directory, name or spec, or a directory of sweeps."
        ),
    ],
    output_uri: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    table_format: Annotated[
        Literal["table", "markdown", "latex", "csv", "json"], typer.Option("--format")
    ] = "table",
    metric: Annotated[
        Literal["accuracy", "macro_f1", "span_f1", "slu_f1"],
        typer.Option("--metric", help="The test metric of the paired differences."),
    ] = "accuracy",
) -> None:
    """Compare the models of finished sweeps, with paired intervals on the same test rows."""
    from slutune.cli.output.comparison import format_comparison
    from slutune.report.sweep_comparison import compare_sweeps

    comparisons = compare_sweeps(list(_read_sweeps(sweeps, output_uri)), metric)
    print(format_comparison(comparisons, table_format))


def _read_sweeps(arguments: Sequence[str], output_uri: str) -> Iterator[FinishedSweep]:
    """Yield each sweep once. Skip an unfinished one if its argument also matches a finished one."""
    from slutune.cli.output.rows import format_relative_path
    from slutune.orchestration.status import find_sweeps
    from slutune.report.sweep_comparison import FinishedSweep

    groups = [find_sweeps(argument, output_uri) for argument in arguments]
    names_by_path = {str(directory): directory.name for group in groups for directory in group}
    name_counts = Counter(names_by_path.values())
    sweeps_by_path: dict[str, FinishedSweep | None] = {}
    for group in groups:
        for directory in group:
            if str(directory) not in sweeps_by_path:
                is_ambiguous = name_counts[directory.name] > 1
                label = format_relative_path(directory.root) if is_ambiguous else directory.name
                sweep = sweeps_by_path[str(directory)] = FinishedSweep.read(directory, label)
                if sweep:
                    yield sweep
        unfinished_paths = [path for path in map(str, group) if not sweeps_by_path[path]]
        for path in unfinished_paths:
            message = f"{path} has no published model. Run its sweep to the end to compare it."
            if len(unfinished_paths) == len(group):
                raise UserError(message)
            print(f"Warning: {escape_control_characters(message)}", file=sys.stderr)
