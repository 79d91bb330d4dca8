"""Which candidate is allocated the next cohort."""

import math
from dataclasses import replace
from types import SimpleNamespace

from slutune.search.candidate_selection import CandidateSelector, CandidateState
from slutune.search.training_cost import TrainingCost
from slutune.spec.hardware import CPU_FLOPS_PER_SECOND


def create_state(name, seconds, values=(), measured_seconds=None):
    candidate = SimpleNamespace(key=name, method_name=name.rstrip("12"), has_priority=False)
    cost = TrainingCost(0, 0, serial_seconds=seconds, evaluation_flops=0, epoch_count=10)
    return CandidateState(candidate, cost, [None] * len(values), values, measured_seconds)


def select_name(*states, remaining_seconds=math.inf, candidate_gain_weight=0):
    selector = CandidateSelector(
        states, remaining_seconds, CPU_FLOPS_PER_SECOND, candidate_gain_weight
    )
    candidate = selector.select_candidate(states)
    return candidate and candidate.key


def test_unstarted_candidates_are_selected_first_by_ascending_cost():
    states = [create_state("a", 90), create_state("b", 30), create_state("c", 1, [0.9])]
    assert select_name(*states) == "b"


def test_cheaper_candidate_is_selected_at_equal_scores_until_it_has_had_many_trials():
    expensive = create_state("expensive", 50, [0.8])
    assert select_name(expensive, create_state("cheap", 10, [0.8] * 2)) == "cheap"
    assert select_name(expensive, create_state("cheap", 10, [0.8] * 10)) == "expensive"


def test_low_scoring_candidate_is_allocated_trials_only_for_an_ensemble():
    states = [create_state("strong", 100, [0.9]), create_state("weak", 1, [0.8])]
    assert select_name(*states) == "strong"
    assert select_name(*states, candidate_gain_weight=0.25) == "weak"


def test_measured_time_of_the_same_method_decides_whether_an_unstarted_candidate_is_feasible():
    states = [create_state("moe1", 10, [0.8], measured_seconds=30), create_state("moe2", 100)]
    assert select_name(*states, remaining_seconds=151) == "moe2"  # Half of 3 × 100 s.
    assert select_name(*states, remaining_seconds=149) == "moe1"
    assert select_name(*states, remaining_seconds=14) is None


def test_stage_and_a_single_epoch_must_end_within_the_budget():
    state = create_state("a", 20)
    with_stage = replace(state, cost=replace(state.cost, stage_flops=80 * CPU_FLOPS_PER_SECOND))
    single_epoch = replace(state, cost=replace(state.cost, epoch_count=1))
    assert [select_name(with_stage, remaining_seconds=n) for n in (89, 91)] == [None, "a"]
    assert [select_name(single_epoch, remaining_seconds=n) for n in (19, 21)] == [None, "a"]


def test_only_the_estimates_are_used_without_a_time_budget():
    states = [create_state("a", 10, [0.8], 1000), create_state("b", 20, [0.8], 1)]
    assert select_name(*states) == "a"
    assert select_name(*states, remaining_seconds=1e6) == "b"
