"""Times whole sweeps, including startup, against two stock baselines. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow.parquet as pq

from harness import sweeps, workloads
from harness.reporting import StreamingTable, print_environment, print_ratios
from harness.sweeps import PreparedSweep
from slutune.compute.device import Device
from slutune.core.process import configure_process
from slutune.results.sweep_directory import DATABASE_URL_VARIABLE
from slutune.storage.paths import StoragePath
from stock import trials

# Each method's shipped spec, row counts and overrides. Pre-training keeps its fraction of steps.
_SIZES: dict[str, dict[str, tuple[str, dict[str, int], dict[str, Any]]]] = {
    "small": {
        "dri-gan": (
            "dri_gan_small",
            {"train": 2048, "dev": 512, "test": 32},
            {"search": {"trials": 16}},
        ),
        "moe-slu": (
            "moe_slu_small",
            {"train": 160, "dev": 128, "test": 32},
            {"params": {"pretrain_steps": 3}},
        ),
    },
    "whole": {
        "dri-gan": ("dri_gan_small", {"train": 4361, "dev": 1091, "test": 500}, {}),
        "moe-slu": ("moe_slu_small", {"train": 4361, "dev": 1091, "test": 500}, {}),
    },
    "tiny": {
        "dri-gan": (
            "dri_gan_small",
            {"train": 64, "dev": 32, "test": 8},
            {"search": {"trials": 4}, "params": {"epochs": 3}},
        ),
        "moe-slu": (
            "moe_slu_small",
            {"train": 32, "dev": 16, "test": 8},
            {"search": {"trials": 2}, "params": {"epochs": 1, "pretrain_steps": 1}},
        ),
    },
}
# The keys are the values of --kinds.
_VARIANT_TITLES = {
    "slutune": "slutune",
    "lanes": "slutune, cpus=1",
    "reused": "stock, reused actors",
    "trainer_per_trial": "one trainer per trial",
}
_SLUTUNE_VARIANT_FLAGS = {"slutune": [], "lanes": ["--set=resources.cpus=1"]}
_COLUMN_WIDTHS = {"method": -8, "": -20, "seconds": 7, "epochs run": 10, "best dev": 8, "ratio": 5}
_LOG_FILE = "log"


def main() -> None:
    options = _parse_arguments()
    configure_process()
    hardware = print_environment(Device.select_best())
    timeout_minutes = options.minutes or (19 if options.size == "small" else 24 * 60)
    deadline, dataset = time.monotonic() + 60 * timeout_minutes, sweeps.read_trec6(options.data)
    with TemporaryDirectory() as temporary_directory:
        prepared_sweeps = {}
        for method in options.methods:
            spec_name, row_counts, overrides = _SIZES[options.size][method]
            prepared_sweeps[method] = sweep = sweeps.prepare_sweep(
                spec_name, dataset, row_counts, overrides, Path(temporary_directory, method)
            )
            trials.save_inputs(method, sweep.task, sweep.output_directory)
        # The slowest variant runs last, so that a timeout affects only its results.
        runs = [
            (method, variant)
            for method in prepared_sweeps
            for variant in (*_SLUTUNE_VARIANT_FLAGS, "reused")
        ]
        runs += [(method, "trainer_per_trial") for method in prepared_sweeps]
        table = StreamingTable(_COLUMN_WIDTHS)
        durations: dict[str, dict[str, float | None]] = {method: {} for method in prepared_sweeps}
        for method, variant in runs:
            if variant in options.variants:
                slutune_seconds = durations[method].get("slutune")
                durations[method][variant] = _measure_sweep(
                    variant, prepared_sweeps[method], slutune_seconds, deadline, table
                )
    ratios = {}
    for method, seconds in durations.items():
        slutune_seconds, reused_seconds = seconds.get("slutune"), seconds.get("reused")
        if slutune_seconds and reused_seconds:
            baseline_seconds = min(
                reused_seconds, seconds.get("trainer_per_trial") or reused_seconds
            )
            ratios[method] = baseline_seconds / slutune_seconds
    print_ratios(hardware, ratios)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_data_option(parser, "phoneme-bert/trec6")
    methods, variants = list(_SIZES["small"]), list(_VARIANT_TITLES)
    parser.add_argument("--size", choices=_SIZES, default="small")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--kinds", dest="variants", nargs="+", choices=variants, default=variants)
    parser.add_argument("--minutes", type=float, help="the total timeout; 19 at the small size")
    return parser.parse_args()


def _measure_sweep(
    variant: str,
    sweep: PreparedSweep,
    slutune_seconds: float | None,
    deadline: float,
    table: StreamingTable,
) -> float | None:
    """Return the wall time of `variant`'s command, or None if it failed or timed out."""
    spec, directory = sweep.resolved_spec.spec, sweep.output_directory
    is_slutune = variant in _SLUTUNE_VARIANT_FLAGS
    arguments: list[str | Path] = ["stock.tuning", variant, directory]
    if is_slutune:
        for previous_output in (spec.name, "stages/pretrained", "mlflow.db"):
            StoragePath.from_path(directory / previous_output).remove_tree()
        flags = _SLUTUNE_VARIANT_FLAGS[variant]
        arguments = ["slutune", "sweep", sweep.spec_path, "--out", directory, *flags]
    labels, start_time = (spec.method, _VARIANT_TITLES[variant]), time.monotonic()
    try:
        _run_module(arguments, directory, deadline - start_time)
    except subprocess.TimeoutExpired:
        table.print_row(*labels, f"timed out after {time.monotonic() - start_time:.0f} s")
        return None
    except subprocess.CalledProcessError:
        table.print_row(*labels, f"failed:\n{(directory / _LOG_FILE).read_text()[-3000:]}")
        return None
    seconds, result = time.monotonic() - start_time, _read_result(variant, sweep)
    ratio = f"{seconds / slutune_seconds:.2f}" if slutune_seconds else ""
    table.print_row(*labels, f"{seconds:.1f}", result["epochs"], f"{result['dev']:.1%}", ratio)
    if is_slutune:
        table.print_row("", "  search only", f"{result['search_seconds']:.1f}")
    return seconds


def _run_module(arguments: list[str | Path], directory: Path, timeout_seconds: float) -> None:
    """Run `python -m ARGUMENTS`. If the timeout kills it, its embedded Ray cluster exits too."""
    service_variables = ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", DATABASE_URL_VARIABLE)
    environment = {
        name: value for name, value in os.environ.items() if name not in service_variables
    }
    import_paths = [
        str(Path(__file__).parent),
        *filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)),
    ]
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in import_paths)
    with (directory / _LOG_FILE).open("w") as log_file:
        subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=directory,
            env=environment,
            stdout=log_file,
            stderr=log_file,
            timeout=max(timeout_seconds, 0),
            check=True,
        )


def _read_result(variant: str, sweep: PreparedSweep) -> dict[str, Any]:
    if variant not in _SLUTUNE_VARIANT_FLAGS:
        return json.loads((sweep.output_directory / f"{variant}.json").read_text())
    sweep_directory = sweep.output_directory / sweep.resolved_spec.spec.name
    summary = json.loads((sweep_directory / "summary.json").read_text())
    return {
        "dev": summary["best"]["dev"]["accuracy"],
        "epochs": sum(pq.read_table(sweep_directory / "trials.parquet")["epochs_run"].to_pylist()),
        "search_seconds": summary["seconds"]["search"],
    }


if __name__ == "__main__":
    main()
