"""A fitted linear model, and its conversion to and from the arrays of `weights.safetensors`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from slutune.inference.predictions import Predictions
from slutune.methods.linear.features import TfidfFeatures

_PREDICTION_BATCH_SIZE = 4096


@dataclass(frozen=True)
class LinearPredictor:
    """The logits are the SVM's one-versus-rest decision values."""

    features: TfidfFeatures
    weights: sparse.csr_array
    """Shape [features, intents]. The values are fp32, rounded to fp16 as they are stored."""
    bias: NDArray[np.float32]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], vocabulary_json: bytes) -> Self:
        """Raise `ValueError` if the arrays and the vocabulary are inconsistent."""
        features = TfidfFeatures(json.loads(vocabulary_json), arrays["idf"])
        if sum(map(len, features.vocabulary.values())) != len(features.idf):
            raise ValueError("the vocabulary and idf have different lengths")
        weights = sparse.csr_array(
            (arrays["weights"].astype(np.float32), arrays["intent_indices"], arrays["offsets"]),
            shape=(len(features.idf), len(arrays["bias"])),
        )
        weights.check_format(full_check=True)  # SciPy's kernels do not check the indices.
        return cls(features, weights, arrays["bias"])

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "idf": self.features.idf,
            "weights": self.weights.data.astype(np.float16),
            "intent_indices": self.weights.indices.astype(np.int16),
            "offsets": self.weights.indptr.astype(np.int32),
            "bias": self.bias,
        }

    def predict(self, texts: Sequence[str]) -> Predictions:
        logits = np.empty((len(texts), len(self.bias)), np.float32)
        for start in range(0, len(texts), _PREDICTION_BATCH_SIZE):
            rows = slice(start, start + _PREDICTION_BATCH_SIZE)
            logits[rows] = (self.features.transform_texts(texts[rows]) @ self.weights).toarray()
        return Predictions(logits + self.bias)
