"""The training loop. Every worker of a process group runs it, and rank 0 reports the results."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.compute.schedule import Schedule
from slutune.data.table import select_splits
from slutune.inference.predictions import Predictions
from slutune.methods.base import Params, Paused, Runtime
from slutune.metrics.scorer import Scorer
from slutune.training.checkpoints import (
    BestModel,
    find_latest_common_epoch,
    read_checkpoint,
    write_checkpoint,
)
from slutune.training.protocol import (
    DIVERGED_MESSAGE,
    Cohort,
    EpochDecision,
    EpochResult,
    TrainingContext,
    TrialReporter,
)
from slutune.training.serialization import serialize_model

_PROGRESS_INTERVAL_SECONDS = 3


def train_cohort(
    cohort: Cohort,
    context: TrainingContext,
    reporter: TrialReporter,
    device: Device,
    process_group: ProcessGroup,
) -> None:
    """Train from the latest checkpoint until every trial has ended or a pause is requested."""
    with suppress(Paused):
        seeded_context = replace(context, task=replace(context.task, seed=cohort.seed))
        _CohortTrainer(cohort, seeded_context, reporter, device, process_group).run_epochs()


class _CohortTrainer:
    def __init__(
        self,
        cohort: Cohort,
        context: TrainingContext,
        reporter: TrialReporter,
        device: Device,
        process_group: ProcessGroup,
    ) -> None:
        self._context = context
        self._reporter = reporter
        self._process_group = process_group
        # The parameters of the running trials by trial number, in the learner's member order.
        self._members: dict[int, Params] = {
            trial_number: context.method.params.model_validate(param_values)
            for trial_number, param_values in cohort.members.items()
        }
        self._best_models: dict[int, BestModel] = {}

        member_params = list(self._members.values())
        shared_params = member_params[0]
        runtime = Runtime(device, process_group, reporter, context.checkpoint_seconds)
        self._learner = context.method.learner(member_params, context.task, runtime)
        self._epoch_count = shared_params.epochs
        self._schedule = Schedule(
            self._learner.rows,
            shared_params.batch_size,
            context.task.seed,
            shared_params.warmup,
            decays=shared_params.schedule == "linear",
        )
        self._scorer = Scorer(select_splits(context.task.table, "dev"), context.task.intents)

    def run_epochs(self) -> None:
        run_on_rank_zero = self._process_group.run_on_rank_zero
        saved_at = time.monotonic()
        for epoch_number in range(self._restore_checkpoints() + 1, self._epoch_count + 1):
            losses = self._train_epoch(epoch_number)
            epoch_results = self._evaluate_members(epoch_number, losses)
            decision = run_on_rank_zero(partial(self._report_epochs, epoch_number, epoch_results))
            self._retain_trials(decision.continuing_trials)
            self._update_best_models(epoch_results)

            finished_trials = {
                trial_number
                for trial_number in self._members
                if decision.should_finish or self._is_finished(trial_number, epoch_number)
            }
            run_on_rank_zero(partial(self._complete_trials, finished_trials))
            self._retain_trials(self._members.keys() - finished_trials)
            if not self._members:
                return

            is_checkpoint_due = time.monotonic() - saved_at >= self._context.checkpoint_seconds
            if decision.should_pause or is_checkpoint_due:
                self._save_checkpoints(epoch_number)
                saved_at = time.monotonic()
            if decision.should_pause:
                return

    def _train_epoch(self, epoch_number: int) -> dict[str, list[float]]:
        """Return the epoch's mean of each loss term, with one value per member."""
        total_steps = self._epoch_count * self._schedule.steps_per_epoch
        steps = self._schedule.get_epoch_steps(epoch_number, total_steps)
        loss_history = defaultdict(list)
        reported_at = time.monotonic()
        for steps_done, losses in enumerate(self._learner.train(steps), start=1):
            for name, values in losses.items():
                loss_history[name].append(values)
            is_report_due = time.monotonic() - reported_at > _PROGRESS_INTERVAL_SECONDS
            if is_report_due and self._process_group.rank == 0:
                epochs_done = epoch_number - 1 + steps_done / len(steps)
                self._reporter.report_progress(list(self._members), epochs_done)
                reported_at = time.monotonic()
        return {name: torch.stack(values).mean(0).tolist() for name, values in loss_history.items()}

    def _evaluate_members(
        self, epoch_number: int, losses: Mapping[str, list[float]]
    ) -> dict[int, EpochResult]:
        """Score the members on dev. Omit each trial whose losses or logits are not finite."""
        texts = self._scorer.texts
        shard_texts = texts[self._process_group.get_shard_slice(len(texts))]
        shards = self._process_group.all_gather_objects(self._learner.predict(shard_texts))
        epoch_results = {}
        for member, trial_number in enumerate(self._members):
            predictions = Predictions.concatenate([shard[member] for shard in shards])
            member_losses = {name: values[member] for name, values in losses.items()}
            if np.isfinite([*member_losses.values(), predictions.logits.sum()]).all():
                dev_scores = self._scorer.compute_scores(predictions)
                epoch_results[trial_number] = EpochResult(
                    epoch_number, member_losses, dev_scores, time.time()
                )
        return epoch_results

    def _report_epochs(
        self, epoch_number: int, epoch_results: Mapping[int, EpochResult]
    ) -> EpochDecision:
        for trial_number in self._members:
            if trial_number not in epoch_results:
                error = f"{DIVERGED_MESSAGE} in epoch {epoch_number}."
                self._reporter.fail_trial(trial_number, error)
        return self._reporter.report_epochs(epoch_results)

    def _update_best_models(self, epoch_results: Mapping[int, EpochResult]) -> None:
        objective = self._context.objective
        for member, trial_number in enumerate(self._members):
            result = epoch_results[trial_number]
            best_model = self._best_models.get(trial_number)
            if best_model is None or objective.is_better(result.dev, best_model.epoch.dev):
                weights = self._learner.export(member) if self._process_group.rank == 0 else {}
                self._best_models[trial_number] = BestModel(result, weights)

    def _is_finished(self, trial_number: int, epoch_number: int) -> bool:
        """Return whether the trial has run its last epoch or meets the early stopping condition."""
        patience = self._members[trial_number].patience or math.inf
        epochs_since_best = epoch_number - self._best_models[trial_number].epoch.number
        return epoch_number == self._epoch_count or epochs_since_best >= patience

    def _complete_trials(self, trial_numbers: Collection[int]) -> None:
        for trial_number in sorted(trial_numbers):
            best_model = self._best_models[trial_number]
            files = serialize_model(self._context, self._members[trial_number], best_model.weights)
            model_directory = self._context.get_model_directory(trial_number)
            model_directory.commit_files({**self._learner.files, **files})
            self._reporter.complete_trial(trial_number, best_model.epoch)

    def _retain_trials(self, trial_numbers: Collection[int]) -> None:
        """Remove all other trials from the cohort."""
        indices = [index for index, number in enumerate(self._members) if number in trial_numbers]
        if 0 < len(indices) < len(self._members):
            self._learner.keep(indices)
        self._members = {
            number: params for number, params in self._members.items() if number in trial_numbers
        }
        self._best_models = {
            number: model for number, model in self._best_models.items() if number in trial_numbers
        }

    def _restore_checkpoints(self) -> int:
        """Load the members' latest common checkpoint. Return its epoch, or 0 if there is none."""
        epoch_number = self._process_group.run_on_rank_zero(
            partial(find_latest_common_epoch, self._context, self._members)
        )
        if epoch_number:
            for member, trial_number in enumerate(self._members):
                state, best_model = read_checkpoint(self._context, trial_number, epoch_number)
                self._learner.restore(member, state)
                self._best_models[trial_number] = best_model
        return epoch_number

    def _save_checkpoints(self, epoch_number: int) -> None:
        if self._process_group.rank > 0:
            return
        for member, trial_number in enumerate(self._members):
            state = self._learner.state(member)
            best_model = self._best_models[trial_number]
            write_checkpoint(self._context, trial_number, epoch_number, state, best_model)
        # Delete older checkpoints last, so that the members have a common epoch after a crash.
        for trial_number in self._members:
            self._context.get_checkpoint_directory(trial_number).remove_children(keep=epoch_number)
