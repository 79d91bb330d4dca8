"""Measures the latency and the size of a saved model."""

import statistics
from time import perf_counter, process_time
from typing import Any

import numpy as np
import pyarrow as pa

from slutune.data.table import get_hypotheses
from slutune.methods.base import Method
from slutune.methods.model_files import compute_model_bytes, read_manifest
from slutune.metrics.cost import ModelCost
from slutune.model import Model
from slutune.storage.paths import StoragePath

# Latency increases with length, so a few texts at evenly spaced quantiles estimate its median.
_TIMED_TEXT_COUNT = 15


def measure_model_cost(
    model_directory: StoragePath, dev_table: pa.Table, method: Method[Any] | None = None
) -> ModelCost:
    """Load the model on the CPU as a user does, without the stage cache, and time `predict`."""
    import torch

    from slutune.compute.device import Device

    texts = sorted(get_hypotheses(dev_table).to_pylist(), key=len)
    quantiles = (np.arange(_TIMED_TEXT_COUNT) + 0.5) / _TIMED_TEXT_COUNT
    texts = [texts[int(quantile * len(texts))] for quantile in quantiles]
    device = Device.select_best(read_manifest(model_directory).precision, use_gpu=False)
    model = Model.load(model_directory, method=method, device=device)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for text in texts:  # The first call with each input shape creates its kernels.
            model.predict([text])
        latency = statistics.median(_time_prediction(model, text) for text in texts)
    finally:
        torch.set_num_threads(thread_count)
    return ModelCost(latency_ms=1000 * latency, size_mb=compute_model_bytes(model_directory) / 1e6)


def _time_prediction(model: Model, text: str) -> float:
    """Return the seconds that the prediction takes on an idle core.

    Wall time also counts other processes on that core, and CPU time this process's other threads.
    """
    wall_start, cpu_start = perf_counter(), process_time()
    model.predict([text])
    return min(perf_counter() - wall_start, process_time() - cpu_start)
