"""Stores one checkpoint per trial, so that any subset of a cohort can resume."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass

import safetensors.torch
from torch import Tensor

from slutune.storage.checksums import CorruptFileError, read_verified_file
from slutune.training.protocol import EpochResult, TrainingContext

_STATE_FILE = "state.safetensors"
_BEST_WEIGHTS_FILE = "best.safetensors"
_BEST_EPOCH_FILE = "best.json"


@dataclass(frozen=True)
class BestModel:
    """A trial's best epoch so far, and the weights that were exported after that epoch."""

    epoch: EpochResult
    weights: Mapping[str, Tensor]


def write_checkpoint(
    context: TrainingContext,
    trial_number: int,
    epoch_number: int,
    state: Mapping[str, Tensor],
    best_model: BestModel,
) -> None:
    directory = context.get_checkpoint_directory(trial_number) / epoch_number
    directory.commit_files(
        {
            _STATE_FILE: safetensors.torch.save(dict(state)),
            _BEST_WEIGHTS_FILE: safetensors.torch.save(dict(best_model.weights)),
            _BEST_EPOCH_FILE: json.dumps(asdict(best_model.epoch)).encode(),
        }
    )


def read_checkpoint(
    context: TrainingContext, trial_number: int, epoch_number: int
) -> tuple[dict[str, Tensor], BestModel]:
    """Return the learner's state for the trial, and the trial's best model."""
    directory = context.get_checkpoint_directory(trial_number) / epoch_number
    best_model = BestModel(
        read_verified_file(
            directory, _BEST_EPOCH_FILE, lambda data: EpochResult(**json.loads(data))
        ),
        read_verified_file(directory, _BEST_WEIGHTS_FILE, safetensors.torch.load),
    )
    return read_verified_file(directory, _STATE_FILE, safetensors.torch.load), best_model


def find_latest_common_epoch(context: TrainingContext, trial_numbers: Collection[int]) -> int:
    """Return the last epoch for which every trial has an intact checkpoint, or else 0."""
    saved_epochs = [
        set(map(int, context.get_checkpoint_directory(trial_number).list_committed()))
        for trial_number in trial_numbers
    ]
    for epoch_number in sorted(set.intersection(*saved_epochs), reverse=True):
        with suppress(CorruptFileError):
            for trial_number in trial_numbers:
                read_checkpoint(context, trial_number, epoch_number)
            return epoch_number
    return 0
