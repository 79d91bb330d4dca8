"""Tasks other than training that run in a worker, so that the driver never imports torch."""

import math
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Concatenate

import numpy as np
import pyarrow as pa

from slutune.core.errors import StorageError
from slutune.data.table import get_distinct_texts, replace_column, select_splits
from slutune.inference.predictions import Predictions
from slutune.methods.base import Method, Params, Runtime, Stage
from slutune.methods.figures import Figure
from slutune.methods.model_files import package_model, read_manifest, read_model_files
from slutune.metrics.cost import ModelCost
from slutune.metrics.counts import MetricCounts
from slutune.model import Model
from slutune.model_cost import measure_model_cost
from slutune.results.artifacts import ModelEvaluation
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore
from slutune.training.protocol import TrainingContext

if TYPE_CHECKING:
    from slutune.compute.device import Device

_PROBE_TEXT_COUNT = 4

type WorkerTask[**P, T] = Callable[Concatenate[TrainingContext, Device, P], T]


def find_node_problem(lease_path: StoragePath, input_paths: Sequence[StoragePath]) -> str | None:
    """Return why this node cannot work for the sweep that holds `lease_path`, or None."""
    node, lease_directory = f"The node {socket.gethostname()}", lease_path.parent
    sweep_directory, probe_name = lease_directory.parent, f".{uuid.uuid4()}"
    try:
        if not lease_path.exists():
            return f"{node} cannot access {sweep_directory}. Set --out to shared storage."
        lease_directory.write_file(probe_name, b"")
        (lease_directory / probe_name).remove_tree()
    except StorageError as error:
        return f"{node} cannot use {sweep_directory}. {error}"
    problems = (f"{node} cannot access {path}." for path in input_paths if not path.exists())
    return next(problems, None)


def run_stage(context: TrainingContext, device: Device, stage: Stage) -> None:
    stage.run(device)


def measure_device(
    context: TrainingContext, device: Device, peak_params: Sequence[Params]
) -> tuple[str, float]:
    """Return the device's name, and how many of the largest members fit in its free memory."""
    free_bytes = device.get_free_bytes()
    member_bytes = (context.method.member_bytes(params, context.task) for params in peak_params)
    return str(device), free_bytes / max(member_bytes, default=1)


def compute_test_counts(
    context: TrainingContext,
    device: Device,
    model_directories: Sequence[StoragePath],
    test_table: pa.Table,
) -> list[dict[str, MetricCounts]]:
    scorer, counts = None, []
    for directory in model_directories:
        model = _load_model(context, device, directory)
        scorer = scorer or model.create_scorer(test_table)
        counts.append(scorer.compute_counts(model.predictor.predict(scorer.texts)))
    return counts


def compute_version_counts(
    context: TrainingContext,
    device: Device,
    model_directory: StoragePath,
    test_table: pa.Table,
    methods: Mapping[str, Method[Any]],
) -> dict[str, MetricCounts]:
    """Score a model of any sweep. Its method must be built in, or else in `methods`."""
    method = methods.get(read_manifest(model_directory).method)
    model = Model.load(model_directory, method=method, device=device)
    scorer = model.create_scorer(test_table)
    return scorer.compute_counts(model.predictor.predict(scorer.texts))


def predict_texts(
    context: TrainingContext, device: Device, model_directory: StoragePath, texts: Sequence[str]
) -> Predictions:
    return _load_model(context, device, model_directory).predictor.predict(texts)


def measure_cost(
    context: TrainingContext, device: Device, model_directory: StoragePath
) -> ModelCost:
    dev_table = select_splits(context.task.table, "dev")
    return measure_model_cost(model_directory, dev_table, context.method)


def measure_untrained_cost(context: TrainingContext, device: Device, params: Params) -> ModelCost:
    """Measure an untrained model of one row per intent and no slots, which is a lower bound."""
    from slutune.compute.distributed import ProcessGroup
    from slutune.training.serialization import serialize_model

    train_table = select_splits(context.task.table, "train")
    intent_numbers, first_rows = np.unique(context.task.intent_numbers(train_table), True)
    table = train_table.take(first_rows[intent_numbers >= 0])
    if context.method_name == "linear":  # Its size depends on the train split's vocabulary.
        table = train_table
    table = replace_column(table, "slots", pa.nulls(len(table), table["slots"].type))
    with TemporaryDirectory() as temporary_directory:
        directory = StoragePath.from_path(Path(temporary_directory))
        task = replace(context.task, table=table, stages=StageStore(directory / "stages", math.inf))
        runtime = Runtime(device, ProcessGroup(), SilentMonitor(), math.inf)
        learner = context.method.learner([params], task, runtime)
        files = serialize_model(context, params, learner.export(0))
        (directory / "model").commit_files({**learner.files, **files})
        return measure_cost(context, device, directory / "model")


class SilentMonitor:
    def working(self, activity: str) -> bool:
        return False

    def note(self, text: str) -> None:
        pass


def stage_model(
    context: TrainingContext,
    device: Device,
    model_directory: StoragePath,
    staging_directory: StoragePath,
    test_table: pa.Table,
) -> ModelEvaluation:
    """Calibrate the model on dev, evaluate it, and write a verified copy to `staging_directory`."""
    model = _load_model(context, device, model_directory)
    model = model.calibrate_temperature(select_splits(context.task.table, "dev"))
    evaluation = ModelEvaluation(*model.evaluate_with_predictions(test_table))
    manifest = model.manifest.model_copy(update={"temperature": model.temperature})
    del model  # frees its device memory
    package_model(model_directory, manifest, staging_directory)
    verify_model(context, device, staging_directory)
    return evaluation


def verify_model(context: TrainingContext, device: Device, model_directory: StoragePath) -> None:
    """Load the model as a user does, without the stage cache, and predict a few dev texts."""
    model = Model.load(model_directory, method=context.method, device=device)
    model.predict(get_distinct_texts(select_splits(context.task.table, "dev"))[:_PROBE_TEXT_COUNT])


def compute_figures(
    context: TrainingContext, device: Device, model_directory: StoragePath, test_table: pa.Table
) -> Sequence[Figure]:
    saved = read_model_files(model_directory).to_saved(context.method)
    return context.method.figures(saved, replace(context.task, table=test_table), device)


def _load_model(context: TrainingContext, device: Device, directory: StoragePath) -> Model:
    return Model.load(directory, method=context.method, device=device, stages=context.task.stages)
