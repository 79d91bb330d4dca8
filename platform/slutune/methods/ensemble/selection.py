"""Selects an ensemble on dev, and cross-validates its gain over the best single model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from slutune.data.arrays import find_indices
from slutune.data.table import get_references
from slutune.inference.ensemble import EnsembleMember, EnsembleParams, compute_log_probabilities
from slutune.inference.predictions import Predictions
from slutune.methods.ensemble.weights import LogLoss, MemberLimits, select_weights
from slutune.metrics.calibration import fit_temperature
from slutune.metrics.cost import ModelCost
from slutune.metrics.objective import SLOT_OBJECTIVES, Scores
from slutune.metrics.scorer import Scorer

_NO_LIMITS = ModelCost(math.inf, math.inf)
_FOLD_COUNT = 5
# A few thousand rows determine five weights, so a larger dev split is sampled for the fit.
_MAX_FITTED_ROWS = 5000


@dataclass(frozen=True)
class DevModel:
    """A trained model that an ensemble may include."""

    predictions: Predictions
    """Its uncalibrated predictions for the dev scorer's `texts`."""
    cost: ModelCost


@dataclass(frozen=True)
class EnsembleSelection:
    members: Mapping[int, EnsembleMember]
    """The members by their index in `models`, by descending weight. The weights sum to 1."""
    slot_index: int | None
    """The index in `models` of the member that provides the slots."""
    temperature: float
    cost: ModelCost
    """The sum over the members."""
    dev: Scores
    """The scores on the rows that the weights were fitted to."""
    gain: float
    """The cross-validated objective minus that of `models[0]`. Accuracy replaces a slot objective,
    which the weights do not change."""
    is_gain_reliable: bool
    """Whether `gain` is positive, and the log loss falls by more than its standard error."""

    def to_params(self) -> EnsembleParams:
        return _build_params(self.members, self.slot_index)


def select_ensemble(
    scorer: Scorer, models: Sequence[DevModel], objective: str, limits: ModelCost = _NO_LIMITS
) -> EnsembleSelection | None:
    """Return the ensemble whose summed cost meets `limits`, or None if it has a single member.

    `models[0]` is the best single model that meets `limits`. If it fills slots, it is a member, so
    that the ensemble's slots are at least as good.
    """
    member_limits = MemberLimits(
        costs=np.array([model.cost for model in models]),
        limits=np.array(limits),
        is_required=(np.arange(len(models)) == 0) & (models[0].predictions.slots is not None),
    )
    rows, gold_indices = scorer.hypothesis_indices, scorer.gold_indices
    temperatures = [
        fit_temperature(model.predictions.logits[rows], gold_indices) for model in models
    ]
    log_probabilities = np.stack(
        [
            compute_log_probabilities(model.predictions.logits, temperature)
            for model, temperature in zip(models, temperatures, strict=True)
        ]
    )
    # A row whose intent the models lack has no defined loss.
    fitted_rows = np.flatnonzero(gold_indices < log_probabilities.shape[-1])
    fitted_rows = np.random.default_rng(0).permutation(fitted_rows)[:_MAX_FITTED_ROWS]
    is_first = np.arange(len(models)) == 0
    if len(fitted_rows) < _FOLD_COUNT or not member_limits.allows_members(is_first):
        return None
    loss = LogLoss(
        log_probabilities[:, rows[fitted_rows]].astype(np.float64), gold_indices[fitted_rows]
    )
    weights = select_weights(loss, member_limits)
    is_member = (weights > 0) | member_limits.is_required
    slot_index = _select_slot_member(scorer, models, objective, member_limits, is_member)
    if slot_index is not None:
        is_member[slot_index] = True
    if is_member.sum() < 2 or not weights.any():
        return None

    members = {
        index: EnsembleMember(
            weight=weights[index] / weights.sum(), temperature=temperatures[index]
        )
        for index in np.argsort(-weights, kind="stable").tolist()
        if is_member[index]
    }
    predictions = _build_params(members, slot_index).combine_predictions(
        [models[index].predictions for index in members]
    )
    temperature = float(1 / weights.sum())
    metric = "accuracy" if objective in SLOT_OBJECTIVES else objective
    gain, is_loss_lower = _cross_validate(
        scorer, metric, log_probabilities, loss, fitted_rows, member_limits
    )
    return EnsembleSelection(
        members=members,
        slot_index=slot_index,
        temperature=temperature,
        cost=ModelCost(*member_limits.costs[is_member].sum(0).tolist()),
        dev=scorer.compute_scores(replace(predictions, logits=predictions.logits / temperature)),
        gain=gain,
        is_gain_reliable=gain > 0 and is_loss_lower,
    )


