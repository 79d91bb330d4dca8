"""The metric that a sweep maximizes. All comparisons of scores use `Objective`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

ObjectiveName = Literal[
    "accuracy", "macro_f1", "accuracy_clean", "accuracy_noisy", "span_f1", "slu_f1"
]
SLOT_OBJECTIVES = ("span_f1", "slu_f1")
ZERO_SHOT_METRIC = "accuracy_zero_shot"

type Scores = dict[str, float]
"""Metric values by metric name."""


@dataclass(frozen=True)
class Objective:
    """An ordering of `Scores` by the metric `name`, in which a higher value is better."""

    name: ObjectiveName

    def get_value(self, scores: Scores) -> float:
        return scores[self.name]

    def is_better(self, scores: Scores, other_scores: Scores) -> bool:
        """Return whether `scores` is strictly better than `other_scores`."""
        return self.get_value(scores) > self.get_value(other_scores)

    def rank_items[T](self, items: Iterable[T], get_scores: Callable[[T], Scores]) -> list[T]:
        """Sort `items` from best to worst. Tied items keep their order."""
        return sorted(items, key=lambda item: self.get_value(get_scores(item)), reverse=True)

    def select_best[T](self, items: Iterable[T], get_scores: Callable[[T], Scores]) -> T:
        """Return the best of `items`, or the first of tied items. `items` must not be empty."""
        return max(items, key=lambda item: self.get_value(get_scores(item)))
