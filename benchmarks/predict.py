"""Times batch prediction against the standard transformers loop. See docs/performance.md."""

import argparse
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.torch
import torch

from harness import latency, workloads
from harness.measurement import (
    Timer,
    disable_profiler_logging,
    measure_allocated_bytes,
    measure_peak_bytes,
)
from harness.reporting import StreamingTable, format_quartiles, print_environment, print_ratios
from slutune.compute.device import Device
from slutune.compute.schedule import Schedule
from slutune.core.process import configure_process
from slutune.data.table import select_splits
from slutune.inference.manifest import MANIFEST_FILE, WEIGHTS_FILE, Encoder, Manifest
from slutune.inference.pipeline import UtterancePrediction
from slutune.methods.base import Task
from slutune.methods.moe_slu.encoder import load_encoder
from slutune.methods.moe_slu.method import MoeSlu
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.model import Model
from stock.prediction import PaddedPredictor

type PredictFunction = Callable[[Sequence[str]], list[UtterancePrediction]]

_CASE_PARAMS: dict[str, dict[str, Any]] = {
    "intent": {"slots": False},
    "intent, mean pooling": {"slots": False, "pooling": "mean"},
    "slots": {"slots": True},
}
_SLUTUNE = "slutune"
_AUTOTUNE_TEXT_COUNT = 256
_MEMORY_TEXT_COUNT = 1024
_LATENCY_TEXT_COUNT = 40
_COLUMN_WIDTHS = {
    "case": -20,
    "": -29,
    "texts/s": 7,
    "quartiles": 13,
    "warm-up s": 9,
    "peak MB": 7,
    "× bound": 7,
    "agree": 6,
    "ratio": 5,
}


def main() -> None:
    options, device = _parse_arguments(), Device.select_best()
    configure_process()
    disable_profiler_logging()
    timer, dataset = Timer(device, options.cpu_time), workloads.read_short_utterances(options.data)
    hardware = print_environment(device, torch.get_num_threads())
    peak_flops = timer.measure_peak_flops()
    hypotheses = (
        hypothesis
        for split in ("test", "dev", "train")
        for hypothesis in select_splits(dataset.table, split)["asr"].to_pylist()
    )
    texts = list(dict.fromkeys(hypotheses))[: options.texts]  # slutune would skip duplicates.
    np.random.default_rng(0).shuffle(texts)
    print(f"{len(texts):,} distinct ASR hypotheses of {dataset.title}, with {options.encoder}.")
    with TemporaryDirectory() as temporary_directory:
        directory, encoder = (
            Path(temporary_directory),
            Encoder(model=options.encoder, max_tokens=64),
        )
        train_table = workloads.sample_split(dataset.table, "train")
        task = workloads.create_task(train_table, [encoder], directory)
        model_directories = {
            name: directory / f"model{index}" for index, name in enumerate(_CASE_PARAMS)
        }
        for name, model_directory in model_directories.items():
            _train_model(_CASE_PARAMS[name], task, device, options.steps, model_directory)
        lower_bound_seconds = _count_encoder_flops(encoder, texts) / peak_flops
        print(
            "In every case, the lower bound is the encoder's matrix multiplications "
            f"at {peak_flops / 1e9:,.0f} GFLOP/s."
        )
        table = StreamingTable(_COLUMN_WIDTHS)
        ratios = {
            name: _measure_case(name, model_directory, texts, timer, lower_bound_seconds, table)
            for name, model_directory in model_directories.items()
        }
        if options.latency:
            _measure_latencies(model_directories["slots"], texts[:_LATENCY_TEXT_COUNT])
    print_ratios(hardware, ratios)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_data_option(parser, "slurp-tts")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=1500)
    parser.add_argument("--steps", type=int, default=120, help="the slot decoder's training steps")
    parser.add_argument("--no-latency", dest="latency", action="store_false")
    parser.add_argument(
        "--cpu-time", action="store_true", help="use CPU time, for one thread on a loaded machine"
    )
    return parser.parse_args()


def _train_model(
    param_values: Mapping[str, Any], task: Task, device: Device, step_count: int, directory: Path
) -> None:
    """Train a model and save it in `directory`.

    Decoding time depends on the output length, so a slot decoder trains for `step_count` steps to
    learn to emit the end symbol.
    """
    params = MoeSluParams(
        **param_values,
        learning_rate=3e-4,
        head_learning_rate=1e-3,
        fine_tuning="asr",
        pretrain_steps=0,
    )
    learner = MoeSlu().learner([params], task, workloads.create_runtime(device))
    schedule = Schedule(learner.rows, 64, 0, 0.1, True)
    list(learner.train(list(schedule.iterate_steps(step_count if params.slots else 4))))
    manifest = Manifest(
        method="moe-slu",
        params=params.model_dump(),
        intents=list(task.intents),
        languages=[],
        encoders=list(task.encoders),
        precision="auto",
    )
    weights = safetensors.torch.save(learner.export(0))
    files = {**learner.files, MANIFEST_FILE: manifest.to_json(), WEIGHTS_FILE: weights}
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def _count_encoder_flops(config: Encoder, texts: Sequence[str]) -> int:
    encoder = load_encoder(config)
    token_count = sum(map(len, encoder.tokenizer.encode_texts(texts)))
    return 2 * workloads.count_linear_weights(encoder.model) * token_count


