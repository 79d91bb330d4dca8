"""The linear method's `Learner`. A cohort shares one feature matrix."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slutune.compute.schedule import Step
from slutune.data.table import select_splits
from slutune.inference.predictions import Predictions
from slutune.methods.base import Paused, Runtime, Task
from slutune.methods.linear.features import VOCABULARY_FILE
from slutune.methods.linear.params import LinearParams
from slutune.methods.linear.predictor import LinearPredictor
from slutune.methods.linear.svm import fit_svm
from slutune.methods.linear.training_set import build_training_set


class LinearLearner:
    """Fits every member in its constructor, where a pause is possible. The only epoch scores them.

    The solver is sequential, so each worker of a process group computes the same models.
    """

    def __init__(self, members: Sequence[LinearParams], task: Task, runtime: Runtime) -> None:
        def report_activity(activity: str) -> None:
            report = partial(runtime.monitor.working, activity)
            if runtime.process_group.run_on_rank_zero(report) and activity:
                raise Paused

        train, shared = select_splits(task.table, "train"), members[0]
        training_set = build_training_set(
            train, task.intents, shared.noise_copies, shared.max_features, task.seed
        )
        before_fit = partial(report_activity, "fitting the linear model")
        self._predictors = [
            fit_svm(
                training_set, len(task.intents), params.c, params.max_weights, task.seed, before_fit
            )
            for params in members
        ]
        report_activity("")
        self.rows = np.zeros(1, np.int64)  # one step
        self.files: Mapping[str, bytes] = {
            VOCABULARY_FILE: training_set.features.serialize_vocabulary()
        }

    def train(self, steps: Sequence[Step]) -> Iterator[dict[str, Tensor]]:
        return ({} for _ in steps)

    def predict(self, texts: Sequence[str]) -> list[Predictions]:
        return [predictor.predict(texts) for predictor in self._predictors]

    def keep(self, members: Sequence[int]) -> None:
        self._predictors = [self._predictors[member] for member in members]

    def state(self, member: int) -> dict[str, Tensor]:
        return self.export(member)

    def restore(self, member: int, state: Mapping[str, Tensor]) -> None:
        arrays = {name: tensor.numpy() for name, tensor in state.items()}
        self._predictors[member] = LinearPredictor.from_arrays(arrays, self.files[VOCABULARY_FILE])

    def export(self, member: int) -> dict[str, Tensor]:
        arrays = self._predictors[member].to_arrays()
        return {name: torch.tensor(array) for name, array in arrays.items()}
