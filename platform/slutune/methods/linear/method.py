"""The linear method's implementation of `Method`. Importing this module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import pyarrow as pa

from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder
from slutune.inference.predictions import Predictor
from slutune.methods.base import Learner, Method, Runtime, Saved, Task
from slutune.methods.linear.params import LinearParams
from slutune.storage.stages import StageStore

if TYPE_CHECKING:
    from slutune.compute.device import Device

# A value and an index in fp32 sparse form, and the exported copy.
_BYTES_PER_WEIGHT = 12


class Linear(Method[LinearParams]):
    params = LinearParams
    space: ClassVar = {
        "c": {"low": 0.05, "high": 3.0, "log": True},
        "noise_copies": [0, 2, 4, 8],
    }
    per_member = frozenset({"c", "max_weights"})

    def check(self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table) -> None:
        if encoders:
            raise UserError(
                f"encoders lists {encoders[0].model}, but the linear method uses no encoder. "
                "Remove encoders, or choose another method."
            )

    def inert(
        self, fixed: Mapping[str, Any], encoders: Sequence[Encoder], train: pa.Table
    ) -> dict[str, str]:
        names = ["batch_size", "patience", "schedule", "warmup"]
        return dict.fromkeys(names, "the linear method's solver does not use minibatches")

    def ablations(self, settings: Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
        return {"no noise injection": {"noise_copies": 0}}

    def member_bytes(self, params: LinearParams, task: Task) -> int:
        return _BYTES_PER_WEIGHT * min(params.max_weights, params.max_features * len(task.intents))

    def learner(self, members: Sequence[LinearParams], task: Task, runtime: Runtime) -> Learner:
        from slutune.methods.linear.learner import LinearLearner

        return LinearLearner(members, task, runtime)

    def predictor(
        self, saved: Saved[LinearParams], device: Device, stages: StageStore | None
    ) -> Predictor:
        from slutune.methods.linear.features import VOCABULARY_FILE
        from slutune.methods.linear.predictor import LinearPredictor

        arrays = {name: tensor.numpy() for name, tensor in saved.weights.items()}
        try:
            return LinearPredictor.from_arrays(arrays, saved.files[VOCABULARY_FILE])
        except ValueError as error:
            raise UserError(f"The linear model is corrupt: {error}.") from error
