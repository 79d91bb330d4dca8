"""The ensemble's weights, members and cross-validated gain, on simulated predictions."""

import math

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import softmax

from slutune.data.table import SCHEMA
from slutune.inference.ensemble import EnsembleMember, EnsembleParams
from slutune.inference.predictions import Predictions
from slutune.methods.ensemble.selection import DevModel, add_slot_member, select_ensemble
from slutune.methods.ensemble.weights import MAX_MEMBER_COUNT, LogLoss
from slutune.metrics.cost import ModelCost
from slutune.metrics.scorer import Scorer

INTENTS = ["a", "b", "c"]
ROW_COUNT = 400
GOLD_INDICES = np.arange(ROW_COUNT) % 3
GOLD_SLOTS = [[("word", "row")]] * ROW_COUNT


def create_scorer(row_count=ROW_COUNT):
    """Row i has the i-th of `Scorer.texts`."""
    rows = [
        {"text": f"row {index:03}", "intent": INTENTS[index % 3], "slots": GOLD_SLOTS[index]}
        for index in range(row_count)
    ]
    return Scorer(pa.Table.from_pylist(rows, SCHEMA), INTENTS)


def simulate_model(seed, signal=1.0, cost=(1, 1), scale=1.0, slots=None):
    """Return a model whose errors are independent of those of another seed."""
    noise = np.random.default_rng(seed).normal(size=(ROW_COUNT, 3))
    logits = scale * (signal * np.eye(3)[GOLD_INDICES] + noise)
    return DevModel(Predictions(logits.astype(np.float32), slots), ModelCost(*cost))


@pytest.fixture(scope="module")
def scorer():
    return create_scorer()


def test_logits_are_the_weighted_sum_of_calibrated_log_probabilities():
    members = [
        EnsembleMember(weight=0.75, temperature=1),
        EnsembleMember(weight=0.25, temperature=2),
    ]
    first = Predictions(np.log([[0.8, 0.2]], dtype=np.float32) + 7)
    second = Predictions(np.log([[1, 9]], dtype=np.float32), [[("type", "value")]])  # 1:3 at T=2
    combined = EnsembleParams(members=members, slot_member=1).combine_predictions([first, second])
    expected = [math.log(0.8**0.75 * 0.25**0.25), math.log(0.2**0.75 * 0.75**0.25)]
    assert combined.logits[0] == pytest.approx(expected, abs=1e-6)
    assert combined.slots == second.slots


def test_masked_logit_of_a_member_with_no_weight_has_no_effect():
    members = [EnsembleMember(weight=weight, temperature=1) for weight in (1, 0)]
    logits = np.array([[[1, 0]], [[-np.inf, 0]]], np.float32)
    combined = EnsembleParams(members=members).combine_predictions(list(map(Predictions, logits)))
    assert softmax(combined.logits[0]).max() == pytest.approx(1 / (1 + math.exp(-1)))


def test_fitted_weights_equal_the_minimum_of_a_grid_search():
    logits = np.random.default_rng(0).normal(size=(3, 30, 3))
    logits[:2] += np.eye(3)[GOLD_INDICES[:30]]
    logits[2] -= np.eye(3)[GOLD_INDICES[:30]]  # Its unconstrained weight would be negative.

    def compute_loss(weights):
        probabilities = np.exp(weights[0] * logits[0] + weights[1] * logits[1])
        likelihoods = probabilities[range(30), GOLD_INDICES[:30]] / probabilities.sum(1)
        return -np.log(likelihoods).sum() + np.square(weights).sum() / 2

    grid = np.arange(0, 2, 0.04)
    expected = min(((first, second) for first in grid for second in grid), key=compute_loss)
    weights = LogLoss(logits, GOLD_INDICES[:30]).fit_weights(np.ones(3, bool))
    assert weights == pytest.approx([*expected, 0], abs=0.04)


