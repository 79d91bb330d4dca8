import pytest

from slutune.core.errors import UserError
from slutune.execution.resources import allocate_resources
from slutune.spec.schema import ResourcesConfig

GPU_CLUSTER = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 8, "GPU": 4}]


@pytest.mark.parametrize(
    ("requested", "nodes", "expected_cpus", "expected_gpus", "expected_concurrency"),
    [
        ({}, [{"CPU": 2}], 2, 0, 1),
        ({}, [{"CPU": 16}], 4, 0, 4),
        ({"workers": 2}, [{"CPU": 2}], 1, 0, 1),
        ({"workers": 2}, GPU_CLUSTER, 2, 1, 4),
        ({"gpus": 0.25}, GPU_CLUSTER, 0.5, 0.25, 32),
        ({"gpus": 0}, GPU_CLUSTER, 4, 0, 10),
    ],
)
def test_allocate_resources_derives_unset_values_from_the_nodes(
    requested, nodes, expected_cpus, expected_gpus, expected_concurrency
):
    allocation = allocate_resources(ResourcesConfig(**requested), nodes)
    assert allocation.cpus_per_worker == expected_cpus
    assert allocation.gpus_per_worker == expected_gpus
    assert allocation.concurrency == expected_concurrency
    assert allocation.uses_ray_train == (allocation.workers_per_cohort > 1)


@pytest.mark.parametrize("requested", [{"workers": 3}, {"gpus": 1}, {"cpus": 4}])
def test_allocate_resources_rejects_a_request_that_exceeds_the_nodes(requested):
    with pytest.raises(UserError, match="there are 2 CPU and 0 GPU"):
        allocate_resources(ResourcesConfig(**requested), [{"CPU": 2}])
