"""The commands that run and inspect sweeps."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from slutune.cli.options import (
    DEFAULT_OUTPUT_DIRECTORY,
    JsonOption,
    OutputDirectoryOption,
    OverridesOption,
    SpecArgument,
)
from slutune.core.errors import StorageError, UserError

if TYPE_CHECKING:
    from slutune.cli.output.progress import ConsoleCallback

app = typer.Typer()

SweepArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[SWEEP]", help="A sweep's directory, name or spec. Default: the sweep in --out."
    ),
]


@app.command("sweep")
def run_sweep(
    spec: SpecArgument,
    output_uri: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    overrides: OverridesOption = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only show what would run.")
    ] = False,
) -> None:
    """Run, resume or extend a sweep."""
    from slutune.api import sweep
    from slutune.cli.output.outcome import format_summary
    from slutune.cli.output.overview import format_dry_run
    from slutune.cli.output.rows import print_rows

    if is_dry_run:
        from slutune.orchestration.planning import build_dry_run_plan, resolve_sweep
        from slutune.orchestration.preflight import validate_encoders
        from slutune.results.identity import get_encoder_revisions

        resolved_spec, directory = resolve_sweep(spec, overrides or (), output_uri)
        revisions = get_encoder_revisions(directory, resolved_spec)
        unchecked_rows = [
            ("Unchecked", f"{model} is not cached, and Hugging Face is unavailable.")
            for model in validate_encoders(resolved_spec, revisions)
        ]
        print_rows([*format_dry_run(build_dry_run_plan(resolved_spec, directory)), *unchecked_rows])
        return
    with _show_progress() as callback:
        summary = sweep(spec, out=output_uri, overrides=overrides or (), callbacks=[callback])
    assert callback.overview is not None
    print_rows(format_summary(summary, callback.overview.searched_params))


@app.command("ablate")
def run_ablation(
    sweep: SweepArgument = None,
    output_uri: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    overrides: OverridesOption = None,
) -> None:
    """Run the method's ablations at the parameters of a finished sweep's best trial."""
    from slutune.cli.output.outcome import format_ablation
    from slutune.cli.output.rows import print_rows
    from slutune.orchestration import jobs
    from slutune.orchestration.driver_client import run_in_driver

    with _show_progress() as callback:
        job = partial(jobs.run_ablation, sweep, overrides or (), output_uri)
        table, summary = run_in_driver(job, [callback])
    print_rows(format_ablation(table, summary))


@app.command("status")
def show_status(
    sweep: Annotated[
        str | None,
        typer.Argument(
            metavar="[SWEEP]", help="A sweep's directory, name or spec. Default: all in --out."
        ),
    ] = None,
    output_uri: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    as_json: JsonOption = False,
) -> None:
    """Show a sweep's progress, from any machine that can read its results."""
    from slutune.cli.output.rows import print_rows
    from slutune.cli.output.status import format_status
    from slutune.orchestration.status import find_sweeps, get_sweep_status

    for index, status in enumerate(map(get_sweep_status, find_sweeps(sweep, output_uri))):
        if as_json:
            print(json.dumps(status.model_dump()))
            continue
        if index:
            print()
        print_rows(format_status(status))


@app.command("report")
def regenerate_report(
    sweep: SweepArgument = None, output_uri: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY
) -> None:
    """Write report.html for a finished or running sweep."""
    from slutune.orchestration.status import find_single_sweep, read_snapshot

    directory = find_single_sweep(sweep, output_uri)

    from slutune.report.render import write_report

    print(write_report(directory, read_snapshot(directory).search))


@app.command("fetch")
def fetch_inputs(spec: SpecArgument, overrides: OverridesOption = None) -> None:
    """Download a spec's models and data, for a machine that will be offline."""
    from slutune import hub
    from slutune.spec.resolved import load_spec, read_spec, resolve_spec
    from slutune.storage.paths import StoragePath
    from slutune.text.normalization import FORMAT_1_NORMALIZATION

    try:
        resolved_spec = load_spec(spec, overrides or ())
    except UserError as error:
        try:  # The spec may belong to a format 1 sweep, whose data is read less strictly.
            resolved_spec = resolve_spec(read_spec(spec, overrides or ()), FORMAT_1_NORMALIZATION)
        except UserError:
            raise error from None
    encoders = resolved_spec.encoders
    for encoder in dict.fromkeys(encoders):
        directory = hub.download_model(
            encoder.model, encoder.revision, allow_pickle=encoder.allow_pickle
        )
        print(f"{encoder.model}: {directory}")
    stage_directory = StoragePath.from_uri(DEFAULT_OUTPUT_DIRECTORY) / "stages"
    task = resolved_spec.create_task(encoders, stage_directory)
    for candidate in resolved_spec.candidates:
        for params in candidate.get_peak_params():
            candidate.method.fetch(params, resolved_spec.select_task(task, candidate))


@app.command("ui")
def start_ui(
    output_uri: Annotated[
        str, typer.Argument(metavar="[DIR]", help="The sweeps' --out directory.")
    ] = DEFAULT_OUTPUT_DIRECTORY,
    port: Annotated[int, typer.Option("--port", min=1, max=65535)] = 5000,
) -> None:
    """Serve MLflow's UI for the sweeps' runs."""
    from slutune.storage.paths import StoragePath
    from slutune.tracking.ui import serve_ui

    serve_ui(StoragePath.from_uri(output_uri), port)


@contextmanager
def _show_progress() -> Iterator[ConsoleCallback]:
    from slutune.cli.output.progress import ConsoleCallback

    # `ray job stop` and Kubernetes send SIGTERM, which stops a sweep as Ctrl-C does.
    previous_handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with ConsoleCallback() as callback:
            yield callback
    except StorageError as error:
        raise StorageError(f"{error}\nWhen that is fixed, the same command resumes.") from error
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    print()