def add_slot_member(
    scorer: Scorer, models: Sequence[DevModel], objective: str, limits: ModelCost = _NO_LIMITS
) -> EnsembleSelection | None:
    """Return the intents of `models[0]` with the best slots of another model, within `limits`.

    Return None if `models[0]` fills slots itself, or if no such model exists.
    """
    costs, is_first = np.array([model.cost for model in models]), np.arange(len(models)) == 0
    member_limits = MemberLimits(costs=costs, limits=np.array(limits), is_required=is_first)
    slot_index = _select_slot_member(scorer, models, objective, member_limits, is_first)
    if slot_index is None or slot_index == 0:
        return None
    predictions = replace(models[0].predictions, slots=models[slot_index].predictions.slots)
    return EnsembleSelection(
        members={
            0: EnsembleMember(weight=1, temperature=1),
            slot_index: EnsembleMember(weight=0, temperature=1),
        },
        slot_index=slot_index,
        temperature=1,
        cost=ModelCost(*costs[[0, slot_index]].sum(0).tolist()),
        dev=scorer.compute_scores(predictions),
        gain=0,
        is_gain_reliable=False,
    )


def _build_params(members: Mapping[int, EnsembleMember], slot_index: int | None) -> EnsembleParams:
    slot_member = None if slot_index is None else list(members).index(slot_index)
    return EnsembleParams(members=list(members.values()), slot_member=slot_member)


def _select_slot_member(
    scorer: Scorer,
    models: Sequence[DevModel],
    objective: str,
    limits: MemberLimits,
    is_member: NDArray[np.bool_],
) -> int | None:
    """Return the member with the best slots or, if no member has any, the best model that fits."""
    indices = [index for index, model in enumerate(models) if model.predictions.slots is not None]
    eligible_indices = [index for index in indices if is_member[index]] or [
        index
        for index in indices
        if limits.allows_members(is_member | (np.arange(len(models)) == index))
    ]
    metric = objective if objective in SLOT_OBJECTIVES else "slu_f1"
    return max(
        eligible_indices,
        key=lambda index: scorer.compute_scores(models[index].predictions).get(metric, 0),
        default=None,
    )


def _cross_validate(
    scorer: Scorer,
    metric: str,
    log_probabilities: NDArray[np.float32],
    loss: LogLoss,
    fitted_rows: NDArray[np.int64],
    limits: MemberLimits,
) -> tuple[float, bool]:
    """Return the out-of-fold gain in `metric` over model 0, and whether the loss is reliably lower.

    Each fold repeats the selection of the members. Model 0 was selected on all rows, so the
    comparison favors it.
    """
    sentence_ids = scorer.get_sentence_ids()
    text_folds = _assign_text_folds(scorer, sentence_ids)
    row_folds = text_folds[scorer.hypothesis_indices[fitted_rows]]
    logits = log_probabilities[0].copy()
    loss_reductions = loss.compute_row_losses(np.eye(len(log_probabilities))[0])
    for fold in np.unique(row_folds):
        is_held_out = row_folds == fold
        weights = select_weights(loss.select_rows(~is_held_out), limits)
        loss_reductions[is_held_out] -= loss.select_rows(is_held_out).compute_row_losses(weights)
        is_fold_text = text_folds == fold
        logits[is_fold_text] = np.tensordot(weights, log_probabilities[:, is_fold_text], 1)
    ensemble_score, single_score = (
        scorer.compute_scores(Predictions(values))[metric]
        for values in (logits, log_probabilities[0])
    )
    # The recordings of one sentence are not independent, so sum over each sentence first.
    deviations = np.bincount(sentence_ids[fitted_rows], loss_reductions - loss_reductions.mean())
    return ensemble_score - single_score, bool(loss_reductions.sum() > np.linalg.norm(deviations))


def _assign_text_folds(scorer: Scorer, sentence_ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the fold of each of `scorer.texts`. The texts of one sentence share a fold."""
    sentence_folds = np.random.default_rng(0).permutation(sentence_ids.max() + 1) % _FOLD_COUNT
    row_folds = sentence_folds[sentence_ids]
    text_folds = np.zeros(len(scorer.texts), np.int64)
    text_folds[find_indices(get_references(scorer.rows), scorer.texts)] = row_folds
    text_folds[scorer.nbest_lists.text_indices] = row_folds[scorer.nbest_lists.list_indices]
    return text_folds
