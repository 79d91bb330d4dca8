"""Compares DRI-GAN's losses and gradients with a row-by-row version of the paper's equations."""

import math

import numpy as np
import pytest
import torch

from slutune.compute.schedule import Step
from slutune.methods.dri_gan.losses import (
    UNLABELED,
    GlobalBatch,
    MemberHyperparameters,
    compute_gan_losses,
    compute_head_losses,
)
from slutune.methods.dri_gan.networks import DiscriminatorOutput
from slutune.methods.dri_gan.params import DriGanParams
from sweep_harness import SINGLE_PROCESS, assert_close, train_steps

ROW_COUNT, CLASS_COUNT = 5, 3
# Indices into the first dimension of the `logits` and `features` arrays.
ASR, REFERENCE, FAKE = range(3)
REAL_STREAMS = (ASR, REFERENCE)

PARAMS = DriGanParams(**{"lambda": 0.3}, alpha=0.8, beta=0.6, margin=0.1, unsupervised_weight=0.4)
HYPERPARAMETERS = MemberHyperparameters.from_params([PARAMS], "cpu")
TEACHING_HYPERPARAMETERS = MemberHyperparameters.from_params(
    [PARAMS.model_copy(update={"teaching": 2.0})], "cpu"
)


def compute_mean(values):
    values = list(values)
    return sum(values) / len(values) if values else 0


def combine_streams(asr_weight, asr_losses, reference_losses):
    if not (asr_losses and reference_losses):
        return compute_mean(asr_losses + reference_losses)
    return asr_weight * compute_mean(asr_losses) + (1 - asr_weight) * compute_mean(reference_losses)


def compute_cosine_distance(first, second):
    return 1 - first @ second / math.sqrt((first @ first) * (second @ second))


def compute_expected_losses(logits, features, labels, has_text):
    probs = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    fake_probs = probs[..., -1]
    class_probs = probs[..., :CLASS_COUNT] / probs[..., :CLASS_COUNT].sum(-1, keepdims=True)
    rows = [np.flatnonzero(has_text[stream]).tolist() for stream in REAL_STREAMS]
    paired_rows = set(rows[ASR]) & set(rows[REFERENCE])

    def compute_cross_entropies(stream):
        labeled_rows = (row for row in rows[stream] if labels[row] != UNLABELED)
        return [-math.log(class_probs[stream, row, labels[row]]) for row in labeled_rows]

    def compute_real_losses(stream):
        return [-math.log(1 - fake_probs[stream, row]) for row in rows[stream]]

    def compute_matching_losses(stream):
        if not rows[stream]:
            return []
        return [((features[stream, rows[stream]].mean(0) - features[FAKE].mean(0)) ** 2).mean()]

    def compute_triplet_loss(row):
        positive_distance = compute_cosine_distance(features[ASR, row], features[REFERENCE, row])
        negative_distance = compute_cosine_distance(features[ASR, row], features[FAKE, row])
        return max(0, positive_distance - negative_distance + PARAMS.margin)

    def compute_consistency_loss(row):
        targets = class_probs[REFERENCE, row] ** 2  # a temperature of 0.5
        return -(targets / targets.sum()) @ np.log(class_probs[ASR, row])

    supervised = combine_streams(PARAMS.alpha, *map(compute_cross_entropies, REAL_STREAMS))
    unsupervised = combine_streams(PARAMS.alpha, *map(compute_real_losses, REAL_STREAMS))
    unsupervised += compute_mean(-np.log(fake_probs[FAKE]))
    feature_matching = combine_streams(PARAMS.beta, *map(compute_matching_losses, REAL_STREAMS))
    triplet_losses = list(map(compute_triplet_loss, paired_rows))
    triplet = compute_mean(triplet_losses)
    classification = supervised + PARAMS.unsupervised_weight * unsupervised
    return {
        "discriminator": PARAMS.lambda_ * triplet + (1 - PARAMS.lambda_) * classification,
        "generator": feature_matching + compute_mean(-np.log(1 - fake_probs[FAKE])),
        "supervised": supervised,
        "unsupervised": unsupervised,
        "feature_matching": feature_matching,
        "triplet": triplet,
        "teaching": compute_mean(map(compute_consistency_loss, paired_rows)),
        "triplet_active": compute_mean(loss > 0 for loss in triplet_losses),
    }


def to_discriminator_output(logits, features):
    """Concatenate the streams of the two arrays, and add a member dimension of size 1."""
    tensors = (torch.tensor(array).float().flatten(0, -2)[None] for array in (features, logits))
    return DiscriminatorOutput(*tensors)


