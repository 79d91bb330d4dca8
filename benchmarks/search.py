"""Compares the dev accuracy of cohorts and halving with that of slower searches, over seeds.

Every search runs in this process, on one thread and without Ray. See docs/performance.md.
"""

import argparse
import json
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory

import optuna
import torch

from harness import sweeps, workloads
from harness.reporting import StreamingTable, print_environment
from harness.sweeps import PreparedSweep
from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.core.process import configure_process
from slutune.orchestration.session import create_schedulers
from slutune.results.identity import initialize_sweep
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.sampling import build_distributions
from slutune.spec.resolved import load_spec
from slutune.storage.paths import StoragePath
from slutune.training.loop import train_cohort
from stock import trials

_DEFAULT_SEARCH, _STOCK_SEARCH = "cohorts, halving", "stock TPE, ASHA"
_SLOWER_SEARCH_OVERRIDES = {
    "TPE, sequential": ["search.cohort=1", "search.halving=off"],
    "random": ["search.sampler=random", "search.halving=off"],
}
_ROW_COUNTS = {"train": 1536, "dev": 1091, "test": 8}
_ENCODERS = [{"model": "distilbert/distilroberta-base"}, "sentence-transformers/all-MiniLM-L6-v2"]
_TUNE_TRIAL_ID = "local"


@dataclass(frozen=True)
class SearchTrace:
    epochs: Sequence[tuple[float, float]]
    """For each epoch of each trial, the seconds since the search started and the dev accuracy."""

    @property
    def seconds(self) -> float:
        return max(seconds for seconds, _ in self.epochs)

    def get_best_accuracy(self, max_seconds: float = math.inf) -> float:
        """Return the best dev accuracy within `max_seconds`, in percent."""
        accuracies = (accuracy for seconds, accuracy in self.epochs if seconds <= max_seconds)
        return 100 * max(accuracies, default=0)


def main() -> None:
    options = _parse_arguments()
    configure_process()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    print_environment(Device.select_best(), thread_count=1)
    search_config = {"trials": options.trials, "cohort": math.ceil(options.trials / 4)}
    overrides = {"encoders": _ENCODERS, "params": {"width": 128}, "search": search_config}
    dataset, traces_by_seed = sweeps.read_trec6(options.data), []
    with TemporaryDirectory() as directory:
        sweep = sweeps.prepare_sweep(
            "dri_gan_small", dataset, _ROW_COUNTS, overrides, Path(directory)
        )
        trials.save_inputs("dri-gan", sweep.task, sweep.output_directory)
        print("\nBest dev accuracy: at the end / within the time that cohorts and halving took.")
        search_names = [_DEFAULT_SEARCH, *_SLOWER_SEARCH_OVERRIDES, _STOCK_SEARCH]
        table = StreamingTable({"seed": 4} | dict.fromkeys(search_names, 19))
        for seed in range(options.seeds):
            traces = {_DEFAULT_SEARCH: _run_slutune_search(sweep, seed, [])}
            for name, search_overrides in _SLOWER_SEARCH_OVERRIDES.items():
                traces[name] = _run_slutune_search(sweep, seed, search_overrides)
            max_seconds = traces[_DEFAULT_SEARCH].seconds
            traces[_STOCK_SEARCH] = _run_stock_search(sweep, seed, max_seconds)
            table.print_row(seed, *(_format_trace(trace, max_seconds) for trace in traces.values()))
            traces_by_seed.append(traces)
    _print_summary(traces_by_seed)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_data_option(parser, "phoneme-bert/trec6")
    parser.add_argument("--seeds", type=int, default=6, help="at least 2")
    parser.add_argument("--trials", type=int, default=24)
    return parser.parse_args()


