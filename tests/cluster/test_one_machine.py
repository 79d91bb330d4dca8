"""Fault tolerance on the embedded Ray cluster: kills, interrupts, and exhausted memory or disk."""

import shutil
import signal
import subprocess

import pytest

from cli_runner import SweepResults, invoke_cli, start_sweep
from fault_injection import FAULT_INJECTING_METHOD, EpochLog, run_sweep_until_killed
from services import skip_unless_ci

pytestmark = pytest.mark.cluster

NO_VERDICT = "search.verdict=off"
GIB = 2**30


@pytest.fixture
def reference_trials(create_harness, output_template):
    """The Optuna trials of the tiny spec's search, without faults and on one worker."""
    harness = create_harness(stage_directory=output_template / "stages")
    harness.run_search()
    return SweepResults(harness.path.parent).trials


def test_a_kill_during_any_write_loses_at_most_one_epoch(create_harness, forkserver, tmp_path):
    epoch_log = EpochLog(tmp_path)
    overrides = [*epoch_log.overrides, NO_VERDICT, "search.trials=10", "params.epochs=4"]
    harness = create_harness(*overrides, stage_directory=tmp_path / "stages")
    kill_points = [
        "add_trial",
        "embeddings/.*vectors",
        "trials/1/checkpoints/3/state",
        "trials/3/model/w",
    ]
    for kill_point in kill_points:
        process = forkserver.Process(target=run_sweep_until_killed, args=[harness, kill_point])
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL, kill_point
    harness.run_sweep()
    results = SweepResults(harness.path.parent)
    assert len({str(trial.params) for trial in results.trials}) == len(results.trials) == 10
    assert results.summary["trials"]["complete"] == 10
    assert epoch_log.repeated_epoch_count <= 3  # Two kills during training, and one cohort split.


def test_a_sweep_resumes_after_an_interrupt_and_a_kill_and_extends_with_the_same_trials(
    results, reference_trials, tmp_path, tiny_spec
):
    epoch_log = EpochLog(tmp_path)
    # Unlike `epoch_log.overrides`, these keep the pruning and the default checkpoint interval.
    overrides = [item for item in epoch_log.overrides if item.startswith(("method=", "params."))]
    overrides += [NO_VERDICT, "params.step_seconds=0.1", "search.trials=12"]
    interrupted = start_sweep(tmp_path, tiny_spec, *overrides)
    epoch_log.wait_for_epochs(interrupted, 7)  # The first cohort has six epochs.
    with epoch_log.block_epochs():
        interrupted.wait_until(lambda: "complete" in interrupted.output)
        duplicate = start_sweep(tmp_path, tiny_spec, *overrides)
        assert "already running" in duplicate.wait_for_exit(2).output
        interrupted.process.send_signal(signal.SIGINT)
        interrupted.wait_until(lambda: "Saving at the end of this epoch" in interrupted.output)
    assert "same command resumes" in interrupted.wait_for_exit(130).output
    assert "RUNNING" not in {run.info.status for run in results.get_runs("trial")}

    killed = start_sweep(tmp_path, tiny_spec, *overrides, "resources.checkpoint_seconds=0")
    epoch_log.wait_for_epochs(killed, 2)
    killed.inspect_processes()
    killed.process.kill()  # The driver kills itself when its parent's connection closes.
    killed.wait_for_exit(-signal.SIGKILL)
    status = invoke_cli("status", "--out", results.output_directory).stdout
    assert "killed; the same command resumes" in status

    output = start_sweep(tmp_path, tiny_spec, *overrides, "search.trials=13").wait_for_exit().output
    assert "holds this sweep's lease" not in output
    results.assert_trial_count(13)
    expected = [(trial.params, trial.value) for trial in reference_trials]
    assert [(trial.params, trial.value) for trial in results.trials[:8]] == expected
    assert epoch_log.repeated_epoch_count <= 1


