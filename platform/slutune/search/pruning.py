"""Successive halving, evaluated after a whole cohort has reported its epoch.

Optuna's pruner registers a trial at a rung only when it is queried about that trial. Within a
cohort, its decisions would therefore depend on the order of the queries.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from slutune.metrics.objective import Objective, Scores
from slutune.spec.schema import HalvingConfig


@dataclass(frozen=True)
class LearningCurve:
    scores: Sequence[Scores]
    """The dev scores of each completed epoch."""
    planned_epochs: int
    """Rungs are fractions of it, so trials are compared at the same point of their schedules."""


def compute_rungs(config: HalvingConfig, planned_epochs: int) -> list[int]:
    """Return the epochs after which trials can be pruned."""
    rungs, position = [], planned_epochs * config.first_rung
    while (epoch := max(1, math.ceil(position - 1e-9))) < planned_epochs:
        rungs.append(epoch)
        position *= config.factor
    return rungs


def should_prune(
    config: HalvingConfig,
    objective: Objective,
    curve: LearningCurve,
    all_curves: Iterable[LearningCurve],
) -> bool:
    """Return whether `curve` ends at a rung, outside the top `1 / config.factor` of `all_curves`.

    `all_curves` includes `curve`. A trial that ties with the last promoted trial is promoted.
    """
    rungs = compute_rungs(config, curve.planned_epochs)
    if len(curve.scores) not in rungs:
        return False
    rung_index = rungs.index(len(curve.scores))
    rung_scores = []
    for other in all_curves:
        other_rungs = compute_rungs(config, other.planned_epochs)
        if rung_index < len(other_rungs) and len(other.scores) >= other_rungs[rung_index]:
            scores = other.scores[: other_rungs[rung_index]]
            rung_scores.append(objective.select_best(scores, _get_identity))
    promoted_count = math.ceil(len(rung_scores) / config.factor)
    threshold = objective.rank_items(rung_scores, _get_identity)[promoted_count - 1]
    return objective.is_better(threshold, objective.select_best(curve.scores, _get_identity))


def _get_identity(scores: Scores) -> Scores:
    return scores
