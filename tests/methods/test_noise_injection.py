"""What the methods train on: injected errors, N-best hypotheses and no out-of-scope rows."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import regex
import torch
from scipy.stats import entropy

from slutune.compute.schedule import Step
from slutune.data.table import (
    NBEST_COLUMN,
    NBEST_TYPE,
    OUT_OF_SCOPE_COLUMN,
    SCHEMA,
    replace_column,
    select_splits,
    update_metadata,
)
from slutune.methods.dri_gan.features import Features
from slutune.methods.dri_gan.method import DriGan
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.moe_slu.losses import compute_consistency_losses
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.views import Corpus
from slutune.methods.noise.injection import fit_error_model, inject_noise
from slutune.text.error_rate import compute_cer, compute_wer
from slutune.text.normalization import FORMAT_1_NORMALIZATION
from sweep_harness import CPU_DEVICE, assert_close, train_steps

ENGLISH_TEXTS = ["where is the nearest pharmacy", "refund my subscription to the gazette"] * 200
CONSISTENCY = {"fine_tuning": "consistency", "noise_views": 2, "pretrain_steps": 0}


def build_table(texts, hypotheses=None):
    pairs = zip(texts, hypotheses or [None] * len(texts), strict=True)
    return pa.Table.from_pylist([{"text": text, "asr": asr} for text, asr in pairs], SCHEMA)


def inject_fitted_noise(table, seed=0):
    return inject_noise(fit_error_model(table), table["text"].to_pylist(), seed)


def remove_hypotheses(task):
    nulls = pa.nulls(len(task.table), pa.string())
    return replace(task, table=replace_column(task.table, "asr", nulls))


def add_list_and_out_of_scope_row(task):
    """Give train row 0 an N-best list, and make row 1 out of scope."""
    table = task.table
    nbest = [{"text": text} for text in (table["asr"][0].as_py(), "", "cold jazz")]
    is_out_of_scope = np.arange(len(table)) == 1
    intents = pa.array(table["intent"].to_pylist(), mask=is_out_of_scope)
    table = replace_column(table, "intent", intents)
    table = table.append_column(OUT_OF_SCOPE_COLUMN, pa.array(is_out_of_scope))
    lists = pa.array([nbest] + [None] * (len(table) - 1), NBEST_TYPE)
    return replace(task, table=table.append_column(NBEST_COLUMN, lists))


def test_english_text_without_hypotheses_gets_seeded_errors_in_unseen_words():
    table = build_table(ENGLISH_TEXTS)
    copies = inject_fitted_noise(table)
    assert 0.15 < compute_wer(zip(ENGLISH_TEXTS, copies, strict=True)) < 0.4
    assert 20 < sum("gazette" in copy.split() for copy in copies) < 180
    assert copies == inject_fitted_noise(table) != inject_fitted_noise(table, seed=1)


@pytest.mark.parametrize(
    ("texts", "alphabet"),
    [
        (["明日の天気を教えて", "音楽を止めて"], r"\p{Han}\p{Hiragana}"),
        (["मुझे सुबह जगा दो", "गाना बंद करो"], r"\p{Devanagari}"),
        (["weck mich früh", "mach das licht aus"], "acdefhiklmrstuüw"),
    ],
)
def test_other_languages_get_character_edits_in_their_own_script(texts, alphabet):
    copies = inject_fitted_noise(build_table(texts * 200))
    assert 0.04 < compute_cer(zip(texts * 200, copies, strict=True)) < 0.15
    assert all(regex.fullmatch(rf"( ?(?!\p{{M}})[{alphabet}]\p{{M}}*)+", copy) for copy in copies)


def test_only_enough_asr_pairs_replace_the_bundled_errors():
    def count_distinct_copies(table):
        return len(set(inject_noise(fit_error_model(table), ["set an alarm"] * 100, 0)))

    correct_pairs = build_table(ENGLISH_TEXTS, ENGLISH_TEXTS)
    assert count_distinct_copies(correct_pairs) == 1
    assert count_distinct_copies(correct_pairs.slice(0, 5)) > 3
    assert count_distinct_copies(update_metadata(correct_pairs, has_translations=True)) > 3
    format_1_table = update_metadata(build_table(["hi"]), normalization=FORMAT_1_NORMALIZATION)
    assert count_distinct_copies(format_1_table) == 1


def test_consistency_losses_are_the_mean_cross_entropy_and_the_mean_kl_to_the_average():
    probabilities, targets = np.random.default_rng(0).dirichlet(np.ones(4), (5, 3)), [2, 0, 3]
    losses = compute_consistency_losses(torch.tensor(probabilities).log(), torch.tensor(targets))
    expected = Counter()
    for views, target in zip(probabilities.swapaxes(0, 1), targets, strict=True):
        expected[""] += np.mean([-np.log(view[target]) for view in views])
        expected["_jsd"] += np.mean([entropy(view, views.mean(0)) for view in views])
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected)


def test_gamma_weights_the_consistency_loss_of_intents_and_slots(create_harness, tiny_moe_spec):
    learner = create_harness(spec_path=tiny_moe_spec).create_learner(CONSISTENCY | {"gamma": 50})
    [terms] = train_steps(learner, step_count=1)
    divergence = terms["intent_jsd"] + terms["slots_jsd"]
    assert min(terms["intent_jsd"], terms["slots_jsd"]) > 0
    assert_close(terms["total"], terms["intent"] + terms["slots"] + 50 * divergence)


def test_consistency_views_are_noisy_without_hypotheses(create_harness, tiny_moe_spec):
    task, params = create_harness(spec_path=tiny_moe_spec).task, MoeSluParams(**CONSISTENCY)
    corpus = Corpus.from_task(params, remove_hypotheses(task), CPU_DEVICE)
    views = [corpus.generate_view(name, range(91), "a") for name in params.fine_tuning_views]
    assert len(set(map(tuple, views))) == 4
    assert views[1] == corpus.references == corpus.generate_view("asr", range(91), "a")
    corpus = Corpus.from_task(params, task, CPU_DEVICE)
    assert corpus.generate_view(params.fine_tuning_views[0], range(91), "a") == corpus.hypotheses


def test_moe_slu_samples_hypotheses_and_skips_out_of_scope_rows(create_harness, tiny_moe_spec):
    task, params = create_harness(spec_path=tiny_moe_spec).task, MoeSluParams(delete=False)
    corpus = Corpus.from_task(params, add_list_and_out_of_scope_row(task), CPU_DEVICE)
    texts = {corpus.generate_view("asr", [0], f"epoch {epoch}")[0] for epoch in range(20)}
    assert texts == {corpus.hypotheses[0], "cold jazz"}
    assert corpus.in_scope_rows.tolist() == [0, *range(2, 91)]
    assert corpus.compute_hash() != Corpus.from_task(params, task, CPU_DEVICE).compute_hash()


def test_dri_gan_samples_hypotheses_and_skips_out_of_scope_rows(create_harness, tmp_path):
    task = add_list_and_out_of_scope_row(create_harness(stage_directory=tmp_path).task)
    features = Features(DriGanParams(), task, CPU_DEVICE)
    assert features.epoch_rows.tolist() == [0, *range(2, 91)]
    asr_indices, text_indices = features.sample_text_indices(Step(0, 1, np.zeros(30, int), 1))
    expected_vectors = features.get_vectors([task.table["asr"][0].as_py(), "cold jazz"])
    assert features.vectors[asr_indices].unique(dim=0).equal(expected_vectors.unique(dim=0))
    assert len(text_indices.unique()) == 1


def test_dri_gan_noise_copies_are_the_second_input_without_hypotheses(create_harness, tmp_path):
    task, method = remove_hypotheses(create_harness(stage_directory=tmp_path).task), DriGan()
    task = replace(task, encoders=task.encoders[1:2])
    train = select_splits(task.table, "train")
    assert "lambda" in method.inert({"noise_copies": 0}, task.encoders, train)
    assert "lambda" not in method.inert({"noise_copies": 2}, task.encoders, train)

    [stage] = method.stages(DriGanParams(noise_copies=3), task)
    stage.run(CPU_DEVICE)
    # The stage of the largest count covers a smaller one, and the verdict's seeds.
    params, task = DriGanParams(noise_copies=2), replace(task, seed=9)
    assert [stage.missing() for stage in method.stages(params, task)] == [0]
    step = Step(0, 1, np.arange(len(train)), 1)
    noisy, clean = Features(params, task, CPU_DEVICE).sample_text_indices(step)
    assert noisy.min() >= 0
    assert 0.3 < (noisy != clean).float().mean() < 1
