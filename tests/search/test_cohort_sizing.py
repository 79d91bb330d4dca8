from slutune.search.cohort_sizing import compute_search_cohort_size
from slutune.spec.resolved import load_spec


def compute_size(resolved_spec, *arguments):
    return compute_search_cohort_size(resolved_spec, *resolved_spec.candidates, *arguments)


def test_cohort_size_leaves_the_sampler_rounds_and_fits_in_memory(tiny_spec):
    resolved_spec = load_spec(tiny_spec, ["search={trials: 32}"])
    sizes = [compute_size(resolved_spec, 1, capacity) for capacity in (1000, 7, 0.5)]
    assert sizes == [8, 3, 1]


def test_searching_a_shared_parameter_makes_cohorts_smaller(tiny_spec):
    search = "search={trials: 36, sampler: random}"
    assert compute_size(load_spec(tiny_spec, [search]), 1) == 32
    resolved_spec = load_spec(tiny_spec, [search, "params.width=[8, 16]"])
    assert compute_size(resolved_spec, 1) == 6


def test_concurrency_limit_lets_a_cluster_grow_and_cohorts_then_shrink(create_harness):
    scheduler, limits = create_harness("search={trials: 64}").create_scheduler(), []
    for concurrency in (1, 4, 99):
        scheduler.concurrency, scheduler.member_capacities = concurrency, {"": 1000}
        cohort_size = scheduler.get_cohort_size(*scheduler.resolved_spec.candidates)
        limits.append((scheduler.max_concurrency, cohort_size))
    assert limits == [(4, 16), (4, 4), (16, 1)]
