from slutune.metrics.objective import Objective
from slutune.search.pruning import LearningCurve, compute_rungs, should_prune
from slutune.spec.schema import HalvingConfig


def create_curve(accuracies, planned_epochs=4):
    return LearningCurve([{"accuracy": accuracy} for accuracy in accuracies], planned_epochs)


def test_rungs_grow_geometrically_and_exclude_the_last_epoch():
    assert compute_rungs(HalvingConfig(first_rung=0.1, factor=3), 30) == [3, 9, 27]
    assert compute_rungs(HalvingConfig(), 1) == []


def test_halving_promotes_the_better_half_and_ties_in_any_order():
    config, objective = HalvingConfig(first_rung=0.5), Objective("accuracy")
    curves_at_rung = [create_curve([0.1, accuracy]) for accuracy in (0.2, 0.9, 0.5, 0.5, 0.3)]
    all_curves = [
        *curves_at_rung,
        create_curve([0.1, 0.1, 0.1, 0.1, 1.0], planned_epochs=8),  # It had 0.1 at its rung.
        create_curve([1.0]),  # It has not reached the rung.
    ]
    decisions = [should_prune(config, objective, curve, all_curves) for curve in curves_at_rung]
    assert decisions == [True, False, False, False, True]
    assert not should_prune(config, objective, create_curve([0.1]), all_curves)
