"""Fits an ensemble's non-negative weights by log loss, and selects its members under limits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax

type Weights = NDArray[np.float64]
"""One weight per model. Their sum is the inverse of the ensemble's temperature."""

MAX_MEMBER_COUNT = 5
# A member below either fraction adds its whole cost, but changes few predictions. Two similar
# models share their weight, so only the second test removes one of them.
_MIN_WEIGHT_FRACTION = 0.05
_MIN_LOSS_REDUCTION = 0.005


@dataclass(frozen=True)
class LogLoss:
    """An ensemble's loss on some dev rows, as a function of its weights. It is convex."""

    log_probabilities: NDArray[np.float64]
    """The models' calibrated outputs, as [models, rows, intents]."""
    gold_indices: NDArray[np.int64]

    def select_rows(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(self.log_probabilities[:, rows], self.gold_indices[rows])

    def compute_row_losses(self, weights: Weights) -> NDArray[np.float64]:
        log_probabilities = log_softmax(np.tensordot(weights, self.log_probabilities, 1), axis=-1)
        return -log_probabilities[np.arange(len(self.gold_indices)), self.gold_indices]

    def fit_weights(self, is_member: NDArray[np.bool_]) -> Weights:
        """Minimize the summed loss plus half the squared weights. Non-members get a weight of 0.

        The penalty keeps the weights finite if no row is misclassified, and shares weight between
        similar models, such as two seeds of one trial.
        """
        inputs = self.log_probabilities[is_member]
        gold_sums = inputs[:, np.arange(len(self.gold_indices)), self.gold_indices].sum(1)

        def compute_loss_and_gradient(weights: Weights) -> tuple[float, Weights]:
            logits = np.tensordot(weights, inputs, 1)
            max_logits = logits.max(-1, keepdims=True)
            exponentials = np.exp(logits - max_logits)
            sums = exponentials.sum(-1, keepdims=True)
            loss = (max_logits + np.log(sums)).sum() - weights @ gold_sums + weights @ weights / 2
            return loss, np.tensordot(inputs, exponentials / sums, 2) - gold_sums + weights

        weights = np.zeros(len(is_member))
        weights[is_member] = minimize(
            compute_loss_and_gradient,
            np.full(len(inputs), 1 / len(inputs)),
            jac=True,
            bounds=[(0, None)] * len(inputs),
        ).x
        return weights


@dataclass(frozen=True)
class MemberLimits:
    costs: NDArray[np.float64]
    """Shape [models, resources]."""
    limits: NDArray[np.float64]
    """The upper limit of the members' summed cost, for each resource."""
    is_required: NDArray[np.bool_]
    """The models that are members even with a weight of 0. Together they meet the limits."""

    def allows_members(self, is_member: NDArray[np.bool_]) -> bool:
        is_within_limits = (self.costs[is_member].sum(0) <= self.limits).all()
        return bool(is_within_limits and is_member.sum() <= MAX_MEMBER_COUNT)


def select_weights(loss: LogLoss, limits: MemberLimits) -> Weights:
    """Fit all eligible models, then remove members and refit until the rest meet `limits`."""
    identity = np.eye(len(limits.costs), dtype=bool)
    is_eligible = np.array(
        [limits.allows_members(limits.is_required | model) for model in identity]
    )
    while True:
        weights = loss.fit_weights(is_eligible)
        is_member = (weights > 0) | limits.is_required
        removable = np.flatnonzero(is_member & ~limits.is_required)
        if not len(removable):
            return weights
        if limits.allows_members(is_member):
            index = removable[weights[removable].argmin()]
            if _should_retain_member(loss, weights, index):
                return weights
        else:
            index = _select_member_to_remove(loss, limits, weights, is_member, removable)
        is_eligible[index] = False


def _should_retain_member(loss: LogLoss, weights: Weights, index: np.int64) -> bool:
    if weights[index] < _MIN_WEIGHT_FRACTION * weights.sum():
        return False
    is_other_member = (weights > 0) & (np.arange(len(weights)) != index)
    if not is_other_member.any():
        return True
    other_loss = loss.compute_row_losses(loss.fit_weights(is_other_member)).sum()
    return bool(loss.compute_row_losses(weights).sum() <= (1 - _MIN_LOSS_REDUCTION) * other_loss)


def _select_member_to_remove(
    loss: LogLoss,
    limits: MemberLimits,
    weights: Weights,
    is_member: NDArray[np.bool_],
    removable: NDArray[np.int64],
) -> np.int64:
    """Return the member whose removal adds the least loss per freed fraction of excess cost."""
    excess: Weights = limits.costs[is_member].sum(0) - limits.limits
    freed_fractions: Weights = np.ones(len(weights))  # if only the member count is too high
    if (is_exceeded := excess > 0).any():
        # Without the annotations, mypy takes minutes to resolve NumPy's overloads.
        fractions: Weights = limits.costs[:, is_exceeded] / excess[is_exceeded]
        freed_fractions = fractions.clip(max=1).mean(1)
    full_loss, ratios = loss.compute_row_losses(weights).mean(), []
    for index in removable:
        other_weights = np.where(np.arange(len(weights)) == index, 0, weights)
        other_weights *= weights.sum() / (other_weights.sum() or 1)
        added_loss = loss.compute_row_losses(other_weights).mean() - full_loss
        ratios.append(added_loss / freed_fractions[index])
    return removable[np.argmin(ratios)]
