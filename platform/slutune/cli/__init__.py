"""The command line. Each command imports its code lazily, so that `--help` and errors are fast."""

import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from slutune.cli import compare, data, k8s, models, sweeps
from slutune.core.errors import SweepError, SweepInterruptedError, UserError
from slutune.core.formatting import escape_control_characters
from slutune.core.process import configure_process, disable_info_logs
from slutune.core.version import __version__


def _print_error(message: str) -> None:
    print(escape_control_characters(message, keep_newlines=True), file=sys.stderr)


class _ErrorReportingGroup(TyperGroup):
    """Converts slutune's exceptions to one message and an exit status."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except SweepInterruptedError:
            print("Stopped. The same command resumes.")
            raise typer.Exit(130) from None
        except (UserError, SweepError) as error:
            _print_error(f"Error: {error}")
            raise typer.Exit(2 if isinstance(error, UserError) else 1) from None


app = typer.Typer(
    cls=_ErrorReportingGroup,
    help="Hyperparameter search for spoken language understanding that survives ASR errors.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(sweeps.app)
app.add_typer(compare.app)
app.add_typer(models.app)
app.add_typer(k8s.app)
app.add_typer(data.app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"slutune {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    configure_process()
    disable_info_logs()
    try:
        app(prog_name="slutune")
    except Exception:  # The message of an unexpected exception can quote the data too.
        _print_error(traceback.format_exc().rstrip())
        sys.exit(1)
