"""The commands that use a saved model or its predictions."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from slutune.cli.data import DataArgument, DataOverridesOption, resolve_data_argument
from slutune.cli.options import DEFAULT_OUTPUT_DIRECTORY, JsonOption

app = typer.Typer()

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A sweep's model/ directory, or MLflow's models:/NAME@ALIAS."
    ),
]
RegistryDirectoryOption = Annotated[
    str,
    typer.Option(
        "--out", metavar="DIR", help="The sweep's --out, whose mlflow.db resolves models:/..."
    ),
]
MethodOption = Annotated[
    str | None,
    typer.Option(
        "--method", help="my_package:MyMethod; required to load a model of a custom method."
    ),
]


@app.command("predict")
def predict_lines(
    model_location: ModelArgument,
    input_path: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="One utterance per line. Default: standard input."),
    ] = None,
    as_jsonl: Annotated[
        bool,
        typer.Option(
            "--jsonl",
            help='Each line is {"text": ...}, {"hypotheses": [...]} or an ASR service\'s JSON. '
            "The default for a .jsonl FILE.",
        ),
    ] = False,
    method: MethodOption = None,
    output_directory: RegistryDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Print each line's intent and slots, as JSON Lines."""
    from slutune import api
    from slutune.cli.lines import parse_json_batches, print_json_lines, read_line_batches

    batches = read_line_batches(input_path)  # Rejects an unreadable file before the model loads.
    model = api.load(model_location, method=method or None, out=output_directory)
    if as_jsonl or (input_path and input_path.suffix.lower() == ".jsonl"):
        for lists in parse_json_batches(batches):
            print_json_lines(model.predict_nbest(lists))
    else:
        for texts in batches:
            print_json_lines(model.predict(texts))


@app.command("evaluate")
def evaluate_model(
    model_location: ModelArgument,
    data: DataArgument,
    overrides: DataOverridesOption = None,
    as_json: JsonOption = False,
    method: MethodOption = None,
    output_directory: RegistryDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
) -> None:
    """Score a model on the test split, or on all rows if there is none.

    If DATA is a spec or the sweep's data, this uses the sweep's test split, even a sampled one.
    If rows were added to the data, the split includes its share of them.
    """
    from functools import partial

    from slutune import api
    from slutune.cli.output.data_summary import format_evaluation_note
    from slutune.core.formatting import escape_control_characters
    from slutune.results.formatting import format_scores
    from slutune.results.held_out import (
        find_format_1_sweep,
        read_evaluation_rows,
        read_held_out_rows,
    )

    config, spec = resolve_data_argument(data, overrides)
    model = api.load(model_location, method=method or None, out=output_directory)
    sweep_name = spec.name if spec else None
    find_sweep = partial(find_format_1_sweep, model_location, data, output_directory, sweep_name)
    if spec:
        rows = read_held_out_rows(spec, model.manifest, find_sweep)
    else:
        rows = read_evaluation_rows(config, model.manifest, find_sweep)
    for warning in rows.warnings:
        print(escape_control_characters(warning), file=sys.stderr)
    scores = model.evaluate(rows.table)
    note = format_evaluation_note(rows.table, model.intents, is_test_split=rows.is_test_split)
    print(note, file=sys.stderr)
    print(json.dumps(scores) if as_json else format_scores(scores))


@app.command("score")
def score_predictions(
    gold_path: Annotated[
        Path, typer.Argument(metavar="GOLD", help="SLURP's test.jsonl or devel.jsonl.")
    ],
    predictions_path: Annotated[
        Path, typer.Argument(metavar="PREDICTIONS", help="JSON Lines, keyed by file or slurp_id.")
    ],
    official: Annotated[
        bool,
        typer.Option("--official", help="Skip rows without a prediction, as SLURP's scorer does."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Score predictions with SLURP's metrics. A missing prediction counts as wrong."""
    from slutune.metrics.slurp import score_slurp_predictions
    from slutune.results.formatting import format_scores

    scores = score_slurp_predictions(gold_path, predictions_path, official=official)
    print(json.dumps(scores) if as_json else format_scores(scores))
