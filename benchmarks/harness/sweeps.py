"""The specs and the TREC6 subset that the sweep benchmarks share."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from harness.workloads import Dataset, create_task, sample_split
from slutune import hub
from slutune.compute.device import Device
from slutune.core.errors import UserError
from slutune.data.dataset import read_dataset
from slutune.data.table import count_rows
from slutune.methods.base import Task
from slutune.spec.resolved import ResolvedSpec, load_spec

_SPEC_DIRECTORY = Path(__file__).resolve().parents[2] / "search_spaces"
# The stock models implement the papers, without slutune's extensions.
_PAPER_PARAMS: dict[str, dict[str, Any]] = {
    "dri-gan": {"teaching": 0, "learning_rate": 1e-3},
    "moe-slu": {"substitute": False},
}


@dataclass(frozen=True)
class PreparedSweep:
    """A spec file whose stages are already cached under `output_directory`."""

    spec_path: Path
    output_directory: Path
    resolved_spec: ResolvedSpec
    task: Task


def read_trec6(data_directory: Path) -> Dataset:
    """Read TREC6 from `data_directory`, the cache or a download, or fall back to the sample."""
    local_path = data_directory / "phoneme-bert" / "trec6"
    try:
        return Dataset("TREC6", read_dataset(str(local_path) if local_path.is_dir() else "trec6"))
    except UserError:
        return Dataset("the bundled sample (TREC6 is unavailable)", read_dataset("sample"))


def prepare_sweep(
    spec_name: str,
    dataset: Dataset,
    row_counts: Mapping[str, int],
    overrides: Mapping[str, Any],
    output_directory: Path,
) -> PreparedSweep:
    """Write a variant of the shipped spec `spec_name`, and run its stages.

    The variant has no verdict and no extensions, and uses `row_counts[split]` rows of each split.
    """
    output_directory.mkdir(exist_ok=True)
    tables = (sample_split(dataset.table, split, count) for split, count in row_counts.items())
    columns = ["split", "text", "asr", "intent"]
    lines = (json.dumps(row) for table in tables for row in table.select(columns).to_pylist())
    (output_directory / "data.jsonl").write_text("\n".join(lines) + "\n")
    document = YAML(typ="safe").load(_SPEC_DIRECTORY / f"{spec_name}.yaml")
    document["data"], document["search"]["verdict"] = {"path": "data.jsonl"}, "off"
    document["params"] |= _PAPER_PARAMS[document["method"]]
    for key, value in overrides.items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    spec_path = output_directory / "spec.yaml"
    spec_path.write_text(json.dumps(document))

    resolved_spec, start_time = load_spec(spec_path), time.monotonic()
    encoders = [
        encoder.model_copy(update={"revision": hub.resolve_revision(encoder.model)})
        for encoder in resolved_spec.spec.encoders
    ]
    task = create_task(resolved_spec.table, encoders, output_directory / "stages")
    for encoder in encoders:
        hub.download_model(encoder.model, encoder.revision)
    for stage in resolved_spec.get_stages(task):
        stage.run(Device.select_best())
    split_sizes = " / ".join(f"{count:,}" for count in count_rows(resolved_spec.table).values())
    print(
        f"{resolved_spec.spec.method}: {spec_name}.yaml with {json.dumps(overrides)}, "
        f"on {split_sizes} rows of {dataset.title}. "
        f"Filling the caches took {time.monotonic() - start_time:.0f} s.",
        flush=True,
    )
    return PreparedSweep(spec_path, output_directory, resolved_spec, task)
