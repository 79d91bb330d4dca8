"""The training steps that `step.py` times: slutune's, as a sweep runs them, and the baselines'."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness.workloads import count_linear_weights, create_runtime, create_task, save_random_encoder
from slutune.compute.device import Device
from slutune.compute.schedule import Step, prefetch_batches
from slutune.inference.manifest import Encoder
from slutune.methods.base import Task
from slutune.methods.dri_gan.method import DriGan
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.moe_slu.method import MoeSlu
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.pretraining import Pretrainer
from stock import dri_gan, moe_slu

type TrainingLoop = Iterator[object]
"""Runs one round each time that it is advanced."""

SLUTUNE, COMPILED_BASELINE = "slutune", "stock, compiled"
BATCH_COUNT = 64
_COHORT_SIZE = 8


@dataclass(frozen=True)
class ModelSize:
    moe_slu_encoder: dict[str, int]
    moe_slu_params: dict[str, Any]
    dri_gan_encoders: Sequence[tuple[int, int]]
    """The layer count and the width of each frozen encoder."""
    dri_gan_params: dict[str, Any]


@dataclass(frozen=True)
class Case:
    implementations: dict[str, Callable[[], TrainingLoop]]
    flop_count: float
    """The floating-point operations of the matrix multiplications that one step requires."""
    steps_per_round: int = 1
    member_count: int = 1
    """The number of configurations that slutune holds in memory at once."""


def _build_bert_config(
    layer_count: int, width: int, intermediate_size: int, vocabulary_size: int
) -> dict[str, int]:
    return {
        "num_hidden_layers": layer_count,
        "hidden_size": width,
        "num_attention_heads": 12 if width % 12 == 0 else 8,
        "intermediate_size": intermediate_size,
        "vocab_size": vocabulary_size,
    }


SIZES = {
    # moe_slu_small.yaml and dri_gan_small.yaml
    "small": ModelSize(
        _build_bert_config(6, 384, 1536, 30522),
        {"pooling": "mean", "batch_size": 32, "pretrain_batch_size": 48},
        [(5, 576), (1, 384), (1, 768)],
        {},
    ),
    # roberta-base for MoE-SLU; LLaMA-2-7B and two large encoders for DRI-GAN
    "paper": ModelSize(
        _build_bert_config(12, 768, 3072, 50265),
        {},
        [(5, 4096), (1, 1024), (1, 1024)],
        {"width": 1024, "batch_size": 1024},
    ),
    "tiny": ModelSize(
        _build_bert_config(2, 24, 48, 2048),
        {"batch_size": 8, "pretrain_batch_size": 8},
        [(2, 24), (1, 8), (1, 16)],
        {"width": 16, "batch_size": 16},
    ),
}


def create_moe_slu_task(size: ModelSize, table: pa.Table, directory: Path) -> Task:
    encoder_path = save_random_encoder(table, directory / "encoder", size.moe_slu_encoder)
    return create_task(table, [Encoder(model=encoder_path, max_tokens=64)], directory / "stages")


def create_pretraining_case(size: ModelSize, task: Task, device: Device) -> Case:
    params = MoeSluParams(**size.moe_slu_params, slots=False)
    data = moe_slu.TrainingData(params, task, device)
    steps = _sample_steps(task, params.pretrain_batch_size)

    def create_slutune_loop() -> TrainingLoop:
        pretrainer = Pretrainer(params, data.corpus, task, create_runtime(device))
        batches = prefetch_batches(pretrainer.collator.prepare_batch, steps)
        return (pretrainer.train_step(step, batch) for step, batch in batches)

    create_trainer = partial(moe_slu.Pretrainer, params, data, device)
    return _create_moe_slu_case(create_slutune_loop, create_trainer, steps, device)


def create_fine_tuning_case(
    size: ModelSize, task: Task, device: Device, *, has_slots: bool
) -> Case:
    params = MoeSluParams(**size.moe_slu_params, slots=has_slots, pretrain_steps=0)
    data = moe_slu.TrainingData(params, task, device)
    steps = _sample_steps(task, params.batch_size)

    def create_slutune_loop() -> TrainingLoop:
        return MoeSlu().learner([params], task, create_runtime(device)).train(steps)

    create_trainer = partial(moe_slu.FineTuner, params, data, device)
    return _create_moe_slu_case(create_slutune_loop, create_trainer, steps, device)


def create_dri_gan_case(size: ModelSize, table: pa.Table, directory: Path, device: Device) -> Case:
    """Return a case whose round is one step of a cohort, or one baseline step per member."""
    encoders = []
    for index, (layer_count, width) in enumerate(size.dri_gan_encoders):
        config = _build_bert_config(layer_count, width, 8, 8192)
        encoder_path = save_random_encoder(table, directory / f"frozen{index}", config)
        encoders.append(Encoder(model=encoder_path, layers=layer_count))
    task, rng = create_task(table, encoders, directory / "stages"), np.random.default_rng(0)
    taus = rng.uniform(0.1, 2, _COHORT_SIZE)
    members = [DriGanParams(**size.dri_gan_params, tau=tau) for tau in taus]
    steps = _sample_steps(task, members[0].batch_size)

    def create_slutune_loop() -> TrainingLoop:
        return DriGan().learner(members, task, create_runtime(device)).train(steps)

    def create_trainer(compile_backend: str | None = None) -> dri_gan.Trainer:
        data = dri_gan.EmbeddedData.from_task(task, device)
        return dri_gan.Trainer(members[0], data, device, compile_backend=compile_backend)

    def create_stock_loop(compile_backend: str | None = None) -> TrainingLoop:
        trainer = create_trainer(compile_backend)
        while True:
            for index in rng.integers(len(steps), size=_COHORT_SIZE):
                trainer.train_step(steps[index])
            yield None

    implementations: dict[str, Callable[[], TrainingLoop]] = {
        SLUTUNE: create_slutune_loop,
        "stock": create_stock_loop,
        COMPILED_BASELINE: partial(create_stock_loop, "inductor"),
    }
    flop_count = _count_dri_gan_flops(create_trainer())
    return Case(implementations, flop_count, _COHORT_SIZE, _COHORT_SIZE)


def _create_moe_slu_case(
    create_slutune_loop: Callable[[], TrainingLoop],
    create_trainer: Callable[[], moe_slu.Trainer],
    steps: Sequence[Step],
    device: Device,
) -> Case:
    def create_stock_loop(attention: str, *, is_compiled: bool = False) -> TrainingLoop:
        trainer = create_trainer()
        trainer.encoder.set_attn_implementation(attention)
        if is_compiled:
            trainer.compile_layers()
        # The baselines' batches are prepared outside the timing; slutune's are not.
        batches = [trainer.prepare_batch(step) for step in steps]
        return map(trainer.train_step, steps, batches, strict=True)

    trainer, best_attention = create_trainer(), moe_slu.select_attention(device)
    flop_counts = [_count_moe_slu_flops(trainer, trainer.prepare_batch(step)) for step in steps]
    implementations: dict[str, Callable[[], TrainingLoop]] = {
        SLUTUNE: create_slutune_loop,
        "stock, SDPA": partial(create_stock_loop, "sdpa"),
        "stock, eager": partial(create_stock_loop, "eager"),
        COMPILED_BASELINE: partial(create_stock_loop, best_attention, is_compiled=True),
    }
    return Case(implementations, float(np.median(flop_counts)))


def _count_dri_gan_flops(trainer: dri_gan.Trainer) -> int:
    """Count one step's FLOPs, with two real inputs and one generated input per batch row.

    The first layers compute no gradient for their inputs, and the generator's loss adds a backward
    pass through the discriminator.
    """
    discriminator_weights = count_linear_weights(trainer.discriminator)
    first_layer_weights = trainer.discriminator.hidden1.weight.numel()
    generator_weights = count_linear_weights(trainer.generator)
    generator_flops = 6 * generator_weights - 2 * count_linear_weights(trainer.generator[0])
    fusion_flops = 4 * count_linear_weights(trainer.fusion)
    real_flops = fusion_flops + 6 * discriminator_weights - 2 * first_layer_weights
    fake_flops = generator_flops + 8 * discriminator_weights - 2 * first_layer_weights
    return trainer.params.batch_size * (2 * real_flops + fake_flops)


def _count_moe_slu_flops(trainer: moe_slu.Trainer, batch: moe_slu.Batch) -> int:
    """Count 6 FLOPs per weight for each non-padding token that the weight is applied to."""
    token_count, encoder_weights = int(batch["mask"].sum()), count_linear_weights(trainer.encoder)
    multiply_adds = encoder_weights * token_count
    if "masked_indices" in batch:
        head_weights = count_linear_weights(trainer.model) - encoder_weights
        multiply_adds += head_weights * len(batch["masked_indices"])
    if isinstance(trainer, moe_slu.FineTuner) and (decoder := trainer.network.decoder):
        width = len(decoder.norm.weight)
        # Attention's input projections are not nn.Linear modules. In each layer, four of these
        # matrices apply to every decoder step, and two (keys and values) to every source token.
        key_value_weights = len(decoder.layers) * 2 * width**2
        output_weights = len(decoder.output_symbols) * width
        step_weights = count_linear_weights(decoder) + 2 * key_value_weights + output_weights
        multiply_adds += step_weights * len(batch["step_indices"]) + key_value_weights * token_count
    return 6 * multiply_adds


def _sample_steps(task: Task, batch_size: int) -> list[Step]:
    rng, row_count = np.random.default_rng(0), len(task.table)
    return [
        Step(number, 1, rng.choice(row_count, batch_size, replace=batch_size > row_count), 1.0)
        for number in range(BATCH_COUNT)
    ]
