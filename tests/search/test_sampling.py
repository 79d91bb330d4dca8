import itertools

import pytest

from slutune.results.records import TrialHistory, TrialRecord
from slutune.search.sampling import sample_cohort
from slutune.spec.resolved import load_spec
from slutune.training.protocol import EpochResult


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_finite_space_is_sampled_once_and_a_cohort_shares_its_width(create_harness, sampler):
    params = "params={width: [8, 16], alpha: {low: 0.1, high: 0.7, step: 0.2}, margin: [0.2, 0.5]}"
    harness = create_harness(params, f"search.sampler={sampler}", "search.trials=50")
    scheduler, samples = harness.create_scheduler(), []
    while cohort := scheduler.assign_cohort("tune-trial"):
        members = cohort.members.values()
        assert len({member["width"] for member in members}) == 1
        samples += [(member["width"], member["alpha"], member["margin"]) for member in members]
    assert samples[0] == (16, 0.7, 0.5)  # The nearest sample to the paper's values.
    assert sorted(samples) == list(itertools.product((8, 16), (0.1, 0.3, 0.5, 0.7), (0.2, 0.5)))


def test_tpe_converges_on_the_optimum_when_it_samples_in_cohorts(tiny_spec):
    def compute_late_regret(sampler):
        """Return the summed distance from the optimal lambda over the last 24 of 48 trials."""
        resolved_spec, trials = load_spec(tiny_spec, [f"search.sampler={sampler}"]), []
        for cohort in range(0, 48, 4):
            history = TrialHistory(objective="accuracy", trials=trials)
            for params in sample_cohort(
                *resolved_spec.candidates, resolved_spec.spec.search, history, 4
            ):
                epoch = EpochResult(1, {}, {"accuracy": 1 - abs(params["lambda"] - 0.8)}, 0.0)
                trial = TrialRecord(
                    number=len(trials),
                    cohort=cohort,
                    seed=0,
                    params=params,
                    state="complete",
                    best_epoch=epoch,
                )
                trials.append(trial)
        assert len(trials) == 48
        return sum(1 - trial.dev["accuracy"] for trial in trials[24:])

    assert compute_late_regret("tpe") < compute_late_regret("random") / 2


@pytest.mark.parametrize("sampler", ["tpe", "grid"])
def test_inactive_parameters_are_not_sampled(create_harness, sampler):
    params = "params={gan: [true, false], margin: [0.2, 0.5], noise_size: [4, 8], tau: [0.5, 1]}"
    harness = create_harness(params, f"search.sampler={sampler}", "search.trials=50")
    scheduler = harness.create_scheduler()
    while scheduler.assign_cohort("tune-trial"):
        pass
    trials = harness.create_scheduler().trials
    assert len(trials) == 2 * 2 * 2 + 2
    plain_samples = [trial.params for trial in trials if not trial.params["gan"]]
    assert sorted(plain_samples, key=lambda sample: sample["tau"]) == [
        {"gan": False, "tau": 0.5},
        {"gan": False, "tau": 1.0},
    ]
