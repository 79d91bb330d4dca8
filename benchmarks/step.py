"""Times one training step of each method against stock baselines. See docs/performance.md."""

import argparse
import gc
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from harness import cases, measurement, workloads
from harness.cases import COMPILED_BASELINE, SLUTUNE, Case, TrainingLoop
from harness.measurement import Timer, measure_allocated_bytes, measure_peak_bytes
from harness.reporting import StreamingTable, format_quartiles, print_environment, print_ratios
from slutune.compute.device import Device
from slutune.core.process import configure_process
from slutune.methods.base import Task

_ROW_COUNT = 2048
_WARMUP_ROUNDS = 2
_PROFILED_ROUNDS = 6
_COLUMN_WIDTHS = {
    "case": -30,
    "": -15,
    "median ms": 9,
    "quartiles": 15,
    "rounds": 6,
    "warm-up s": 9,
    "peak MB": 7,
    "× bound": 7,
    "ratio": 5,
}


def main() -> None:
    options, device = _parse_arguments(), Device.select_best()
    configure_process()
    measurement.configure_allocator()
    measurement.disable_profiler_logging()
    warnings.simplefilter("ignore", FutureWarning)  # Inductor emits these.
    gc.freeze()  # Excludes import-time objects from the scan in measure_allocated_bytes.
    timer = Timer(device, options.cpu_time)
    hardware = print_environment(device, torch.get_num_threads())
    peak_flops = timer.measure_peak_flops()
    print(
        f"The lower bound is a step's matrix multiplications at {peak_flops / 1e9:,.0f} GFLOP/s, "
        "the throughput of a large one."
    )
    with TemporaryDirectory() as temporary_directory:
        factories = _create_case_factories(options, Path(temporary_directory), device)
        case_names = [options.profile] if options.profile else options.cases or list(factories)
        if unknown_names := set(case_names) - set(factories):
            choices = ", ".join(factories)
            raise SystemExit(f"There is no case {min(unknown_names)}. Choose from: {choices}.")
        if options.profile:
            _profile_case(factories[options.profile](), timer, peak_flops)
            return
        table = StreamingTable(_COLUMN_WIDTHS)
        ratios = {
            name: _measure_case(name, factories[name](), timer, peak_flops, table, options)
            for name in case_names
        }
    print_ratios(hardware, ratios)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="the cases to run; default: all")
    workloads.add_data_option(parser, "slurp-tts", "atis-slots")
    parser.add_argument("--profile", metavar="CASE", help="print slutune's time per operator")
    parser.add_argument("--size", choices=cases.SIZES, help="default: small, and paper on a GPU")
    parser.add_argument("--seconds", type=float, default=10, help="the timing duration per case")
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled baseline")
    parser.add_argument(
        "--cpu-time", action="store_true", help="use CPU time, for one thread on a loaded machine"
    )
    return parser.parse_args()


def _create_case_factories(
    options: argparse.Namespace, directory: Path, device: Device
) -> dict[str, Callable[[], Case]]:
    datasets = {
        "short": workloads.read_short_utterances(options.data),
        "longer": workloads.read_long_utterances(options.data),
    }
    tables = {}
    for length, dataset in datasets.items():
        tables[length] = table = workloads.sample_split(dataset.table, "train", _ROW_COUNT)
        word_count = sum(len(text.split()) for text in table["text"].to_pylist())
        print(f"{length}: {dataset.title}, {word_count / len(table):.1f} words per sentence")

    @cache
    def get_task(size_name: str, length: str) -> Task:
        size = cases.SIZES[size_name]
        return cases.create_moe_slu_task(size, tables[length], directory / size_name / length)

    def create_moe_slu_case(factory: Callable[..., Case], size_name: str, length: str) -> Case:
        return factory(cases.SIZES[size_name], get_task(size_name, length), device)

    moe_slu_factories: dict[str, Callable[..., Case]] = {
        "pretrain": cases.create_pretraining_case,
        "intent": partial(cases.create_fine_tuning_case, has_slots=False),
        "slots": partial(cases.create_fine_tuning_case, has_slots=True),
    }
    default_sizes = ["small", "paper"] if device.torch_device.type == "cuda" else ["small"]
    factories: dict[str, Callable[[], Case]] = {}
    for size_name in [options.size] if options.size else default_sizes:
        size, suffix = cases.SIZES[size_name], "/paper" if size_name == "paper" else ""
        factories[f"dri-gan{suffix}"] = partial(
            cases.create_dri_gan_case, size, tables["short"], directory / size_name, device
        )
        for length in tables:
            for phase, factory in moe_slu_factories.items():
                case_name = f"moe-slu/{phase}/{length}{suffix}"
                factories[case_name] = partial(create_moe_slu_case, factory, size_name, length)
    return factories


