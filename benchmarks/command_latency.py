"""Times the operations other than training, on a typical input and on one ten times as large."""

import csv
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from harness.reporting import StreamingTable
from slutune.compute.device import Device
from slutune.core.process import configure_process
from slutune.data.dataset import read_dataset
from slutune.inference.manifest import Encoder
from slutune.methods.dri_gan.embeddings import EmbeddingCache
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore

_ROW_COUNTS = (2_000, 20_000)
_ENCODER = Encoder(model="sentence-transformers/all-MiniLM-L6-v2")


def main() -> None:
    configure_process()
    results = []
    for row_count in _ROW_COUNTS:
        with TemporaryDirectory() as directory:
            results.append(_measure_operations(Path(directory), row_count))
    table = StreamingTable({"seconds": -26} | {f"{count:,} rows": 12 for count in _ROW_COUNTS})
    for operation in results[0]:
        table.print_row(operation, *(f"{result[operation]:.2f}" for result in results))


def _measure_operations(directory: Path, row_count: int) -> dict[str, float]:
    texts, device = _write_dataset(directory / "rows.csv", row_count), Device.select_best()
    EmbeddingCache(_ENCODER, "auto", None).get_vectors(texts[:8], device)  # Warms up the imports.
    cache = EmbeddingCache(_ENCODER, "auto", StageStore(StoragePath.from_path(directory)))
    embed_texts = partial(cache.get_vectors, texts, device)

    def time_command(arguments: str) -> float:
        command = [sys.executable, "-m", "slutune", *arguments.split()]
        run_command = partial(
            subprocess.run, command, cwd=directory, capture_output=True, check=True
        )
        return median(_time_call(run_command) for _ in range(3))

    return {
        "--help": time_command("--help"),
        "data check": time_command("data check rows.csv"),
        "sweep --dry-run": time_command("sweep quickstart --set data.path=rows.csv --dry-run"),
        "embedding": _time_call(embed_texts),
        "reading cached embeddings": _time_call(embed_texts),
    }


def _write_dataset(path: Path, row_count: int) -> list[str]:
    """Write sample sentences, made distinct by two random extra words, and return their texts."""
    sample_rows, rng = read_dataset("sample").to_pylist(), random.Random(0)
    words = [word for row in sample_rows for word in row["text"].split()]
    rows = []
    for row in rng.choices(sample_rows, k=row_count):
        suffix = " ".join(rng.choices(words, k=2))
        rows.append((f"{row['text']} {suffix}", f"{row['asr']} {suffix}", row["intent"]))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "asr", "intent"), *rows])
    return [text for text, _, _ in rows]


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    main()
