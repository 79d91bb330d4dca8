"""Reads and writes result files. `summary.json` is written after the files that it describes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter
from pydantic_core import to_json

from slutune.core.errors import UserError
from slutune.inference.manifest import MANIFEST_FILE
from slutune.methods.figures import Figure
from slutune.methods.model_files import is_model_intact
from slutune.metrics.objective import Scores
from slutune.results.records import Record, TrialHistory
from slutune.results.summary import TRIALS_FILE, AblationTable, SweepSummary
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.checksums import CorruptFileError, read_parsed_file

SUMMARY_FILE = "summary.json"
ABLATION_FILE = "ablation.json"
REPORT_FILE = "report.html"
STAGING_DIRECTORY = ".model"
ENSEMBLE_STAGING_DIRECTORY = ".ensemble"
REGISTRATION_DIRECTORY_PREFIX = ".mlflow-"
_PREDICTIONS_FILE = "predictions.parquet"
_FIGURES_FILE = "figures.json"
_MODEL_MANIFEST = f"model/{MANIFEST_FILE}"


@dataclass(frozen=True)
class ModelEvaluation:
    """The test results of the model to publish."""

    test: Scores
    predictions: pa.Table


def read_recomputable_record[R: Record](
    directory: SweepDirectory, file_name: str, record_type: type[R]
) -> R | None:
    """Return the record, or None if its file is missing or corrupt."""
    try:
        return directory.read_record(file_name, record_type)
    except UserError as error:
        if error.__cause__ is None:  # The file parsed, but has a newer format.
            raise
        return None


def read_summary(directory: SweepDirectory) -> SweepSummary | None:
    summary = directory.read_record(SUMMARY_FILE, SweepSummary)
    return summary and summary.model_copy(update={"directory": directory.location})


def read_published_summary(directory: SweepDirectory) -> SweepSummary | None:
    """Return the summary if it has a best trial and every file of `publish_model` is intact."""
    summary = read_recomputable_record(directory, SUMMARY_FILE, SweepSummary)
    if not summary or not summary.best or not (directory / _FIGURES_FILE).exists():
        return None
    with suppress(CorruptFileError):
        read_figures(directory)
        has_predictions = read_predictions(directory) is not None
        if has_predictions and is_model_intact(directory / "model", is_published=True):
            return summary
    return None


def read_ablation(directory: SweepDirectory, summary: SweepSummary) -> AblationTable | None:
    """Return the ablation table, unless the best trial's parameters have changed since."""
    table = read_recomputable_record(directory, ABLATION_FILE, AblationTable)
    if table and summary.best and summary.best.params.items() <= table.whole.params.items():
        return table
    return None


def read_figures(directory: SweepDirectory) -> list[Figure]:
    if not (directory / _FIGURES_FILE).exists():
        return []
    return read_parsed_file(directory.root, _FIGURES_FILE, TypeAdapter(list[Figure]).validate_json)


def read_predictions(directory: SweepDirectory) -> pa.Table | None:
    if not (directory / _PREDICTIONS_FILE).exists():
        return None
    return read_parsed_file(directory.root, _PREDICTIONS_FILE, _parse_table)


def remove_temporary_directories(directory: SweepDirectory) -> None:
    """Delete those that a killed driver left. The caller must hold the sweep's lease."""
    for name in (entry.base_name for entry in directory.root.list_entries()):
        is_staging = name in (STAGING_DIRECTORY, ENSEMBLE_STAGING_DIRECTORY)
        if is_staging or name.startswith(REGISTRATION_DIRECTORY_PREFIX):
            (directory / name).remove_tree()


def publish_model(
    directory: SweepDirectory, evaluation: ModelEvaluation, figures: Sequence[Figure]
) -> None:
    """Move the model in `STAGING_DIRECTORY` to `model/`, and write its test results.

    Its manifest moves last. A full disk therefore loses no model, and `model/` never mixes the
    files of two models.
    """
    staging_directory = directory / STAGING_DIRECTORY
    file_paths = [path for path in staging_directory.list_file_paths() if path != MANIFEST_FILE]
    for stale_name in (SUMMARY_FILE, _MODEL_MANIFEST, "model"):
        (directory / stale_name).remove_tree()
    for path in [*file_paths, MANIFEST_FILE]:
        (staging_directory / path).move_to(directory / "model" / path)
    staging_directory.remove_tree()
    directory.root.write_file(_PREDICTIONS_FILE, _serialize_table(evaluation.predictions))
    directory.root.write_file(_FIGURES_FILE, to_json(figures, indent=2))


def write_summary(directory: SweepDirectory, summary: SweepSummary, history: TrialHistory) -> None:
    """Write `trials.parquet` and `summary.json`, and remove an outdated ablation table."""
    if not read_ablation(directory, summary):
        (directory / ABLATION_FILE).remove_tree()
    directory.root.write_file(TRIALS_FILE, _serialize_table(_build_trials_table(history)))
    directory.write_record(SUMMARY_FILE, summary)


def _build_trials_table(history: TrialHistory) -> pa.Table:
    rows = []
    param_names = dict.fromkeys(name for trial in history.trials for name in trial.params)
    for trial in history.trials:
        best_epoch = trial.best_epoch
        dev_scores = best_epoch.dev if best_epoch else {}
        rows.append(
            {
                "number": trial.number,
                **({"candidate": trial.candidate} if trial.candidate else {}),
                "state": trial.state,
                "value": history.get_value(trial),
                "epochs_run": len(trial.epochs),
                "best_epoch": best_epoch and best_epoch.number,
                **{f"params.{name}": trial.params.get(name) for name in param_names},
                **{f"dev.{name}": score for name, score in dev_scores.items()},
                "cohort": trial.cohort,
                "seconds": (trial.ended_at or trial.started_at) - trial.started_at,
                "note": trial.note,
            }
        )
    # A trial that failed in its first epoch has no scores, and the candidates' metrics may differ.
    column_names = dict.fromkeys(
        name for row in sorted(rows, key=len, reverse=True) for name in row
    )
    return pa.table({name: [row.get(name) for row in rows] for name in column_names})


def _parse_table(content: bytes) -> pa.Table:
    return pq.read_table(pa.BufferReader(content), page_checksum_verification=True)


def _serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, write_page_checksum=True)
    return sink.getvalue().to_pybytes()
