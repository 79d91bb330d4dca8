"""A sweep of several candidates on the embedded Ray cluster."""

import signal

import pytest

from cli_runner import SweepResults, start_sweep
from fault_injection import EpochLog

pytestmark = pytest.mark.cluster


def test_a_killed_sweep_of_candidates_resumes_to_the_same_trials(
    create_harness, results, tiny_candidates_spec, tmp_path
):
    epoch_log = EpochLog(tmp_path)
    overrides = [
        f"candidates.gan.{item}" if item.startswith(("method=", "params.")) else item
        for item in epoch_log.overrides
    ]
    overrides += ["search.cohort=2", "search.trials=6"]
    with epoch_log.block_epochs():
        killed = start_sweep(tmp_path, tiny_candidates_spec, *overrides)
        epoch_log.wait_for_epochs(killed, 1)
        killed.kill_process_tree()
    killed.wait_for_exit(-signal.SIGKILL)
    states = [trial.state.name for trial in results.trials]
    assert states[0] == "COMPLETE"
    assert states[-1] == "RUNNING"

    output = start_sweep(tmp_path, tiny_candidates_spec, *overrides).wait_for_exit().output
    assert output.splitlines()[-1].startswith("Result")
    harness = create_harness(*overrides, spec_path=tiny_candidates_spec)
    harness.run_search()
    expected_trials = SweepResults(harness.path.parent).trials
    assert [(trial.params, trial.value) for trial in results.trials] == [
        (trial.params, trial.value) for trial in expected_trials
    ]
    run_candidates = [run.data.tags["slutune.candidate"] for run in results.get_runs("trial")]
    assert run_candidates == [trial.user_attrs["candidate"] for trial in expected_trials]
    assert set(run_candidates) == {"linear", "gan", "moe"}
    assert len(results.mlflow.search_model_versions("name = 'tiny'")) == 1
