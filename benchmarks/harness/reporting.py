"""Prints each result immediately, so that an interrupted run still reports its measurements."""

import json
import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path


class StreamingTable:
    """A table whose header is printed on construction. A negative width left-aligns a column."""

    def __init__(self, column_widths: Mapping[str, int]) -> None:
        self._widths = list(column_widths.values())
        print()
        self.print_row(*column_widths)

    def print_row(self, *cells: object) -> None:
        line = "  ".join(
            text.rjust(width) if width > 0 else text.ljust(-width)
            for text, width in zip(map(str, cells), self._widths, strict=False)
        )
        print(line.rstrip(), flush=True)


def format_quartiles(values: Sequence[float], digits: int = 1) -> str:
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{low:,.{digits}f}-{high:,.{digits}f}"


def print_environment(device: object, thread_count: int | None = None) -> str:
    """Print the hardware and the library versions, and return the hardware's description."""
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    cpu_names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    parallelism = f"{thread_count} threads" if thread_count else f"{os.cpu_count()} cores"
    hardware = f"{device} ({next(cpu_names, platform.machine())}, {parallelism})"
    versions = f"torch {version('torch')}, transformers {version('transformers')}"
    print(f"{hardware}; {versions}", flush=True)
    return hardware


def print_ratios(hardware: str, ratios: Mapping[str, float]) -> None:
    """Print the final JSON line."""
    rounded_ratios = {case_name: round(ratio, 2) for case_name, ratio in ratios.items()}
    print(f"\n{json.dumps({'device': hardware, 'ratios': rounded_ratios})}", flush=True)
