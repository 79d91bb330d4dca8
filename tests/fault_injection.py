"""DRI-GAN with faults that parameters enable. It is also an example of an external method."""

import importlib
import json
import os
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from slutune.methods.dri_gan.method import DriGan
from slutune.methods.dri_gan.params import DriGanParams
from slutune.storage.paths import StoragePath

FAULT_INJECTING_METHOD = "method=fault_injection:FaultInjectingMethod"

_FAULT_EPOCH = 2
_MAX_LEARNING_RATE = 0.01
_CHUNK_BYTES = 2**28


class FaultInjectingParams(DriGanParams):
    fault: Literal["none", "raise", "exit", "high_learning_rate"] = "none"
    """`raise` and `exit` occur in epoch 2. `high_learning_rate` raises if a rate exceeds 0.01."""
    step_seconds: float = 0
    """The delay added to each training step."""
    max_cohort_size: int = 99
    """A larger cohort fails with torch's out-of-memory error in epoch 2."""
    allocated_chunks: int = 0
    """The number of 256 MiB chunks that a cohort of over two trials allocates in epoch 2."""
    epoch_log: str = ""
    """The path of a file to which rank 0 appends a JSON line at the start of each epoch."""


class FaultInjectingMethod(DriGan):
    params = FaultInjectingParams
    per_member = DriGan.per_member | {"fault"}

    def member_bytes(self, params, task):
        if params.epoch_log:
            Path(f"{params.epoch_log}.task_pid").write_text(str(os.getpid()))
        return super().member_bytes(params, task)

    def learner(self, members, task, runtime):
        learner = super().learner(members, task, runtime)
        train, shared_params = learner.train, members[0]

        def train_with_faults(steps):
            if shared_params.epoch_log and runtime.process_group.rank == 0:
                _log_epoch_start(shared_params, steps[0].epoch)
            time.sleep(shared_params.step_seconds * len(steps))
            _inject_faults(members, steps[0].epoch)
            return train(steps)

        learner.train = train_with_faults
        return learner


def _log_epoch_start(params, epoch_number):
    """Append an entry to `params.epoch_log`, then wait while `EpochLog.block_epochs` is active."""
    entry = {"pid": os.getpid(), "raylet": os.getppid(), "time": time.time()}
    # The first member's sampled lambda identifies the cohort.
    entry |= {"cohort": params.lambda_, "epoch": epoch_number}
    with Path(params.epoch_log).open("a") as file:
        file.write(json.dumps(entry) + "\n")
    while Path(f"{params.epoch_log}.block").exists():
        time.sleep(0.1)


def _inject_faults(members, epoch_number):
    import torch

    faults = {member.fault for member in members}
    has_high_rate = any(member.learning_rate > _MAX_LEARNING_RATE for member in members)
    if "high_learning_rate" in faults and has_high_rate:
        raise RuntimeError("injected fault")
    if epoch_number != _FAULT_EPOCH:
        return
    if "raise" in faults:
        raise RuntimeError("injected fault")
    if "exit" in faults:
        os._exit(1)
    chunks = []
    while len(members) > 2 and len(chunks) < members[0].allocated_chunks:
        chunks.append(b"x" * _CHUNK_BYTES)
        time.sleep(0.1)  # Gradual allocation lets a memory monitor observe the growth.
    if len(members) > members[0].max_cohort_size:
        torch.empty(2**60, dtype=torch.uint8)


class EpochLog:
    """Records every epoch that a sweep starts. Pass `overrides` to the sweep to enable it."""

    def __init__(self, directory):
        self._path = directory / "epoch_log.jsonl"
        self._path.touch()
        self.overrides = [
            FAULT_INJECTING_METHOD,
            f"params.epoch_log={self._path}",
            "resources.checkpoint_seconds=0",
            "search.halving=off",
        ]

    @property
    def entries(self):
        return [json.loads(line) for line in self._path.read_text().splitlines()]

    @property
    def repeated_epoch_count(self):
        """The number of entries whose cohort had already started that epoch."""
        entries = self.entries
        return len(entries) - len({(entry["cohort"], entry["epoch"]) for entry in entries})

    @property
    def task_pid(self):
        """The process that measured the device before the search."""
        return int(Path(f"{self._path}.task_pid").read_text())

    def count_distinct_values(self, key):
        return len({entry[key] for entry in self.entries})

    @contextmanager
    def block_epochs(self):
        """Block each cohort at the start of its next epoch until the context exits."""
        marker_path = Path(f"{self._path}.block")
        marker_path.touch()
        try:
            yield
        finally:
            marker_path.unlink()

    def wait_for_epochs(self, command, count=2):
        """Wait until `command` has started `count` more epochs, and return the last entry."""
        expected_count = len(self.entries) + count
        command.wait_until(
            lambda: len(self.entries) >= expected_count or command.process.poll() is not None
        )
        assert len(self.entries) >= expected_count, command.output
        return self.entries[-1]


def wait_for_stop_request(context):
    """A driver job that emits an event before and after a graceful stop."""
    context.is_session_open = True
    context.emit_event("started")
    context.stop_event.wait(timeout=60)
    context.emit_event("saved")


def import_then_sleep(module_name, context):
    """A driver job that opens no session."""
    importlib.import_module(module_name)
    time.sleep(60)


def run_sweep_until_killed(harness, kill_point):
    """Run a sweep in this process, which receives SIGKILL at `kill_point`.

    With "add_trial", the kill follows the addition of half of a cohort's trials to the study. Any
    other value is a regular expression, and the kill follows the write of half of the first
    matching file.
    """
    if kill_point == "add_trial":
        _install_add_trial_hook()
    else:
        _install_write_hook(kill_point)
    harness.run_sweep()


def _install_write_hook(path_pattern):
    write_object = StoragePath._write_object

    def write_object_or_kill(directory, name, content):
        if re.search(path_pattern, f"{directory.path}/{name}"):
            write_object(directory, name, content[: len(content) // 2])
            signal.raise_signal(signal.SIGKILL)
        write_object(directory, name, content)

    StoragePath._write_object = write_object_or_kill


def _install_add_trial_hook():
    from slutune.search.study_store import StudyStore

    add_trial = StudyStore.add_trial

    def add_trial_or_kill(study, *arguments, **options):
        if len(study.trials) % 4 == 2:  # The tiny spec's cohorts have four trials.
            signal.raise_signal(signal.SIGKILL)
        return add_trial(study, *arguments, **options)

    StudyStore.add_trial = add_trial_or_kill


class SimulatedGpuMethod(FaultInjectingMethod):
    """Trains on the CPU of a worker that was assigned a GPU which exists only for Ray."""

    def __reduce__(self):
        return _create_simulated_gpu_method, ()


def _create_simulated_gpu_method():
    from slutune.execution import worker

    worker.validate_gpu = lambda: None
    return SimulatedGpuMethod()