def _measure_case(
    case_name: str,
    model_directory: Path,
    texts: list[str],
    timer: Timer,
    lower_bound_seconds: float,
    table: StreamingTable,
) -> float:
    """Print each implementation's throughput, and return the speedup over the fastest baseline."""
    device, initial_bytes = timer.device, measure_allocated_bytes(timer.device)
    functions: dict[str, PredictFunction] = {_SLUTUNE: Model.load(model_directory).predict}
    slutune_bytes = measure_allocated_bytes(device) - initial_bytes
    baselines = {
        attention: PaddedPredictor(model_directory, device, attention)
        for attention in ("sdpa", "eager")
    }
    total_bytes = measure_allocated_bytes(device) - initial_bytes
    baseline_bytes = (total_bytes - slutune_bytes) // len(baselines)
    for sort_by_length in (False, True):
        name, function = _autotune_baseline(baselines, texts, timer, sort_by_length=sort_by_length)
        functions[name] = function

    predictions: dict[str, list[UtterancePrediction]] = {}

    def record_predictions(name: str) -> None:
        predictions[name] = functions[name](texts)

    warmup_seconds = {
        name: timer.measure_seconds(partial(record_predictions, name)) for name in functions
    }
    timed_calls = {name: partial(function, texts) for name, function in functions.items()}
    durations = timer.measure_round_robin(timed_calls, seconds=6, min_rounds=3, max_rounds=9)
    median_seconds = {name: median(durations[name]) for name in functions}
    for name, function in functions.items():
        peak_bytes = slutune_bytes if name == _SLUTUNE else baseline_bytes
        peak_bytes += measure_peak_bytes(partial(function, texts[:_MEMORY_TEXT_COUNT]), device)
        agreement = _compute_agreement(predictions[name], predictions[_SLUTUNE])
        ratio = median_seconds[name] / median_seconds[_SLUTUNE]
        table.print_row(
            case_name if name == _SLUTUNE else "",
            name,
            f"{len(texts) / median_seconds[name]:,.0f}",
            format_quartiles([len(texts) / seconds for seconds in durations[name]], digits=0),
            f"{warmup_seconds[name]:.1f}",
            f"{peak_bytes / 1e6:,.0f}",
            f"{median_seconds[name] / lower_bound_seconds:.2f}",
            *([] if name == _SLUTUNE else [f"{agreement:.1%}", f"{ratio:.2f}"]),
        )
    if slot_count := sum(len(prediction["slots"]) for prediction in predictions[_SLUTUNE]):
        table.print_row("", f"({slot_count / len(texts):.2f} slots per text)")
    slutune_seconds, *baseline_seconds = median_seconds.values()
    return min(baseline_seconds) / slutune_seconds


def _compute_agreement(
    predictions: Sequence[UtterancePrediction], references: Sequence[UtterancePrediction]
) -> float:
    """Return the fraction of `predictions` whose intent and slots equal those of `references`."""
    match_count = sum(
        (prediction["intent"], prediction["slots"]) == (reference["intent"], reference["slots"])
        for prediction, reference in zip(predictions, references, strict=True)
    )
    return match_count / len(predictions)


def _autotune_baseline(
    baselines: Mapping[str, PaddedPredictor],
    texts: list[str],
    timer: Timer,
    *,
    sort_by_length: bool,
) -> tuple[str, PredictFunction]:
    """Return the name and function of the fastest attention implementation and batch size."""
    batch_sizes: tuple[int, ...]
    if timer.device.torch_device.type == "cuda":
        batch_sizes, sample_texts = (256, 1024), texts
    else:
        batch_sizes = (32, 128) if sort_by_length else (16, 32, 128)
        # A contiguous slice in prediction order has the same padding as the full list.
        ordered_texts = sorted(texts, key=len) if sort_by_length else texts
        sample_texts = ordered_texts[len(texts) // 2 :][:_AUTOTUNE_TEXT_COUNT]
    order = "sorted" if sort_by_length else "input order"
    candidates = {
        f"{order}, {attention}, batch {batch_size}": partial(
            baselines[attention].predict_texts, batch_size=batch_size, sort_by_length=sort_by_length
        )
        for attention, batch_size in product(baselines, batch_sizes)
    }
    timed_calls = {name: partial(function, sample_texts) for name, function in candidates.items()}
    durations = timer.measure_round_robin(timed_calls, seconds=0, min_rounds=2, max_rounds=2)
    fastest_name = min(durations, key=lambda name: min(durations[name]))
    return fastest_name, candidates[fastest_name]


def _measure_latencies(model_directory: Path, texts: Sequence[str]) -> None:
    table = StreamingTable(
        {
            "one utterance, with slots": -26,
            "first request s": 15,
            "later, median ms": 16,
            "quartiles": 11,
        }
    )
    latency.save_mlflow_model(model_directory)
    for title, open_client in [
        ("Python, excluding imports", latency.open_python_client),
        ("slutune predict", latency.open_cli_client),
        ("mlflow models serve", latency.open_mlflow_client),
    ]:
        timestamps = [time.perf_counter()]
        try:
            with open_client(model_directory) as send_request:
                for text in texts:
                    send_request(text)
                    timestamps.append(time.perf_counter())
        except (OSError, ValueError) as error:  # Continue, so that the ratios are still printed.
            table.print_row(title, f"failed: {error}")
            continue
        first_ms, *later_ms = (1e3 * np.diff(timestamps)).tolist()
        table.print_row(
            title, f"{first_ms / 1e3:.1f}", f"{median(later_ms):.1f}", format_quartiles(later_ms)
        )


if __name__ == "__main__":
    main()
