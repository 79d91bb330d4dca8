"""SLURP's entity metrics (Bastianelli et al. 2020), micro-averaged."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from slutune.inference.predictions import Slot
from slutune.metrics.counts import MetricCounts


def compute_slot_counts(
    slots_by_row: Mapping[int, tuple[Sequence[Slot], Sequence[Slot]]],
) -> dict[str, MetricCounts]:
    """Return the counts of `span_f1` and `slu_f1` from each row's (gold, predicted) slots."""
    rows = list(slots_by_row)
    counts = np.array([_count_matches(*pair) for pair in slots_by_row.values()]).reshape(-1, 4)
    slot_counts, exact_match_counts, type_match_counts, distances = counts.T
    # A match at distance δ is one true positive, δ false positives and δ false negatives.
    return {
        "span_f1": MetricCounts.from_rows(rows, 2 * exact_match_counts, slot_counts),
        "slu_f1": MetricCounts.from_rows(rows, 2 * type_match_counts, slot_counts + distances),
    }


def _count_matches(gold: Sequence[Slot], predicted: Sequence[Slot]) -> tuple[int, int, int, float]:
    """Return the numbers of slots, exact matches and type matches, and the sum of the distances."""
    word_distances = _match_slots(gold, predicted, _compute_word_distance)
    character_distances = _match_slots(gold, predicted, Levenshtein.normalized_distance)
    return (
        len(gold) + len(predicted),
        (Counter(gold) & Counter(predicted)).total(),
        len(word_distances),
        sum(word_distances) + sum(character_distances),
    )


def _match_slots(
    gold: Sequence[Slot], predicted: Sequence[Slot], compute_distance: Callable[[str, str], float]
) -> list[float]:
    """Greedily match each predicted slot to the nearest unmatched gold slot of the same type.

    Return the distance of each match.
    """
    unmatched_gold, distances = list(gold), []
    for predicted_type, predicted_value in predicted:
        candidates = [
            (compute_distance(gold_value, predicted_value), index)
            for index, (gold_type, gold_value) in enumerate(unmatched_gold)
            if gold_type == predicted_type
        ]
        if candidates:
            distance, index = min(candidates)
            distances.append(distance)
            del unmatched_gold[index]
    return distances


def _compute_word_distance(gold_value: str, predicted_value: str) -> float:
    """Return the word edits per gold word. As in the official scorer, the result can exceed 1."""
    gold_words = gold_value.split()
    return Levenshtein.distance(gold_words, predicted_value.split()) / max(1, len(gold_words))