def _measure_case(
    case_name: str,
    case: Case,
    timer: Timer,
    peak_flops: float,
    table: StreamingTable,
    options: argparse.Namespace,
) -> float:
    """Print the time and memory of one step of one configuration, and return slutune's speedup."""
    run_round, warmup_seconds, memory_bytes = {}, {}, {}
    for name, create_loop in case.implementations.items():
        if name == COMPILED_BASELINE and options.no_compile:
            continue
        initial_bytes, loop = measure_allocated_bytes(timer.device), create_loop()
        try:
            warmup_seconds[name] = timer.measure_seconds(partial(_run_rounds, loop, _WARMUP_ROUNDS))
        except torch._dynamo.exc.TorchDynamoException as error:  # Usually no C++ compiler.
            table.print_row(case_name, name, f"skipped: {str(error).splitlines()[0]}")
            continue
        run_round[name] = partial(next, loop)
        memory_bytes[name] = measure_allocated_bytes(timer.device) - initial_bytes
        memory_bytes[name] += measure_peak_bytes(run_round[name], timer.device)
    memory_bytes[SLUTUNE] //= case.member_count

    max_rounds = cases.BATCH_COUNT - _WARMUP_ROUNDS - 1
    round_seconds = timer.measure_round_robin(run_round, options.seconds, 5, max_rounds)
    step_ms = {
        name: [1e3 * seconds / case.steps_per_round for seconds in durations]
        for name, durations in round_seconds.items()
    }
    median_ms = {name: median(durations) for name, durations in step_ms.items()}
    ratio = min(median_ms[name] for name in median_ms if name != SLUTUNE) / median_ms[SLUTUNE]
    lower_bound_ms = 1e3 * case.flop_count / peak_flops
    for name, durations in step_ms.items():
        table.print_row(
            case_name if name == SLUTUNE else "",
            name,
            f"{median_ms[name]:,.1f}",
            format_quartiles(durations),
            len(durations),
            f"{warmup_seconds[name]:.1f}",
            f"{memory_bytes[name] / 1e6:,.0f}",
            f"{median_ms[name] / lower_bound_ms:.2f}",
            f"{ratio:.2f}" if name == SLUTUNE else "",
        )
    return ratio


def _profile_case(case: Case, timer: Timer, peak_flops: float) -> None:
    loop, is_gpu = case.implementations[SLUTUNE](), timer.device.torch_device.type == "cuda"
    _run_rounds(loop, _WARMUP_ROUNDS)
    with torch.profiler.profile() as profile:
        seconds = timer.measure_seconds(partial(_run_rounds, loop, _PROFILED_ROUNDS))
    step_count = _PROFILED_ROUNDS * case.steps_per_round
    events = {event.key: event for event in profile.key_averages()}
    operator_ms = {
        name: (event.self_device_time_total if is_gpu else event.self_cpu_time_total) / 1e3
        for name, event in events.items()
    }
    total_ms = sum(operator_ms.values())
    table = StreamingTable({"operator": -48, "ms/step": 9, "fraction": 8, "calls": 7})
    for name in sorted(operator_ms, key=lambda name: -operator_ms[name])[:20]:
        table.print_row(
            name[:48],
            f"{operator_ms[name] / step_count:.2f}",
            f"{operator_ms[name] / total_ms:.1%}",
            f"{events[name].count / step_count:.1f}",
        )
    table.print_row("all operators", f"{total_ms / step_count:.2f}")
    table.print_row("the step, under the profiler", f"{1e3 * seconds / step_count:.2f}")
    table.print_row("the lower bound", f"{1e3 * case.flop_count / peak_flops:.2f}")


def _run_rounds(loop: TrainingLoop, round_count: int) -> None:
    for _ in range(round_count):
        next(loop)


if __name__ == "__main__":
    main()
