"""An ensemble's prediction: the weighted sum of its members' calibrated log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from slutune.core.config import Config
from slutune.inference.predictions import Predictions, Predictor

ENSEMBLE_METHOD = "ensemble"
"""The `method` in an ensemble's manifest. A spec cannot name it."""

# A member's masked logit would otherwise make the sum -inf, or NaN if its weight is 0.
_MIN_LOG_PROBABILITY = -50


class EnsembleMember(Config):
    weight: float = Field(ge=0)
    """It is 0 for a member that only provides the slots."""
    temperature: float = Field(gt=0)
    """The divisor that calibrates the member's logits."""


class EnsembleParams(Config):
    """The `params` in an ensemble's manifest."""

    members: list[EnsembleMember] = Field(min_length=1)
    slot_member: int | None = Field(default=None, ge=0)
    """The index of the member whose slots are the ensemble's."""

    @model_validator(mode="after")
    def _validate_slot_member(self) -> Self:
        if (self.slot_member or 0) >= len(self.members):
            raise ValueError(f"slot_member should be less than {len(self.members)}")
        return self

    def combine_predictions(self, member_predictions: Sequence[Predictions]) -> Predictions:
        terms = [
            member.weight * compute_log_probabilities(predictions.logits, member.temperature)
            for member, predictions in zip(self.members, member_predictions, strict=True)
        ]
        slots = None if self.slot_member is None else member_predictions[self.slot_member].slots
        return Predictions(np.sum(terms, 0, np.float32), slots)


@dataclass(frozen=True)
class EnsemblePredictor:
    params: EnsembleParams
    predictors: Sequence[Predictor]

    def predict(self, texts: Sequence[str]) -> Predictions:
        return self.params.combine_predictions([item.predict(texts) for item in self.predictors])


def compute_log_probabilities(
    logits: NDArray[np.float32], temperature: float
) -> NDArray[np.float32]:
    shifted_logits = (logits - logits.max(-1, keepdims=True)) / temperature
    log_probabilities = shifted_logits - np.log(np.exp(shifted_logits).sum(-1, keepdims=True))
    return np.maximum(log_probabilities, _MIN_LOG_PROBABILITY)
