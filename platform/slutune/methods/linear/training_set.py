"""Builds the linear method's weighted training texts from the rows of a train split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from slutune.core.errors import UserError
from slutune.data.arrays import find_indices
from slutune.data.table import get_hypotheses, get_nbest_lists, get_references
from slutune.methods.linear.features import TfidfFeatures
from slutune.methods.noise.injection import fit_error_model, inject_noise

_MAX_ALTERNATIVES = 4  # per N-best list, after its best hypothesis
# Large data sets get fewer copies than `noise_copies`, which bounds the added time and memory.
_MAX_NOISE_INJECTED_TEXTS = 200_000
# The total weight of a row's noise-injected copies. Its reference and its hypothesis have 1 each.
_NOISE_WEIGHT = 2.0


@dataclass(frozen=True)
class TrainingSet:
    """One sample for each distinct (text, intent) pair."""

    features: TfidfFeatures
    matrix: sparse.csr_array
    """The feature values, as [samples, features]."""
    labels: NDArray[np.int64]
    sample_weights: NDArray[np.float64]


def build_training_set(
    train: pa.Table, intents: Sequence[str], noise_copies: int, max_features: int, seed: int
) -> TrainingSet:
    weights_by_sample = collect_samples(train, intents, noise_copies, seed)
    texts, labels = zip(*weights_by_sample, strict=True)
    if not any(texts):
        raise UserError("The linear method needs text, but every labeled train row is empty.")
    features, matrix = TfidfFeatures.fit(texts, max_features)
    return TrainingSet(features, matrix, np.array(labels), np.array([*weights_by_sample.values()]))


def collect_samples(
    train: pa.Table, intents: Sequence[str], noise_copies: int, seed: int
) -> dict[tuple[str, int], float]:
    """Map each (text, intent index) pair of the labeled rows to its weight."""
    rows = train.filter(train["intent"].is_valid())
    labels = find_indices(rows["intent"], intents).tolist()
    references = get_references(rows).to_pylist()
    weighted_columns = [(references, 1.0), (get_hypotheses(rows).to_pylist(), 1.0)]
    if copy_count := count_noise_copies(noise_copies, len(rows)):
        error_model = fit_error_model(train)
        weighted_columns += [
            (inject_noise(error_model, references, f"{seed} {index}"), _NOISE_WEIGHT / copy_count)
            for index in range(copy_count)
        ]
    weights_by_sample: dict[tuple[str, int], float] = defaultdict(float)
    for texts, weight in weighted_columns:
        for sample in zip(texts, labels, strict=True):
            weights_by_sample[sample] += weight
    for hypotheses, label in zip(get_nbest_lists(rows), labels, strict=True):
        alternatives = (hypotheses or [])[1 : 1 + _MAX_ALTERNATIVES]
        for hypothesis in alternatives:
            weights_by_sample[hypothesis.text, label] += 1 / len(alternatives)
    return weights_by_sample


def count_noise_copies(noise_copies: int, row_count: int) -> int:
    return min(noise_copies, _MAX_NOISE_INJECTED_TEXTS // row_count)
