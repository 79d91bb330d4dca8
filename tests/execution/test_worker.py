from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from slutune.core.errors import DeviceError
from slutune.execution.resources import ResourceAllocation
from slutune.execution.train_runner import _init_process_group, create_torch_config
from slutune.execution.worker import run_task
from slutune.search.failures import WorkerFailure


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a usable GPU")
def test_gpu_that_torch_cannot_use_stops_the_sweep_and_fails_no_trial(create_harness):
    harness, allocation = create_harness(), ResourceAllocation(1, 1, 1, uses_ray_train=False)
    with pytest.raises(DeviceError, match=r"cannot use it: .*(NVIDIA|CUDA)") as error:
        run_task(lambda context, device: device, harness.context, allocation)
    scheduler = harness.create_scheduler()
    scheduler.assign_cohort("tune-trial")
    scheduler.release_cohort("tune-trial", WorkerFailure.from_exception(error.value))
    assert "resources.gpus=0" in str(scheduler.fatal_error)
    assert {trial.state for trial in scheduler.trials} == {"running"}


def test_process_group_waits_a_day_for_a_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert create_torch_config(None).timeout_s == 24 * 3600
    _init_process_group(create_torch_config(str(tmp_path / "store")), world_size=1, rank=0)
    try:
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timedelta(hours=24)
    finally:
        dist.destroy_process_group()
