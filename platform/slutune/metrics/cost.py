"""The cost of serving a model. A lower value is better."""

from typing import NamedTuple


class ModelCost(NamedTuple):
    latency_ms: float
    """The median for one dev utterance on one CPU thread, from text to prediction."""
    size_mb: float
    """The size of the model's files and of its frozen encoders, in millions of bytes."""
