"""Combines the predictions for an N-best list's hypotheses, for prediction and for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from slutune.core.config import Config
from slutune.text.nbest import Hypothesis

_MAX_SCORE_GAP = 1e9  # The difference of two finite scores can overflow.


class NbestWeights(Config):
    """A hypothesis's weight is proportional to exp(`score` · its score) / its rank ^ `rank`.

    The defaults give uniform weights.
    """

    score: float = Field(default=0.0, ge=0)
    rank: float = Field(default=0.0, ge=0)


@dataclass(frozen=True)
class CombinedPredictions:
    """The result for each list. Every array has shape [lists]."""

    intent_indices: NDArray[np.int64]
    confidences: NDArray[np.float64]
    text_indices: NDArray[np.int64]
    """The index among the texts of the best hypothesis that supports the intent."""


class NbestLists:
    """Non-empty lists of normalized hypotheses, best first, concatenated into flat arrays."""

    def __init__(self, lists: Sequence[Sequence[Hypothesis]], texts: Sequence[str]) -> None:
        """`texts` are distinct, include every hypothesis, and index the rows of the logits."""
        index_by_text = {text: index for index, text in enumerate(texts)}
        hypotheses = [hypothesis for nbest in lists for hypothesis in nbest]
        lengths = np.array([len(nbest) for nbest in lists], np.int64)
        self.starts = lengths.cumsum() - lengths
        self.list_indices = np.repeat(np.arange(len(lists)), lengths)
        self.text_indices = np.array([index_by_text[text] for text, _ in hypotheses], np.int64)
        self._is_empty = np.array([not text for text, _ in hypotheses], bool)
        self._scores = [score for _, score in hypotheses]
        self.has_alternatives = len(hypotheses) > len(lists)
        """Whether any list has more than one hypothesis."""

    @cached_property
    def score_gaps(self) -> NDArray[np.float64]:
        """Each score minus its list's maximum, or 0 in a list in which any score is missing."""
        scores = np.array(self._scores, np.float64)  # None becomes NaN.
        with np.errstate(over="ignore"):
            gaps = scores - np.maximum.reduceat(scores, self.starts)[self.list_indices]
        return np.nan_to_num(gaps.clip(min=-_MAX_SCORE_GAP))

    def compute_weights(self, weights: NbestWeights) -> NDArray[np.float64]:
        """Return the weight of each hypothesis. Those of a list sum to 1."""
        positions = np.arange(len(self.list_indices)) - self.starts[self.list_indices]
        logits = weights.score * self.score_gaps - weights.rank * np.log1p(positions)
        values = np.exp(logits - np.maximum.reduceat(logits, self.starts)[self.list_indices])
        return values / np.add.reduceat(values, self.starts)[self.list_indices]

    def compute_probabilities(
        self, logits: NDArray[np.float32], temperature: float
    ) -> NDArray[np.float64]:
        """Return the intent probabilities of each hypothesis, from the `logits` of `texts`.

        An empty text is the hypothesis for silence, to which a network can assign an arbitrarily
        high probability. Beside other hypotheses, it gets a uniform distribution.
        """
        scaled_logits = logits[self.text_indices].astype(np.float64) / temperature
        if self.has_alternatives:
            has_words = np.logical_or.reduceat(~self._is_empty, self.starts)
            scaled_logits[self._is_empty & has_words[self.list_indices]] = 0
        values = np.exp(scaled_logits - scaled_logits.max(-1, keepdims=True))
        return values / values.sum(-1, keepdims=True)

    def combine_predictions(
        self, logits: NDArray[np.float32], temperature: float, weights: NbestWeights
    ) -> CombinedPredictions:
        """Select each list's intent by the weighted mean of its hypotheses' probabilities.

        The supporting hypothesis is the first with words that predicts this intent or, if none
        does, the one that gives it the highest probability. Without words, the confidence is 0.
        """
        probabilities = self.compute_probabilities(logits, temperature)
        if not self.has_alternatives:  # The same result, with a lower latency.
            confidences = np.where(self._is_empty, 0, probabilities.max(-1))
            return CombinedPredictions(probabilities.argmax(-1), confidences, self.text_indices)
        means = np.add.reduceat(probabilities * self.compute_weights(weights)[:, None], self.starts)
        intent_indices = means.argmax(-1)
        chosen = probabilities[np.arange(len(probabilities)), intent_indices[self.list_indices]]
        support = np.where(chosen == probabilities.max(-1), np.inf, chosen)
        order = np.lexsort((-support, self._is_empty, self.list_indices))  # a stable sort
        supporting = order[self.starts]
        return CombinedPredictions(
            intent_indices,
            np.where(self._is_empty[supporting], 0, means.max(-1).clip(max=1)),
            self.text_indices[supporting],
        )
