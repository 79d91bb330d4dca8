"""A whole sweep built from Ray Tune's components: `python -m stock.tuning VARIANT DIRECTORY`.

Both variants use OptunaSearch, ASHA and MLflowLoggerCallback, with one trial per core. "reused" is
a function trainable in reused actors; "trainer_per_trial" launches one TorchTrainer per trial. Both
run on slutune's embedded cluster, so Ray is imported after `connect_cluster` has set its
environment variables.
"""

import json
import math
import os
import sys
import threading
from importlib import import_module
from pathlib import Path
from typing import Any

from slutune.execution.cluster import connect_cluster
from slutune.methods.registry import load_method
from slutune.storage.uris import build_sqlite_url

_TRIALS_PER_GPU = {"dri-gan": 4, "moe-slu": 2}


def main(variant: str, directory: Path) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # As in slutune, the import of MLflow overlaps with the start of Ray.
    threading.Thread(target=import_module, args=["mlflow"]).start()
    with connect_cluster():
        (directory / f"{variant}.json").write_text(json.dumps(_run_sweep(variant, directory)))


def _run_sweep(variant: str, directory: Path) -> dict[str, Any]:
    import optuna
    import ray
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    spec, storage_directory = json.loads((directory / "spec.yaml").read_text()), directory / variant
    storage_directory.mkdir()
    method, epochs, seed = spec["method"], spec["params"]["epochs"], spec["search"]["seed"]
    search_space = {name: _to_tune_domain(entry) for name, entry in spec["params"].items()}
    defaults = load_method(method).params().model_dump(by_alias=True)
    default_sample = {
        name: defaults[name]
        for name, entry in spec["params"].items()
        if isinstance(entry, dict | list)
    }
    tracking_uri = build_sqlite_url(storage_directory / "mlflow.db")
    callbacks: list[Any] = [MLflowLoggerCallback(tracking_uri, experiment_name=variant)]

    cpu_count, gpu_count = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
    trials_per_gpu = 1 if variant == "trainer_per_trial" else _TRIALS_PER_GPU[method]
    arguments = {"method": method, "directory": directory, "seed": seed}
    if variant == "trainer_per_trial":
        trainable = tune.with_parameters(_launch_trainer, **arguments, use_gpu=gpu_count > 0)
        resources = {"cpu": 0.0, "memory": 2**20}  # A driver that reserved a CPU would deadlock.
        callbacks.append(_create_release_callback())
    else:
        trainable = tune.with_parameters(_train_trial, **arguments)
        resources = {"cpu": 1, "gpu": 1 / trials_per_gpu if gpu_count else 0}
    concurrency = min(cpu_count, gpu_count * trials_per_gpu) if gpu_count else cpu_count
    results: Any = tune.Tuner(
        tune.with_resources(trainable, resources),
        param_space=search_space,
        tune_config=tune.TuneConfig(
            metric="accuracy",
            mode="max",
            search_alg=OptunaSearch(
                sampler=optuna.samplers.TPESampler(seed=seed), points_to_evaluate=[default_sample]
            ),
            scheduler=ASHAScheduler(
                max_t=epochs, grace_period=math.ceil(epochs / 3), reduction_factor=2
            ),
            num_samples=spec["search"]["trials"],
            max_concurrent_trials=concurrency,
            reuse_actors=variant == "reused",
        ),
        run_config=tune.RunConfig(
            storage_path=str(storage_directory), callbacks=callbacks, verbose=0
        ),
    ).fit()
    if results.errors:
        raise results.errors[0]
    return {
        "dev": max(result.metrics["accuracy"] for result in results),
        "epochs": sum(result.metrics["training_iteration"] for result in results),
    }


def _to_tune_domain(entry: Any) -> Any:
    from ray import tune

    if isinstance(entry, dict):
        return (tune.loguniform if entry.get("log") else tune.uniform)(entry["low"], entry["high"])
    return tune.choice(entry) if isinstance(entry, list) else entry


def _train_trial(param_values: dict[str, Any], method: str, directory: Path, seed: int) -> None:
    from ray import tune

    from stock.trials import run_trial

    for accuracy in run_trial(method, param_values, directory, seed):
        tune.report({"accuracy": accuracy})


def _launch_trainer(
    param_values: dict[str, Any], method: str, directory: Path, seed: int, use_gpu: bool
) -> None:
    import ray.train
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def train_on_worker() -> None:
        from stock.trials import run_trial

        placement_group = ray.util.get_current_placement_group()
        assert placement_group
        for accuracy in run_trial(method, param_values, directory, seed):
            ray.train.report({"accuracy": accuracy, "placement_group": placement_group.id.hex()})

    TorchTrainer(
        train_on_worker,
        scaling_config=ray.train.ScalingConfig(num_workers=1, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            name=f"train-{tune.get_context().get_trial_id()}",
            storage_path=str(directory / "trainer_per_trial"),
            callbacks=[TuneReportCallback()],  # type: ignore[list-item]  # typed as Train v1
        ),
    ).fit()


def _create_release_callback() -> Any:
    """Return a callback that releases a stopped trial's worker.

    Ray Train does that through the dashboard, which the embedded cluster disables.
    """
    import ray
    from ray.tune import Callback
    from ray.util.placement_group import PlacementGroup

    class ReleaseCallback(Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            group_id = ray.PlacementGroupID.from_hex(trial.last_result["placement_group"])
            ray.util.remove_placement_group(PlacementGroup(group_id))

    return ReleaseCallback()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