def _run_slutune_search(sweep: PreparedSweep, seed: int, overrides: Sequence[str]) -> SearchTrace:
    resolved_spec = load_spec(sweep.spec_path, [f"search.seed={seed}", *overrides])
    spec, task = resolved_spec.spec, replace(sweep.task, seed=seed, stage_seed=seed)
    with TemporaryDirectory() as output_directory:
        directory = SweepDirectory(StoragePath.from_path(Path(output_directory)), spec.name)
        initialize_sweep(directory, resolved_spec, task.encoders)
        scheduler, _ = create_schedulers(resolved_spec, task, directory, threading.Event())
        scheduler.member_capacities[""] = 1  # Cohorts have one trial unless the spec sets a size.
        start_time = time.time()
        while cohort := scheduler.assign_cohort(_TUNE_TRIAL_ID):
            train_cohort(cohort, scheduler.context, scheduler, Device.select_best(), ProcessGroup())
            scheduler.release_cohort(_TUNE_TRIAL_ID)
    epochs = (epoch for trial in scheduler.trials for epoch in trial.epochs)
    return SearchTrace([(epoch.time - start_time, epoch.dev["accuracy"]) for epoch in epochs])


def _run_stock_search(sweep: PreparedSweep, seed: int, max_seconds: float) -> SearchTrace:
    """Run trials for `max_seconds` in an in-memory study, with Optuna's ASHA pruner."""
    space, epochs, start_time = sweep.resolved_spec.space, [], time.time()
    pruner = optuna.pruners.SuccessiveHalvingPruner(
        min_resource=math.ceil(space.fixed["epochs"] / 3), reduction_factor=2
    )
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.enqueue_trial(space.get_default_sample())
    while time.time() - start_time < max_seconds:
        trial = study.ask(build_distributions(space))
        param_values = space.resolve_params(trial.params)
        accuracies = trials.run_trial("dri-gan", param_values, sweep.output_directory, seed)
        for epoch_number, accuracy in enumerate(accuracies, start=1):
            epochs.append((time.time() - start_time, accuracy))
            trial.report(accuracy, epoch_number)
            if trial.should_prune():
                break
        study.tell(trial, accuracy)  # OptunaSearch also reports a pruned trial as complete.
    epochs = [(seconds, accuracy) for seconds, accuracy in epochs if seconds <= max_seconds]
    return SearchTrace(epochs or [(max_seconds, 0)])


def _format_trace(trace: SearchTrace, max_seconds: float) -> str:
    accuracies = f"{trace.get_best_accuracy():.1f} / {trace.get_best_accuracy(max_seconds):.1f}"
    return f"{accuracies}, {trace.seconds:.0f} s"


def _print_summary(traces_by_seed: Sequence[dict[str, SearchTrace]]) -> None:
    """Print the default search's accuracy minus each other search's, paired by seed."""
    table = StreamingTable(
        {"": -16, "seconds": 7, "best dev": 8, "difference": 14, "in equal time": 14}
    )
    mean_differences = {}
    for name in traces_by_seed[0]:
        final_differences, equal_time_differences = [], []
        for traces in traces_by_seed:
            default_trace, trace = traces[_DEFAULT_SEARCH], traces[name]
            default_accuracy = default_trace.get_best_accuracy()
            final_differences.append(default_accuracy - trace.get_best_accuracy())
            equal_time_accuracy = trace.get_best_accuracy(default_trace.seconds)
            equal_time_differences.append(default_accuracy - equal_time_accuracy)
        mean_seconds = fmean(traces[name].seconds for traces in traces_by_seed)
        mean_accuracy = fmean(traces[name].get_best_accuracy() for traces in traces_by_seed)
        cells = [name, f"{mean_seconds:.0f}", f"{mean_accuracy:.2f}"]
        if name != _DEFAULT_SEARCH:
            cells += map(_format_mean_with_error, (final_differences, equal_time_differences))
            mean_differences[name] = round(fmean(equal_time_differences), 2)
        table.print_row(*cells)
    print(f"\n{json.dumps({'accuracy_gain_at_equal_time': mean_differences})}")


def _format_mean_with_error(values: Sequence[float]) -> str:
    """Return the mean of `values` and its standard error."""
    return f"{fmean(values):+.2f} ± {stdev(values) / math.sqrt(len(values)):.2f}"


if __name__ == "__main__":
    main()