@pytest.mark.parametrize(
    ("labels", "has_text"),
    [
        ([0, 1, 2, 0, 1], [[1, 1, 1, 1, 1], [1, 1, 1, 1, 1]]),
        ([0, -1, 2, -1, 1], [[1, 1, 0, 1, 1], [0, 1, 1, 1, 1]]),
        ([-1, -1, -1, -1, -1], [[1, 1, 1, 1, 1], [1, 1, 1, 1, 1]]),
        ([0, 1, 2, 0, 1], [[0, 0, 0, 0, 0], [1, 1, 1, 1, 1]]),
    ],
    ids=["complete", "missing values", "no labels", "no ASR hypotheses"],
)
def test_losses_match_the_equations(labels, has_text):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3, ROW_COUNT, CLASS_COUNT + 1))
    features = rng.normal(size=(3, ROW_COUNT, 4))
    batch = GlobalBatch(torch.tensor(labels), torch.tensor(has_text).bool(), SINGLE_PROCESS)
    real = to_discriminator_output(logits[:FAKE], features[:FAKE])
    fake = to_discriminator_output(logits[FAKE], features[FAKE])
    expected = compute_expected_losses(logits, features, labels, has_text)

    terms = compute_gan_losses(real, fake, batch, HYPERPARAMETERS)
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, abs=1e-5)
    teaching_terms = compute_gan_losses(real, fake, batch, TEACHING_HYPERPARAMETERS)
    assert teaching_terms["discriminator"].item() == pytest.approx(
        expected["discriminator"] + 0.7 * 2 * expected["teaching"]
    )
    head_terms = compute_head_losses(real, batch, HYPERPARAMETERS)
    assert head_terms["discriminator"].item() == pytest.approx(expected["supervised"], abs=1e-5)


def test_generator_loss_is_finite_for_a_saturated_discriminator():
    logits, features = np.zeros((3, ROW_COUNT, CLASS_COUNT + 1)), np.zeros((3, ROW_COUNT, 4))
    logits[..., -1] = 500
    labels, has_text = torch.zeros(ROW_COUNT).long(), torch.ones(2, ROW_COUNT).bool()
    batch = GlobalBatch(labels, has_text, SINGLE_PROCESS)
    real = to_discriminator_output(logits[:FAKE], features[:FAKE])
    fake = to_discriminator_output(logits[FAKE], features[FAKE])
    terms = compute_gan_losses(real, fake, batch, HYPERPARAMETERS)
    assert terms["generator"].item() == pytest.approx(500 - math.log(3))


def test_consistency_loss_has_no_gradient_for_the_reference():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 2 * ROW_COUNT, CLASS_COUNT + 1, generator=generator)
    real = DiscriminatorOutput(torch.ones(1, 2 * ROW_COUNT, 4), logits.requires_grad_())
    fake = to_discriminator_output(np.zeros((ROW_COUNT, CLASS_COUNT + 1)), np.ones((ROW_COUNT, 4)))
    labels, has_text = torch.full([ROW_COUNT], UNLABELED), torch.ones(2, ROW_COUNT).bool()
    batch = GlobalBatch(labels, has_text, SINGLE_PROCESS)
    compute_gan_losses(real, fake, batch, TEACHING_HYPERPARAMETERS)["teaching"].backward()
    has_gradient = logits.grad[0].abs().sum(-1).bool().tolist()
    assert has_gradient == [True] * ROW_COUNT + [False] * ROW_COUNT


def get_first_step_gradients(learner, member):
    """Return each network's gradient. After one step, it is 10 times Adam's first moment."""
    return {name: 10 * state[1] for name, state in learner.state(member).items()}


@pytest.mark.parametrize(
    ("changes", "expected_networks"),
    [
        ({"lambda": 0.1}, {"discriminator"}),
        ({"alpha": 0.1}, {"discriminator"}),
        ({"margin": 0}, {"discriminator"}),
        ({"unsupervised_weight": 0.1}, {"discriminator"}),
        ({"teaching": 0.1}, {"discriminator"}),
        ({"beta": 0.1}, {"generator"}),
        ({"tau": 2}, {"discriminator", "generator"}),
    ],
)
def test_parameter_changes_only_the_expected_gradients(create_harness, changes, expected_networks):
    learner = create_harness().create_learner({}, changes)
    train_steps(learner, step_count=1)
    original, changed = (get_first_step_gradients(learner, member) for member in (0, 1))
    affected_networks = {
        name for name in original if (original[name] - changed[name]).abs().max() > 1e-7
    }
    assert affected_networks == expected_networks


def test_each_network_is_updated_with_the_gradient_of_its_own_loss(create_harness):
    learner = create_harness().create_learner({})
    step = Step(0, 1, np.arange(20), 1.0)
    terms = learner.compute_losses(step)
    expected = {}
    for name, optimizer in learner.optimizers.items():
        weights = list(optimizer.weights.values())
        gradients = torch.autograd.grad(terms[name], weights, retain_graph=True)
        expected[name] = torch.cat([gradient.flatten() for gradient in gradients])
    list(learner.train([step]))
    assert_close(get_first_step_gradients(learner, 0), expected)


@pytest.mark.parametrize(
    ("changes", "absent_terms"),
    [
        ({"inputs": "asr"}, {"triplet"}),
        ({"gan": False}, {"triplet", "generator", "unsupervised", "feature_matching"}),
        ({"fusion": "concatenation"}, {"gram_saturated"}),
        ({"fusion": "cooccurrence"}, set()),
    ],
)
def test_ablation_omits_its_loss_terms_and_still_trains(create_harness, changes, absent_terms):
    losses = train_steps(create_harness().create_learner(changes), step_count=60)
    assert not absent_terms & losses[0].keys()
    assert losses[-1]["supervised"] < losses[0]["supervised"]


def test_epoch_oversamples_labeled_rows_and_includes_unlabeled_rows(create_harness):
    harness = create_harness("data.labelled_fraction=0.1")
    has_label = harness.resolved_spec.table["intent"].is_valid().to_pylist()[:91]
    counts = np.bincount(harness.create_learner({}).rows)
    assert sum(has_label) == 9
    assert counts.tolist() == [3 if is_labeled else 1 for is_labeled in has_label]  # ⌊log₂⌊91/9⌋⌋