def test_two_ray_train_workers_match_one_worker(results, reference_trials, tmp_path, tiny_spec):
    command = start_sweep(tmp_path, tiny_spec, "resources.workers=2", NO_VERDICT).wait_for_exit()
    assert "2 workers with" in command.output
    assert command.listening_addresses == {"127.0.0.1"}
    results.assert_trial_count(8)
    for trial, reference_trial in zip(results.trials, reference_trials, strict=True):
        assert trial.params == reference_trial.params
        loss = trial.user_attrs["epoch 2"]["losses"]["discriminator"]
        expected_loss = reference_trial.user_attrs["epoch 2"]["losses"]["discriminator"]
        assert loss == pytest.approx(expected_loss, rel=1e-4)


def test_only_the_trial_that_crashes_its_worker_fails(results, tmp_path, tiny_spec):
    params = "params={fault: [none, exit], width: 8, epochs: 2}"
    start_sweep(tmp_path, tiny_spec, FAULT_INJECTING_METHOD, NO_VERDICT, params).wait_for_exit()
    results.assert_trial_count(2)
    assert [trial.state.name for trial in results.trials] == ["COMPLETE", "FAIL"]


def test_a_cohort_is_split_after_rays_memory_monitor_kills_it(results, tmp_path, tiny_spec):
    from ray._common.utils import get_system_memory
    from ray._private.utils import get_used_memory

    # The monitor measures the whole machine, where a concurrent test may allocate or free 3 GiB.
    # The sweep itself needs about 2 GiB. A threshold 6 GiB above the current usage is therefore
    # reached only by the injected allocation, and 9 GiB always suffices to reach it.
    total_bytes, used_bytes = get_system_memory(), get_used_memory()
    if total_bytes - used_bytes < 10 * GIB:
        pytest.skip("the test needs 10 GiB of free memory")
    threshold = (used_bytes + 6 * GIB) / total_bytes
    overrides = [FAULT_INJECTING_METHOD, NO_VERDICT, "search.halving=off", "search.trials=4"]
    overrides += ["params.epochs=2", "params.allocated_chunks=36"]
    command = start_sweep(
        tmp_path, tiny_spec, *overrides, RAY_memory_usage_threshold=str(threshold)
    )
    assert "Cohorts now have up to 2 trials" in command.wait_for_exit().output
    results.assert_trial_count(4)
    assert not results.summary["trials"]["failed"]


def test_the_first_error_is_shown_when_all_trials_fail(results, tmp_path, tiny_spec):
    overrides = [FAULT_INJECTING_METHOD, "params.fault=raise", "search.trials=1"]
    command = start_sweep(tmp_path, tiny_spec, *overrides, "resources.ray_train=true")
    output = command.wait_for_exit(1).output
    assert "under Ray Train" in output
    assert "RuntimeError: injected fault" in output
    results.assert_trial_count(1)


def test_a_full_disk_stops_the_sweep_and_fails_no_trial(output_template, tmp_path, tiny_spec):
    mount_point, epoch_log = tmp_path / "results", EpochLog(tmp_path)
    overrides = [*epoch_log.overrides, NO_VERDICT, "search.trials=4", "params.step_seconds=0.2"]
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", mount_point]).returncode:
        skip_unless_ci("mounting a tmpfs is not permitted")
    try:
        shutil.copytree(output_template, mount_point, dirs_exist_ok=True)
        command, filler_path = start_sweep(tmp_path, tiny_spec, *overrides), mount_point / "filler"
        epoch_log.wait_for_epochs(command, 2)
        with epoch_log.block_epochs(), pytest.raises(OSError, match="No space"):
            filler_path.write_bytes(bytes(40 * 2**20))
        output = command.wait_for_exit(1).output
        assert "No space left" in output or "disk is full" in output
        assert "the same command resumes" in output
        assert "Traceback" not in output

        filler_path.unlink()
        start_sweep(tmp_path, tiny_spec, *overrides).wait_for_exit()
        results = SweepResults(mount_point)
        results.assert_trial_count(4)
        assert results.summary["trials"]["complete"] == 4
        assert epoch_log.repeated_epoch_count <= 1
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=True)
