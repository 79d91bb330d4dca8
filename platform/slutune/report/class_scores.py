"""Computes precision and recall for each intent and slot type, from `predictions.parquet`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type _Items = Counter[tuple[str, str]]
"""The (class, value) pairs of one row. An intent's value is empty."""


@dataclass(frozen=True)
class ClassScores:
    name: str
    gold_count: int
    predicted_count: int
    correct_count: int

    @property
    def precision(self) -> float | None:
        return self.correct_count / self.predicted_count if self.predicted_count else None

    @property
    def recall(self) -> float | None:
        return self.correct_count / self.gold_count if self.gold_count else None

    @property
    def f1(self) -> float:
        return 2 * self.correct_count / (self.gold_count + self.predicted_count)


def compute_intent_scores(rows: Iterable[Mapping[str, Any]]) -> list[ClassScores]:
    return _compute_class_scores(
        (Counter([(row["intent"], "")]), Counter([(row["predicted"], "")])) for row in rows
    )


def compute_slot_type_scores(rows: Iterable[Mapping[str, Any]]) -> list[ClassScores]:
    """As in span F1, a correct slot has the gold type and value. Unannotated rows are skipped."""

    def count_slots(slots: Sequence[Mapping[str, str]]) -> _Items:
        return Counter((slot["type"], slot["value"]) for slot in slots)

    return _compute_class_scores(
        (count_slots(row["slots"]), count_slots(row["predicted_slots"]))
        for row in rows
        if row["slots"] is not None
    )


def _compute_class_scores(pairs: Iterable[tuple[_Items, _Items]]) -> list[ClassScores]:
    """Score the (gold, predicted) `pairs`. The result has the lowest F1 first."""
    counters: list[Counter[str]] = [Counter(), Counter(), Counter()]
    for gold, predicted in pairs:
        for counter, items in zip(counters, (gold, predicted, gold & predicted), strict=True):
            counter.update(name for name, _ in items.elements())
    names = counters[0].keys() | counters[1].keys()
    scores = (ClassScores(name, *(counter[name] for counter in counters)) for name in names)
    return sorted(scores, key=lambda item: (item.f1, -item.gold_count, item.name))
