"""One trial of either method, as a plain training loop that reports after each epoch."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from slutune.compute.device import Device
from slutune.compute.schedule import Schedule
from slutune.core.hashing import hash_json
from slutune.methods.base import Task
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.moe_slu.params import MoeSluParams
from stock import dri_gan

if TYPE_CHECKING:  # Imported lazily, so that DRI-GAN trials do not load MoE-SLU's modules.
    from stock import moe_slu

_INPUTS_FILE = "inputs.pt"


def save_inputs(method: str, task: Task, directory: Path) -> None:
    """Save what all trials share: the embeddings for DRI-GAN, or `task` for MoE-SLU."""
    inputs: object = task
    if method == "dri-gan":
        inputs = dri_gan.EmbeddedData.from_task(task, Device.select_best())
    torch.save(inputs, directory / _INPUTS_FILE)


def run_trial(
    method: str, param_values: Mapping[str, Any], directory: Path, seed: int
) -> Iterator[float]:
    """Yield the best dev accuracy so far after each epoch. Finally, save the best weights."""
    torch.manual_seed(seed)
    trainer: dri_gan.Trainer | moe_slu.FineTuner
    if method == "dri-gan":
        inputs = _load_inputs(directory)
        trainer = dri_gan.Trainer(DriGanParams(**param_values), inputs, Device.select_best())
    else:
        trainer = _pretrain_moe_slu(MoeSluParams(**param_values), directory, seed)
    params = trainer.params
    schedule = Schedule(np.arange(trainer.row_count), params.batch_size, seed, params.warmup, True)
    best_accuracy, best_weights = -1.0, {}
    for epoch in range(1, params.epochs + 1):
        for step in schedule.get_epoch_steps(epoch, params.epochs * schedule.steps_per_epoch):
            trainer.train_step(step)
        if (accuracy := trainer.compute_dev_accuracy()) > best_accuracy:
            best_accuracy = accuracy
            best_weights = {name: tensor.clone() for name, tensor in trainer.get_weights().items()}
        if epoch == params.epochs:
            torch.save(best_weights, directory / f"{hash_json(dict(param_values))}.pt")
        yield best_accuracy


def _pretrain_moe_slu(params: MoeSluParams, directory: Path, seed: int) -> moe_slu.FineTuner:
    """Pre-train an encoder, and return the trainer that fine-tunes it."""
    from stock import moe_slu

    device, data = Device.select_best(), _load_moe_slu_data(directory)
    pretrainer = moe_slu.Pretrainer(params, data, device)
    row_indices = np.arange(len(data.intent_indices))
    schedule = Schedule(row_indices, params.pretrain_batch_size, seed, 0.4, True)
    for step in schedule.iterate_steps(params.pretrain_steps):
        pretrainer.train_step(step)
    return moe_slu.FineTuner(params, data, device, pretrainer.encoder)


@cache
def _load_inputs(directory: Path) -> Any:
    # Unpickling is safe here, because `save_inputs` wrote the file in the same benchmark run.
    return torch.load(directory / _INPUTS_FILE, weights_only=False)


@cache
def _load_moe_slu_data(directory: Path) -> moe_slu.TrainingData:
    from stock import moe_slu

    return moe_slu.TrainingData(MoeSluParams(), _load_inputs(directory), Device.select_best())
