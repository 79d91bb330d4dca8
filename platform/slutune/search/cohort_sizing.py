"""Computes the cohort size and the concurrency from the trial budget and the device memory."""

import math

from slutune.spec.candidates import Candidate
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.schema import DEFAULT_TRIAL_COUNT

_MIN_SAMPLER_ROUNDS = 4
_TPE_STARTUP_TRIALS = 10  # Optuna's TPE samples this many trials at random in any case.
_MIN_CONCURRENCY_LIMIT = 4  # Lets an autoscaling cluster grow; cohorts then become smaller.
_MAX_COHORT_SIZE = 32
_MEMORY_FRACTION = 0.5


def compute_max_cohort_size(resolved_spec: ResolvedSpec, member_capacity: float) -> int:
    """Return `search.cohort`, or the size for a worker whose memory holds `member_capacity`."""
    memory_limit = max(1, int(min(_MEMORY_FRACTION * member_capacity, _MAX_COHORT_SIZE)))
    return resolved_spec.spec.search.cohort or memory_limit


def compute_search_cohort_size(
    resolved_spec: ResolvedSpec,
    candidate: Candidate,
    concurrency: int,
    member_capacity: float = math.inf,
) -> int:
    """Return the largest size that fits in memory and leaves the sampler several rounds."""
    search, budget = resolved_spec.spec.search, resolved_spec.trial_budget
    trial_count = DEFAULT_TRIAL_COUNT if budget == math.inf else budget
    # A cohort tries one value of each parameter that its members share, so searching such a
    # parameter requires many cohorts.
    searches_shared = not candidate.space.searched.keys() <= candidate.method.per_member
    round_count = _MIN_SAMPLER_ROUNDS if searches_shared or search.sampler == "tpe" else 1
    return search.cohort or min(
        math.ceil(trial_count / round_count / concurrency),
        int(math.sqrt(trial_count) if searches_shared else trial_count),
        compute_max_cohort_size(resolved_spec, member_capacity),
    )


def compute_max_concurrency(resolved_spec: ResolvedSpec, cohort_size: int) -> float:
    """Limit concurrent cohorts, so that TPE has scores before it has sampled the whole budget."""
    budget = resolved_spec.trial_budget
    if resolved_spec.spec.search.sampler != "tpe" or budget == math.inf:
        return math.inf
    concurrent_trials = max(_TPE_STARTUP_TRIALS, budget / _MIN_SAMPLER_ROUNDS)
    return max(_MIN_CONCURRENCY_LIMIT, math.ceil(concurrent_trials / cohort_size))
