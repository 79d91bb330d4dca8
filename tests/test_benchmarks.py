"""The benchmarks' baselines compute the same losses and predictions as slutune."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from harness.workloads import create_runtime
from slutune.compute.rng import StepRng
from slutune.compute.schedule import Step
from slutune.data.table import get_distinct_texts
from slutune.methods.moe_slu.pretraining import Pretrainer
from slutune.model import Model
from slutune.storage.paths import StoragePath
from slutune.training.serialization import serialize_model
from stock import dri_gan, moe_slu
from stock.prediction import PaddedPredictor
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, assert_close, train_steps

STEPS = [Step(number, 1, np.arange(number, 91, 4), 1.0) for number in range(3)]
STEP_BENCHMARK_PATH = Path(__file__).parents[1] / "benchmarks" / "step.py"


def build_params_without_dropout(harness, **changes):
    return harness.resolved_spec.method.params(**harness.get_params(dropout=0, **changes))


def load_dri_gan_weights(baseline, weights):
    """Copy slutune's weights, which are split by fusion block, into the baseline's layers."""
    for suffix in ("x", "bias"):
        blocks = [weights[f"{block}.{suffix}"] for block in ("gram", "pooled")]
        weights[f"generator_output.{suffix}"] = torch.cat(blocks, 1)
    weights["hidden1.x"] = torch.cat([weights["hidden1.gram"], weights["hidden1.pooled"]])
    layer_names = [
        name.removesuffix(".x")
        for name in weights
        if name.startswith("projection") and name.endswith(".x")
    ]
    layer_names += ["hidden1", "hidden2", "classes", "noise1", "noise2", "generator_output"]
    layers = [module for module in baseline.model.modules() if isinstance(module, torch.nn.Linear)]
    for name, layer in zip(layer_names, layers, strict=True):
        layer.load_state_dict(
            {"weight": weights[f"{name}.x"].T, "bias": weights[f"{name}.bias"][0]}
        )


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_pretraining_baseline_matches_slutune_losses(create_harness, tiny_moe_spec, pooling):
    harness = create_harness(spec_path=tiny_moe_spec)
    params, task = build_params_without_dropout(harness, pooling=pooling), harness.context.task
    data = moe_slu.TrainingData(params, task, CPU_DEVICE)
    pretrainer = Pretrainer(params, data.corpus, task, create_runtime(CPU_DEVICE))
    torch.manual_seed(task.seed)  # Initializes the baseline's new MLM head identically.
    baseline = moe_slu.Pretrainer(params, data, CPU_DEVICE)
    for step in STEPS:
        terms = pretrainer.train_step(step, pretrainer.collator.prepare_batch(step))
        expected_loss = params.lambda_ * terms["contrastive"] + (1 - params.lambda_) * terms["mlm"]
        assert_close(baseline.compute_loss(baseline.prepare_batch(step)), expected_loss)
        baseline.train_step(step)


@pytest.mark.parametrize(("has_slots", "pooling"), [(True, "first"), (False, "mean")])
def test_fine_tuning_baseline_matches_slutune_losses(
    create_harness, tiny_moe_spec, has_slots, pooling
):
    # The baselines implement the papers, without slutune's extensions.
    harness = create_harness("params.substitute=false", spec_path=tiny_moe_spec)
    changes = {"slots": has_slots, "pooling": pooling, "pretrain_steps": 0}
    params = build_params_without_dropout(harness, **changes)
    learner = harness.create_learner(changes | {"dropout": 0})
    data = moe_slu.TrainingData(params, harness.context.task, CPU_DEVICE)
    baseline = moe_slu.FineTuner(params, data, CPU_DEVICE)
    baseline.network.load_state_dict(learner.export(0))
    for step, terms in zip(STEPS, learner.train(STEPS), strict=True):
        assert_close(baseline.compute_loss(baseline.prepare_batch(step)), terms["total"][0])
        baseline.train_step(step)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_dri_gan_baseline_matches_slutune_losses(create_harness, tiny_spec, is_compiled):
    harness = create_harness("params.teaching=0", spec_path=tiny_spec)
    changes = {"lambda": 0.3, "alpha": 0.6, "beta": 0.2, "unsupervised_weight": 0.4}
    params, task = build_params_without_dropout(harness, **changes), harness.context.task
    learner = harness.create_learner(changes | {"dropout": 0})
    data = dri_gan.EmbeddedData.from_task(task, CPU_DEVICE)
    # This backend traces the forward and backward graphs as Inductor does, but generates no C++.
    backend = CompileCounterWithBackend("aot_eager")
    baseline = dri_gan.Trainer(
        params, data, CPU_DEVICE, compile_backend=backend if is_compiled else None
    )
    weights = learner.optimizers["discriminator"].export_weights(0)
    load_dri_gan_weights(baseline, weights | learner.optimizers["generator"].export_weights(0))
    for step, terms in zip(STEPS, learner.train(STEPS), strict=True):
        rng = StepRng(task.seed, step.number, len(step.rows), CPU_DEVICE, SINGLE_PROCESS)
        losses = baseline.train_step(step, rng.sample_normal("noise", params.noise_size))
        assert_close(losses, {name: terms[name][0] for name in losses})
    assert backend.frame_count == (1 if is_compiled else 0)


@pytest.mark.parametrize("sort_by_length", [False, True])
def test_prediction_baseline_matches_slutune_predictions(
    create_harness, tiny_moe_spec, sort_by_length, tmp_path
):
    harness = create_harness(spec_path=tiny_moe_spec)
    learner = harness.create_learner({"dropout": 0})
    train_steps(learner, step_count=40)
    files = serialize_model(
        harness.context, build_params_without_dropout(harness), learner.export(0)
    )
    StoragePath.from_path(tmp_path).commit_files({**learner.files, **files})
    texts = get_distinct_texts(harness.context.task.table)
    predictions = Model.load(tmp_path, device=CPU_DEVICE).predict(texts)
    assert len({len(prediction["slots"]) for prediction in predictions}) > 1
    expected_predictions = [
        prediction | {"confidence": pytest.approx(prediction["confidence"], abs=1e-4)}
        for prediction in predictions
    ]
    baseline = PaddedPredictor(tmp_path, CPU_DEVICE, "sdpa")
    assert baseline.predict_texts(texts, 32, sort_by_length=sort_by_length) == expected_predictions


@pytest.mark.cluster
def test_step_benchmark_reports_its_fallback_to_the_bundled_sample(tmp_path):
    case_names = ["dri-gan", "moe-slu/slots/longer"]
    options = ["--size=tiny", "--no-compile", "--seconds=0", f"--data={tmp_path}"]
    command = [sys.executable, STEP_BENCHMARK_PATH, *case_names, *options]
    output = subprocess.check_output(command, text=True)
    assert "short: the bundled sample" in output
    assert list(json.loads(output.splitlines()[-1])["ratios"]) == case_names
