"""The interface that every inference backend implements, and its output type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from slutune.core.errors import UserError

type Slot = tuple[str, str]
"""A (type, value) pair."""


@dataclass(frozen=True)
class Predictions:
    """The output of one model for a sequence of texts."""

    logits: NDArray[np.float32]
    """Intent logits of shape [text_count, intent_count]."""
    slots: Sequence[Sequence[Slot]] | None = None
    """The slots of each text, or None if the model does not predict slots. They are unaligned:
    `align_slots` drops or corrects the values that the text does not support."""

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        slots = [text_slots for batch in batches for text_slots in batch.slots or ()]
        logits = np.concatenate([batch.logits for batch in batches])
        return cls(logits, None if batches[0].slots is None else slots)

    @property
    def intent_indices(self) -> NDArray[np.int64]:
        return self.logits.argmax(-1)

    def validate_logits(self) -> None:
        """Raise `UserError` if the softmax is NaN. A logit of -inf, as a mask, is valid."""
        if not np.isfinite(self.logits.max(-1)).all():  # The maximum propagates NaN.
            raise UserError(
                "The model's intent logits are NaN or infinite, so its weights are corrupt or "
                "overflow. Restore the model directory from a copy, or train the model again."
            )


class Predictor(Protocol):
    def predict(self, texts: Sequence[str]) -> Predictions:
        """Return the predictions for `texts`, which are already normalized.

        Several threads may call this method concurrently.
        """
