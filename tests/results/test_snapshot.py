import pytest

from slutune.core.errors import UserError
from slutune.results.records import TrialHistory
from slutune.results.snapshot import SNAPSHOT_FILE, ProgressSnapshot, write_snapshots


def test_snapshot_equals_the_study_and_detects_a_lost_database(create_harness):
    harness = create_harness("search.trials=2", "params.epochs=2")
    scheduler = harness.create_scheduler()

    def get_snapshot():
        retraining = TrialHistory(objective="accuracy")
        return ProgressSnapshot(search=scheduler.study.history, retraining=retraining)

    with write_snapshots(harness.directory, get_snapshot, verify_ownership=lambda: None):
        harness.run_search(scheduler)
    snapshot = harness.directory.read_record(SNAPSHOT_FILE, ProgressSnapshot)
    assert (snapshot.search, snapshot.state) == (scheduler.study.history, "finished")
    (harness.path / "optuna.db").write_bytes(b"")
    with pytest.raises(UserError, match="has had 2 trials, but its database holds 0"):
        harness.create_scheduler()
