"""Samples a cohort's parameters with Optuna's samplers.

Sampling uses an in-memory copy of the study. Each trial is then added to the stored study in one
transaction, and a duplicate sample is discarded without being recorded.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from slutune.results.records import TrialHistory, TrialRecord
from slutune.search.study_store import OPTUNA_STATES
from slutune.spec.candidates import Candidate
from slutune.spec.schema import SearchConfig
from slutune.spec.space import Choices, Dimension, ParamValues, SearchSpace

_MAX_RANDOM_ATTEMPTS = 20


def build_distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    return {name: _build_distribution(dimension) for name, dimension in space.searched.items()}


def sample_cohort(
    candidate: Candidate, config: SearchConfig, history: TrialHistory, size: int
) -> list[ParamValues]:
    """Return up to `size` new samples that differ only in the method's `per_member` parameters.

    A sample omits its inactive parameters. `history` has the trials of all candidates.
    """
    sampler = _UniqueSampler(candidate, config, history)
    first_sample = sampler.sample_new_params(None)
    if first_sample is None:
        return []
    per_member = candidate.method.per_member
    shared_params = {name: value for name, value in first_sample.items() if name not in per_member}
    samples = [first_sample]
    while len(samples) < size:
        sampler.mark_running(samples[-1])
        if (sample := sampler.sample_new_params(shared_params)) is None:
            break
        samples.append(sample)
    return samples


class _UniqueSampler:
    def __init__(self, candidate: Candidate, config: SearchConfig, history: TrialHistory) -> None:
        self._candidate, self._config, self._space = candidate, config, candidate.space
        self._distributions = build_distributions(self._space)
        trials = [trial for trial in history.trials if trial.candidate == candidate.key]
        self._used_keys = {self._get_key(trial.params) for trial in trials}
        self._study = optuna.create_study(direction="maximize")
        self._study.add_trials(
            self._convert_trial(trial, history.get_value(trial)) for trial in trials
        )
        # The seed includes the trial count, so that a resumed sweep does not repeat its samples.
        seeds = np.random.SeedSequence([self._config.seed, len(history.trials)]).generate_state(2)
        self._tpe_sampler = TPESampler(seed=int(seeds[0]))
        self._random_sampler = RandomSampler(seed=int(seeds[1]))

    def sample_new_params(self, shared_params: ParamValues | None) -> ParamValues | None:
        """Return an unused sample, or None if there is none.

        `shared_params` are the active shared parameters of the cohort, or None for a new cohort.
        """
        space, per_member = self._space, self._candidate.method.per_member
        fixed_params = {}
        if shared_params is not None:
            values = space.get_default_sample() | shared_params
            fixed_params = {name: values[name] for name in values if name not in per_member}
        for sample in self._generate_samples(fixed_params):
            if self._get_key(sample) in self._used_keys:
                continue
            # All members omit the same shared parameters, so that they resolve to equal values.
            omitted_names = {*self._candidate.find_inactive_params(sample)} - fixed_params.keys()
            omitted_names |= fixed_params.keys() - (shared_params or {}).keys()
            active_sample = {name: sample[name] for name in sample if name not in omitted_names}
            if self._get_key(active_sample) not in self._used_keys:
                return active_sample
        return None

    def mark_running(self, params: ParamValues) -> None:
        """Add a running trial, which makes TPE's next samples avoid the region of `params`."""
        self._used_keys.add(self._get_key(params))
        trial = TrialRecord(number=0, cohort=0, seed=0, params=params)
        self._study.add_trial(self._convert_trial(trial, None))

    def _generate_samples(self, fixed_params: ParamValues) -> Iterator[ParamValues]:
        """Yield the initial samples, a TPE sample, random samples, then a finite space's grid."""
        for sample in (self._candidate.get_first_sample(), *self._candidate.initial_samples):
            is_first = not self._used_keys or sample in self._candidate.initial_samples
            if is_first and fixed_params.items() <= sample.items():
                yield sample
        if self._config.sampler == "tpe":
            yield self._sample_params(self._tpe_sampler, fixed_params)
        if self._config.sampler != "grid":
            for _ in range(_MAX_RANDOM_ATTEMPTS):
                yield self._sample_params(self._random_sampler, fixed_params)
        searched = self._space.searched
        free_names = [name for name in searched if name not in fixed_params]
        if all(searched[name].size < math.inf for name in free_names):
            for values in itertools.product(*(searched[name].values for name in free_names)):
                yield fixed_params | dict(zip(free_names, values, strict=True))

    def _sample_params(self, sampler: BaseSampler, fixed_params: ParamValues) -> ParamValues:
        self._study.sampler = sampler
        self._study.enqueue_trial(fixed_params)
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=TrialState.FAIL)  # Samplers ignore failed trials.
        searched = self._space.searched
        return {name: searched[name].find_nearest(value) for name, value in trial.params.items()}

    def _convert_trial(self, trial: TrialRecord, value: float | None) -> FrozenTrial:
        # A failed trial gets the worst value. If it were ignored, TPE would keep sampling its
        # region as unexplored.
        state, value = ("complete", 0.0) if trial.state == "failed" else (trial.state, value)
        return optuna.trial.create_trial(
            state=OPTUNA_STATES[state],
            value=value if state == "complete" else None,
            params=trial.params,
            distributions={name: self._distributions[name] for name in trial.params},
            intermediate_values={} if value is None else {len(trial.epochs): value},
        )

    def _get_key(self, params: ParamValues) -> tuple[object, ...]:
        return tuple(params.get(name, ...) for name in self._distributions)


def _build_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choices):
        return CategoricalDistribution(dimension.values)
    if isinstance(dimension.step, int):
        return IntDistribution(
            int(dimension.low), int(dimension.high), dimension.log, dimension.step
        )
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)
