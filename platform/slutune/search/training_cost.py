"""Estimates a candidate's training time from its data and its encoders' sizes, before it runs.

The estimates order the candidates and skip those that cannot finish. They can be wrong by a factor
of several, so measured times replace them as soon as there are any.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slutune import hub
from slutune.core.errors import SlutuneError
from slutune.data.table import select_splits
from slutune.inference.manifest import Encoder
from slutune.methods.base import Params, Task
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.linear.params import LinearParams
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.spec.candidates import Candidate
from slutune.spec.hardware import estimate_token_count

_STEP_SECONDS = 0.005
_TRIAL_SECONDS = 0.5
_LINEAR_SECONDS_PER_TOKEN_AND_INTENT = 3e-7
_DEFAULT_ENCODER_WIDTH, _DEFAULT_ENCODER_DEPTH = 768, 12
_WIDTH_KEYS = ("hidden_size", "dim", "n_embd", "d_model")
_DEPTH_KEYS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers")


@dataclass(frozen=True)
class TrainingCost:
    """The cost of a candidate's first trial."""

    training_flops: float
    stage_flops: float
    """Later trials reuse this work."""
    serial_seconds: float
    """The time that faster hardware does not reduce."""
    evaluation_flops: float
    """The cost of predicting the dev and test rows once."""
    epoch_count: int

    def estimate_seconds(self, flops_per_second: float) -> float:
        return self.serial_seconds + (self.training_flops + self.stage_flops) / flops_per_second


def estimate_training_cost(candidate: Candidate, task: Task, test_row_count: int) -> TrainingCost:
    """`task` has the resolved encoders of `candidate`, and the train and dev rows."""
    sample = candidate.space.resolve_params(candidate.get_first_sample())
    params: Params = candidate.method.params.model_validate(sample)
    train_table = candidate.train_table
    row_count, dev_row_count = len(train_table), len(select_splits(task.table, "dev"))
    token_count = estimate_token_count(train_table)
    column_count = sum(train_table[name].null_count < row_count for name in ("text", "asr"))
    shapes = [_read_encoder_shape(encoder) for encoder in task.encoders]
    forward_flops = token_count * sum(24 * depth * width**2 for width, depth in shapes)
    serial_seconds = _TRIAL_SECONDS + _STEP_SECONDS * params.epochs * row_count / params.batch_size
    training_flops = stage_flops = 0.0
    if isinstance(params, LinearParams):
        text_count = row_count * (column_count + params.noise_copies)
        seconds_per_token = _LINEAR_SECONDS_PER_TOKEN_AND_INTENT * (len(task.intents) + 20)
        serial_seconds = _TRIAL_SECONDS + text_count * token_count * seconds_per_token
    elif isinstance(params, DriGanParams):
        stage_flops = column_count * len(task.table) * forward_flops
        weight_count = params.width * (sum(width for width, _ in shapes) + 2 * params.width)
        # The generator's samples, the discriminator's two passes and the fusion triple the cost.
        training_flops = 3 * 6 * weight_count * params.epochs * row_count * column_count
    else:
        text_count = params.epochs * row_count * column_count
        if isinstance(params, MoeSluParams):
            text_count = params.epochs * row_count * len(params.fine_tuning_views)
            pretraining_row_count = params.pretrain_steps * params.pretrain_batch_size
            text_count += pretraining_row_count * (len(params.pretraining_views) + 1)
        dev_text_count = params.epochs * dev_row_count * column_count
        training_flops = (3 * text_count + dev_text_count) * forward_flops
    evaluation_flops = (dev_row_count + test_row_count) * column_count * forward_flops
    return TrainingCost(
        training_flops, stage_flops, serial_seconds, evaluation_flops, params.epochs
    )


def _read_encoder_shape(encoder: Encoder) -> tuple[int, int]:
    """Return the hidden size and the layer count, or BERT's if they cannot be read."""
    config = {}
    # An encoder that is unavailable or invalid fails its candidate's trials, with the reason.
    with suppress(SlutuneError, OSError, ValueError):
        if Path(encoder.model).is_dir():
            config = json.loads(Path(encoder.model, "config.json").read_bytes())
        elif encoder.revision:
            path = hub.download_file(encoder.model, "config.json", encoder.revision)
            config = json.loads(path.read_bytes())
    sizes = {key: value for key, value in config.items() if isinstance(value, int)}
    return (
        next((sizes[key] for key in _WIDTH_KEYS if key in sizes), _DEFAULT_ENCODER_WIDTH),
        next((sizes[key] for key in _DEPTH_KEYS if key in sizes), _DEFAULT_ENCODER_DEPTH),
    )