def test_independent_errors_give_a_reliable_gain_whatever_the_scale_of_the_logits(scorer):
    models = [simulate_model(0), simulate_model(1, scale=10), simulate_model(2, signal=-0.5)]
    selection = select_ensemble(scorer, models, "accuracy")
    weights = {index: member.weight for index, member in selection.members.items()}
    assert weights == pytest.approx({0: 0.5, 1: 0.5}, abs=0.1)
    single_accuracy = scorer.compute_scores(models[0].predictions)["accuracy"]
    assert selection.gain == pytest.approx(selection.dev["accuracy"] - single_accuracy, abs=0.02)
    assert selection.gain > 0.05
    assert selection.is_gain_reliable
    assert (selection.cost, selection.slot_index) == ((2, 2), None)


def test_gain_from_models_without_information_is_rarely_reliable(scorer):
    selections = [
        select_ensemble(
            scorer,
            [simulate_model(seed), *(simulate_model([seed, i], signal=0) for i in range(1, 5))],
            "accuracy",
        )
        for seed in range(12)
    ]
    selections = [selection for selection in selections if selection]
    assert selections  # In sample, noise gets weight.
    assert not any(selection.is_gain_reliable for selection in selections)


def test_copy_of_a_member_is_removed(scorer):
    models = [simulate_model(0), simulate_model(0), simulate_model(1)]
    assert select_ensemble(scorer, models[:2], "macro_f1") is None
    assert select_ensemble(scorer, models, "macro_f1").members.keys() in ({0, 2}, {1, 2})


@pytest.mark.parametrize(
    ("limits", "expected_indices"),
    [
        ((math.inf, math.inf), {0, 1, 2, 3}),
        ((7, math.inf), {0, 2, 3}),
        ((math.inf, 3), {0, 1, 3}),
        ((7, 3), {0, 3}),
        ((1.5, math.inf), None),
    ],
)
def test_members_meet_the_limits_on_summed_cost(scorer, limits, expected_indices):
    costs = [(1, 1), (6, 1), (1, 50), (1, 1)]
    models = [simulate_model(seed, cost=cost) for seed, cost in enumerate(costs)]
    selection = select_ensemble(scorer, models, "accuracy", ModelCost(*limits))
    assert (selection and selection.members.keys()) == expected_indices


def test_member_count_is_limited(scorer):
    selection = select_ensemble(scorer, list(map(simulate_model, range(8))), "accuracy")
    assert len(selection.members) == MAX_MEMBER_COUNT


def test_slots_come_from_the_best_slot_member(scorer):
    half_slots = [slots * (index % 2) for index, slots in enumerate(GOLD_SLOTS)]
    models = [simulate_model(0, slots=half_slots), simulate_model(1, 2, slots=GOLD_SLOTS)]
    selection = select_ensemble(scorer, models, "accuracy")
    assert (list(selection.members), selection.slot_index) == ([1, 0], 1)
    assert (selection.to_params().slot_member, selection.dev["slu_f1"]) == (0, 1)


@pytest.mark.parametrize("slot_index", [0, 2])
def test_only_slot_model_is_a_member_even_with_no_weight(scorer, slot_index):
    models = [simulate_model(0), simulate_model(1)]
    models.insert(slot_index, simulate_model(2, signal=-1, slots=GOLD_SLOTS))
    selection = select_ensemble(scorer, models, "accuracy")
    assert (selection.slot_index, selection.members[slot_index].weight) == (slot_index, 0)
    limited = select_ensemble(scorer, models, "accuracy", ModelCost(2, 2))
    assert limited.slot_index == (0 if slot_index == 0 else None)


def test_slot_model_is_added_to_the_best_single_model_within_the_limits(scorer):
    models = [simulate_model(0), simulate_model(1), simulate_model(2, slots=GOLD_SLOTS)]
    selection = add_slot_member(scorer, models, "accuracy", ModelCost(2, 2))
    assert {index: member.weight for index, member in selection.members.items()} == {0: 1, 2: 0}
    assert selection.dev["slu_f1"] == 1
    assert add_slot_member(scorer, models, "accuracy", ModelCost(1.5, 2)) is None
    assert add_slot_member(scorer, models[::-1], "accuracy") is None


def test_a_few_dev_rows_give_no_ensemble():
    models = [
        DevModel(Predictions(simulate_model(seed).predictions.logits[:4]), ModelCost(1, 1))
        for seed in range(2)
    ]
    assert select_ensemble(create_scorer(4), models, "accuracy") is None
