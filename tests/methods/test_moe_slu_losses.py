"""MoE-SLU's losses, compared with term-by-term implementations of the paper's equations."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from slutune.compute.schedule import Step
from slutune.methods.base import Runtime
from slutune.methods.moe_slu.inputs import build_encoder_inputs
from slutune.methods.moe_slu.losses import compute_contrastive_loss, compute_fine_tuning_losses
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.pretraining import Pretrainer
from slutune.methods.moe_slu.views import Corpus
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, RecordingMonitor, assert_close, train_steps


@pytest.fixture
def spec_file(tiny_moe_spec):
    return tiny_moe_spec


def create_pretrainer(harness, **changes):
    params = MoeSluParams(**harness.get_params(**changes))
    corpus = Corpus.from_task(params, harness.task, CPU_DEVICE)
    runtime = Runtime(CPU_DEVICE, SINGLE_PROCESS, RecordingMonitor(), 60)
    return Pretrainer(params, corpus, harness.task, runtime)


@pytest.mark.parametrize("generated_pairs", ["ignore", "negative", "positive"])
def test_contrastive_loss_matches_equation_1(generated_pairs):
    embeddings, sentence_ids = np.random.default_rng(0).normal(size=(5, 4, 6)), [0, 1, 0, 2]
    normalized = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
    items = list(product(range(5), range(4)))

    def classify_pair(anchor, other):
        (anchor_view, anchor_row), (other_view, other_row) = anchor, other
        if anchor == other:
            return "ignore"
        if anchor_row != other_row:
            return "ignore" if sentence_ids[anchor_row] == sentence_ids[other_row] else "negative"
        return generated_pairs if min(anchor_view, other_view) >= 2 else "positive"

    def score_pair(anchor, other):
        return math.exp(normalized[anchor] @ normalized[other] / 0.2)

    def compute_denominator(anchor):
        others = (other for other in items if classify_pair(anchor, other) != "ignore")
        return sum(score_pair(anchor, other) for other in others)

    expected_terms = [
        -math.log(score_pair(anchor, other) / compute_denominator(anchor))
        for anchor, other in product(items, items)
        if classify_pair(anchor, other) == "positive"
    ]
    assert len(expected_terms) == 4 * (20 if generated_pairs == "positive" else 14)
    loss = compute_contrastive_loss(
        torch.tensor(embeddings), torch.tensor(sentence_ids), 0.2, generated_pairs
    )
    assert loss.item() == pytest.approx(np.mean(expected_terms), rel=1e-5)


def test_contrastive_loss_with_two_views_equals_the_simclr_loss():
    embeddings = torch.randn(2, 7, 5, generator=torch.Generator().manual_seed(0))
    normalized = torch.nn.functional.normalize(embeddings.flatten(0, 1))
    logits = (normalized @ normalized.T / 0.3).fill_diagonal_(-torch.inf)
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(14).roll(7))
    assert_close(compute_contrastive_loss(embeddings, torch.arange(7), 0.3, "ignore"), expected)


def test_fine_tuning_losses_match_equations_4_to_11():
    rng, targets, views, rows = np.random.default_rng(0), [2, 0, 3], range(5), range(3)
    probs, gate = rng.dirichlet(np.ones(4), size=(5, 3)), rng.dirichlet(np.ones(5), size=3).T
    mixture = [sum(gate[view, row] * probs[view, row] for view in views) for row in rows]
    losses = compute_fine_tuning_losses(
        torch.tensor(probs).log(), torch.tensor(gate).log(), torch.tensor(targets), substitute=True
    )
    assert {suffix: loss.item() for suffix, loss in losses.items()} == pytest.approx(
        {
            "": -sum(math.log(probs[0, row, targets[row]]) for row in rows),
            "_views": -sum(
                math.log(probs[view, row, targets[row]]) for view, row in product(views[1:], rows)
            ),
            "_mixture": -sum(math.log(mixture[row][targets[row]]) for row in rows),
            "_jsd": sum(jensenshannon(probs[0, row], mixture[row]) ** 2 for row in rows),
        }
    )


@pytest.mark.parametrize("substitute", [False, True])
def test_total_loss_matches_equation_12_and_the_gate_starts_uniform(create_harness, substitute):
    learner = create_harness().create_learner({"gamma": 3, "substitute": substitute})
    first_terms, *_, last_terms = train_steps(learner, step_count=20)
    suffixes = ["", "_mixture", "_views"] if substitute else ["", "_mixture"]
    for terms in (first_terms, last_terms):
        cross_entropy = sum(
            terms[prefix + suffix] for prefix in ("intent", "slots") for suffix in suffixes
        )
        assert_close(terms["total"], cross_entropy + 3 * (terms["intent_jsd"] + terms["slots_jsd"]))
    first_gate, last_gate = (
        [value.item() for name, value in terms.items() if "gate" in name]
        for terms in (first_terms, last_terms)
    )
    assert first_gate == pytest.approx([0.2] * 5)
    assert last_gate != pytest.approx([0.2] * 5)
    # These are the bounds of a softmax over five tanh outputs.
    assert 0.0327 < min(last_gate) < max(last_gate) < 0.6488


# The terms are the total, the intent and slot losses, the gate weights and the pre-training losses.
@pytest.mark.parametrize(
    ("changes", "expected_term_count"),
    [
        ({"swap": False, "slots": False}, 1 + 4 + 4 + 2),
        ({"fine_tuning": "asr"}, 1 + 2 + 2),
        ({"fine_tuning": "plain", "pretrain_steps": 0}, 1 + 2),
        ({"copy_slots": False, "gamma": 0, "substitute": False}, 1 + 6 + 5 + 2),
    ],
    ids=str,
)
def test_ablated_configuration_reduces_the_loss(create_harness, changes, expected_term_count):
    history = train_steps(create_harness().create_learner(changes), step_count=30)
    assert len(history[0]) == expected_term_count
    assert history[-1]["total"] < history[0]["total"]


def test_mlm_loss_equals_the_transformers_loss_on_the_masked_views(create_harness, tiny_models):
    model_path = tiny_models["xlm-roberta"]
    pretrainer = create_pretrainer(create_harness(f"encoders={model_path}"), dropout=0)
    step = Step(0, 1, np.arange(91), 1.0)
    batch = pretrainer.collator.prepare_batch(step)
    [micro_batch] = batch.micro_batches
    inputs, masked_indices = micro_batch.inputs, micro_batch.masked_indices
    labels = torch.full_like(inputs.ids, -100)
    labels.view(-1)[masked_indices] = micro_batch.labels
    reference_model = type(pretrainer._model).from_pretrained(model_path)
    encoder_inputs = build_encoder_inputs(inputs, pretrainer.collator.tokenizer)
    expected_loss = reference_model(**encoder_inputs, labels=labels).loss

    assert_close(pretrainer.train_step(step, batch)["mlm"], expected_loss)
    assert micro_batch.labels.min() >= 5  # No special token is masked.
    unmasked_sequence_count = 5 * 91
    assert inputs.sequence_indices.view(-1)[masked_indices].min() >= unmasked_sequence_count
    maskable_count = (inputs.lengths[unmasked_sequence_count:] - 2).sum()
    assert 0.12 < len(masked_indices) / maskable_count < 0.18
    is_mask_token = inputs.ids.view(-1)[masked_indices] == 4
    assert 0.7 < is_mask_token.float().mean() < 0.9


def test_micro_batching_does_not_change_losses_or_gradients(create_harness):
    unsplit_harness = create_harness("params.dropout=0")
    split_harness = create_harness("params.dropout=0", "resources.pass_tokens=150")
    step, results = Step(0, 1, np.arange(20), 1.0), []
    for harness, min_count in [(unsplit_harness, 1), (split_harness, 6)]:
        pretrainer, learner = create_pretrainer(harness), harness.create_learner({})
        batch = pretrainer.collator.prepare_batch(step)
        assert min_count <= len(batch.micro_batches) <= 2 * min_count - 1
        losses = pretrainer.train_step(step, batch), train_steps(learner, step_count=1)
        # After one step, Adam's first moment is proportional to the gradient.
        first_moments = pretrainer.optimizer.state[1], learner.state(0)["network"][1]
        results.append([losses, first_moments])
    assert_close(*results)
