"""Measures how a sweep's time per trial and its memory scale: `scale.py [TRIALS ...]`.

The model is tiny, so this measures the platform: the sampler, the study, Tune and MLflow.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SPEC = {
    "method": "dri-gan",
    "data": {"path": "sample"},
    "encoders": ["sentence-transformers/all-MiniLM-L6-v2"],
    "params": {
        "lambda": {"low": 0, "high": 0.9},
        "unsupervised_weight": {"low": 0.01, "high": 1, "log": True},
        "margin": {"low": 0.1, "high": 1},
        "width": 16,
        "noise_size": 8,
        "epochs": 3,
    },
    "search": {"cohort": 5, "verdict": None},
    "resources": {"checkpoint_seconds": 0},
}


def main(trial_counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "spec.yaml").write_text(json.dumps(_SPEC))
        _time_command(
            directory, "sweep", "spec.yaml", "--set=search.trials=1"
        )  # Caches embeddings.
        results = {count: _measure_sweep(directory, count) for count in trial_counts}
    print(f"{'trials':<40}", *(f"{trial_count:>9}" for trial_count in results))
    for label in results[trial_counts[0]]:
        print(f"{label:<40}", *(f"{result[label]:>9.2f}" for result in results.values()))


def _measure_sweep(directory: Path, trial_count: int) -> dict[str, float]:
    name = f"n{trial_count}"
    sweep_directory = directory / "results" / name
    summary_path = sweep_directory / "summary.json"
    arguments = ["sweep", "spec.yaml", f"--set=name={name}", f"--set=search.trials={trial_count}"]
    driver_megabytes, model_megabytes = [], []
    start_time = time.monotonic()
    process = _start_command(directory, *arguments)
    while process.poll() is None:
        if (sweep_directory / "progress.json").exists() and not summary_path.exists():
            with suppress(psutil.NoSuchProcess):  # The driver is a child process of the command.
                driver_megabytes += [
                    child.memory_info().rss / 1e6
                    for child in process.children()
                    if "slutune.orchestration.driver" in child.cmdline()
                ]
            model_megabytes.append(_measure_megabytes(sweep_directory / "trials"))
        time.sleep(1)
    total_seconds = time.monotonic() - start_time
    if process.returncode:
        sys.exit(f"The sweep of {trial_count} trials exited with status {process.returncode}.")
    search_seconds = json.loads(summary_path.read_text())["seconds"]["search"]
    rerun_seconds = _time_command(directory, *arguments)
    (directory / "results" / "mlflow.db").unlink()
    return {
        "s per trial, whole command": total_seconds / trial_count,
        "s per trial, search only": search_seconds / trial_count,
        "driver MB, at 25% of the sweep": driver_megabytes[len(driver_megabytes) // 4],
        "driver MB, peak": max(driver_megabytes),
        "MB of models and checkpoints, peak": max(model_megabytes),
        "MB of the sweep's directory": _measure_megabytes(sweep_directory),
        "s for status": _time_command(directory, "status", name),
        "s for report": _time_command(directory, "report", name),
        "s for a rerun": rerun_seconds,
        "extra s to rebuild MLflow's store": _time_command(directory, *arguments) - rerun_seconds,
    }


def _start_command(directory: Path, *arguments: str) -> psutil.Popen:
    command = [sys.executable, "-m", "slutune", *arguments]
    return psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)


def _time_command(directory: Path, *arguments: str) -> float:
    start_time = time.monotonic()
    if exit_status := _start_command(directory, *arguments).wait():
        sys.exit(f"`slutune {' '.join(arguments)}` exited with status {exit_status}.")
    return time.monotonic() - start_time


def _measure_megabytes(directory: Path) -> float:
    """Return the size of `directory`, or 0 if the sweep deletes a file during the scan."""
    with suppress(FileNotFoundError):
        return sum(path.stat().st_size for path in directory.rglob("*")) / 1e6
    return 0


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [50, 500, 1000])
