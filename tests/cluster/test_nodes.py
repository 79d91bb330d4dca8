"""Sweeps on an external cluster whose worker nodes join, fail or are misconfigured."""

import os
import signal
import subprocess
from importlib.metadata import version

import psutil
import pytest

from cli_runner import start_sweep
from fault_injection import EpochLog
from services import run_ray_cluster, skip_unless_ci

pytestmark = pytest.mark.cluster

BASE_OVERRIDES = ["search.verdict=off", "search.cohort=2"]
# The driver imports a spec's method before it connects to the cluster.
OLD_RAY_MODULE = """
import ray
from slutune.methods.dri_gan.method import DriGan
ray.__version__ = "2.0.1"
"""


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "cluster").mkdir()
    with run_ray_cluster(tmp_path / "cluster") as ray_cluster:
        yield ray_cluster


def test_ray_train_recovers_from_a_worker_crash_and_a_node_failure(
    cluster, results, tmp_path, tiny_spec
):
    cluster.start_head("--no-monitor", dashboard=False).add_worker()
    second_node, epoch_log = cluster.add_worker(), EpochLog(tmp_path)
    overrides = [*BASE_OVERRIDES, *epoch_log.overrides, "resources.workers=2", "search.trials=4"]
    overrides += ["params.epochs=4", "params.step_seconds=0.2"]
    command = start_sweep(tmp_path, tiny_spec, *overrides, **cluster.driver_environment)
    os.kill(epoch_log.wait_for_epochs(command, 2)["pid"], signal.SIGKILL)
    epoch_log.wait_for_epochs(command, 2)
    second_node.kill_process_tree()
    command.wait_until(lambda: "Waiting for workers" in command.output)
    cluster.add_worker()
    assert "2 workers with 1 CPU each, under Ray Train" in command.wait_for_exit().output
    results.assert_trial_count(4)
    assert results.summary["trials"]["complete"] == 4
    assert epoch_log.repeated_epoch_count <= 2


def test_nodes_that_join_late_are_used_and_cohorts_share_a_gpu(
    cluster, results, tmp_path, tiny_spec
):
    """The nodes only declare a GPU to Ray, so this tests the scheduling and not CUDA."""
    # Like a node with many CPUs, these retain their idle workers.
    cluster.environment["RAY_num_workers_soft_limit"] = "16"
    cluster.start_head("--no-monitor", dashboard=False)
    epoch_log = EpochLog(tmp_path)
    overrides = [*BASE_OVERRIDES, *epoch_log.overrides, "resources.gpus=0.5", "search.trials=8"]
    overrides += ["params.epochs=1", "method=fault_injection:SimulatedGpuMethod"]
    with epoch_log.block_epochs():
        command = start_sweep(tmp_path, tiny_spec, *overrides, **cluster.driver_environment)
        command.wait_until(lambda: "Waiting for workers" in command.output)
        first_node = cluster.add_worker("--num-gpus=1")
        epoch_log.wait_for_epochs(command, 2)
        cluster.add_worker("--num-gpus=1")
        epoch_log.wait_for_epochs(command, 2)
        assert (
            epoch_log.count_distinct_values("pid"),
            epoch_log.count_distinct_values("raylet"),
        ) == (4, 2)
        assert not psutil.pid_exists(epoch_log.task_pid)  # It would hold GPU memory.
        first_node.kill_process_tree()
    output = command.wait_for_exit().output
    assert "2 cohorts at a time, on 1 worker with 0.5 CPU and 0.5 GPU" in output
    results.assert_trial_count(8)
    assert (results.summary["trials"]["complete"], epoch_log.repeated_epoch_count) == (8, 2)


def test_a_sweep_waits_for_the_autoscaler_unless_its_request_is_infeasible(
    cluster, results, tmp_path, tiny_spec
):
    cluster.start_autoscaling(small=({"CPU": 1}, 2))
    epoch_log, environment = EpochLog(tmp_path), cluster.driver_environment
    overrides = [*BASE_OVERRIDES, *epoch_log.overrides, "search.trials=4", "params.epochs=1"]
    infeasible = start_sweep(tmp_path, tiny_spec, *overrides, "resources.workers=3", **environment)
    assert "Error: A trial needs 3 × (1 CPU, 0 GPU)" in infeasible.wait_for_exit(2).output

    with epoch_log.block_epochs():
        command = start_sweep(tmp_path, tiny_spec, *overrides, **environment)
        epoch_log.wait_for_epochs(command, 2)
        assert epoch_log.count_distinct_values("raylet") == 2
    assert "Waiting for workers" in command.wait_for_exit().output
    assert "1 cohort at a time" in command.output
    results.assert_trial_count(4)


def test_unshared_storage_a_wrong_ray_version_and_a_wrong_token_fail_before_training(
    cluster, results, tmp_path, tiny_spec
):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        skip_unless_ci("creating a mount namespace is not permitted")
    # The worker node has an empty, private file system at the output directory's path.
    script = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", script, results.output_directory]
    cluster.start_head("--no-monitor", dashboard=False).add_worker(wrapper=wrapper)
    (tmp_path / "old_ray.py").write_text(OLD_RAY_MODULE)

    # The three sweeps run concurrently, so each has a different name.
    environment = cluster.driver_environment
    unshared_storage = start_sweep(tmp_path, tiny_spec, **environment)
    wrong_version = start_sweep(
        tmp_path, tiny_spec, "name=version", "method=old_ray:DriGan", **environment
    )
    wrong_token = start_sweep(
        tmp_path, tiny_spec, "name=token", **environment | {"RAY_AUTH_TOKEN": "incorrect-token"}
    )

    assert f"cannot access {results.directory}" in unshared_storage.wait_for_exit(2).output
    assert not (results.directory / "sweep.json").exists()
    assert {"2.0.1", version("ray")} <= set(wrong_version.wait_for_exit(1).output.split())
    assert "Error: Cannot connect to the Ray cluster" in wrong_token.wait_for_exit(1).output
    assert "incorrect-token" not in wrong_token.output
