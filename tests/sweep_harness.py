"""Runs the real schedulers, training loop and finalizer in the test process, without Ray."""

import threading
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.compute.schedule import Step
from slutune.methods.base import Runtime, Task
from slutune.orchestration.arm_evaluation import ArmEvaluator
from slutune.orchestration.encoders import resolve_encoders
from slutune.orchestration.finalization import SweepFinalizer
from slutune.orchestration.session import (
    create_schedulers,
    create_training_context,
)
from slutune.orchestration.warm_start import apply_warm_start
from slutune.results.identity import initialize_sweep
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.failures import WorkerFailure
from slutune.spec.resolved import ResolvedSpec, read_spec, resolve_spec
from slutune.storage.paths import StoragePath
from slutune.training.loop import train_cohort
from slutune.training.protocol import TrainingContext

CPU_DEVICE = Device.select_best("fp32", use_gpu=False)
SINGLE_PROCESS = ProcessGroup()
TUNE_TRIAL_ID = "tune-trial"


class RecordingMonitor(list):
    """A `Monitor` that is the list of the activities reported to it."""

    def working(self, activity):
        self.append(activity)
        return False

    def note(self, text):
        pass


class InProcessExecutor:
    """Implements the interface of `RayExecutor` with direct calls."""

    def run_trials(self, scheduler, title=""):
        while cohort := scheduler.assign_cohort(TUNE_TRIAL_ID):
            context = scheduler.contexts[cohort.candidate]
            try:
                train_cohort(cohort, context, scheduler, CPU_DEVICE, SINGLE_PROCESS)
            except Exception as error:
                scheduler.release_cohort(TUNE_TRIAL_ID, WorkerFailure.from_exception(error))
            scheduler.release_cohort(TUNE_TRIAL_ID)

    def run_stages(self, context, stages, title_suffix=""):
        """Do nothing: a learner or a predictor computes the stage items that it lacks."""

    def run_task(self, context, task, *arguments):
        return task(context, CPU_DEVICE, *arguments)


@dataclass
class SweepHarness:
    resolved_spec: ResolvedSpec
    directory: SweepDirectory
    task: Task
    context: TrainingContext
    unavailable_candidates: dict[str, str]

    @classmethod
    def from_spec(cls, spec_path, overrides, stage_directory: Path, output_directory: Path):
        spec = read_spec(spec_path, overrides)
        directory = SweepDirectory(StoragePath.from_path(output_directory), spec.name)
        resolved_spec = resolve_spec(spec, directory.read_normalization())
        resolved_spec = apply_warm_start(resolved_spec, directory)
        encoders, unavailable_candidates = resolve_encoders(
            resolved_spec, directory, lambda event: None
        )
        initialize_sweep(directory, resolved_spec, encoders)
        (output_directory / directory.name / "optuna.db").touch()
        task = resolved_spec.create_task(encoders, StoragePath.from_path(stage_directory))
        context = create_training_context(resolved_spec, task, directory)
        return cls(resolved_spec, directory, task, context, unavailable_candidates)

    @property
    def path(self):
        return Path(self.directory.root.path)

    def get_params(self, **param_overrides):
        """Return the parameters of trial 0, with `param_overrides`."""
        space = self.resolved_spec.space
        return space.resolve_params(space.get_default_sample()) | param_overrides

    def create_learner(self, *members, device=CPU_DEVICE, process_group=SINGLE_PROCESS):
        """Return a learner whose members are each a dict of overrides of trial 0's parameters."""
        method = self.resolved_spec.method
        params = [method.params(**self.get_params(**member)) for member in members]
        runtime = Runtime(device, process_group, RecordingMonitor(), 60)
        return method.learner(params, self.context.task, runtime)

    def create_scheduler(self):
        """Return a new search scheduler on the stored study, as a new invocation would."""
        return self._create_schedulers()[0]

    def run_search(self, scheduler=None):
        scheduler = scheduler or self.create_scheduler()
        InProcessExecutor().run_trials(scheduler)
        return scheduler

    def create_finalizer(self):
        """Run the search to its end, and return its finalizer."""
        search, retraining = self._create_schedulers()
        executor = InProcessExecutor()
        evaluator = ArmEvaluator(retraining, executor, self.task)
        finalizer = SweepFinalizer(search, evaluator, executor, self.directory, warnings.warn)
        finalizer.costs.exclude_candidates()
        executor.run_trials(search)
        return finalizer

    def run_sweep(self):
        return self.create_finalizer().finalize_sweep()

    def _create_schedulers(self):
        search, retraining = create_schedulers(
            self.resolved_spec, self.task, self.directory, threading.Event()
        )
        search.excluded_candidates |= self.unavailable_candidates
        # Half of a worker's capacity is used, unless the spec sets search.cohort.
        search.member_capacities = dict.fromkeys(search.contexts, 2)
        retraining.member_capacities = dict.fromkeys(search.contexts, 8)
        return search, retraining


def train_steps(learner, step_count=3, row_count=23, start=0):
    """Train on seeded batches, and return each step's loss terms."""
    steps = [
        Step(number, 1, np.random.default_rng(number).choice(learner.rows, row_count), 1.0)
        for number in range(start, start + step_count)
    ]
    return list(learner.train(steps))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)
