"""MoE-SLU's views, sequence packing, label vocabulary and slot decoder."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slutune.compute.packing import (
    PADDING,
    PackedBatch,
    assign_rows,
    gather_tokens,
    split_micro_batches,
)
from slutune.core.errors import UserError
from slutune.data.table import SCHEMA
from slutune.inference.manifest import Encoder
from slutune.methods.moe_slu.encoder import load_encoder, restrict_last_layer
from slutune.methods.moe_slu.inputs import build_encoder_inputs, pack_sequences
from slutune.methods.moe_slu.labels import build_label_vocabulary, encode_slot_targets
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.methods.moe_slu.views import Corpus, delete_words, repeat_words, swap_words
from sweep_harness import CPU_DEVICE, assert_close, train_steps
from tiny import ENCODERS, WORDS, write_jsonl

MINILM = Encoder(model="sentence-transformers/all-MiniLM-L6-v2")
DETERMINISTIC_SETTINGS = settings(derandomize=True, database=None, deadline=None)


@pytest.fixture
def spec_file(tiny_moe_spec):
    return tiny_moe_spec


def build_vocabulary(rows, tokenizer):
    intents = sorted({row["intent"] for row in rows})
    table = pa.Table.from_pylist(rows, SCHEMA)
    return build_label_vocabulary(MoeSluParams(), table, intents, tokenizer)


@DETERMINISTIC_SETTINGS
@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=30), st.integers())
def test_edits_change_the_expected_number_of_words_and_keep_nouns(tagged_words, seed):
    words = [word for word, _ in tagged_words]
    noun_mask = [is_noun for _, is_noun in tagged_words]
    rng, all_indices = random.Random(seed), list(range(len(words)))
    edit_count = max(1, round(0.1 * len(words)))

    repeated_indices = repeat_words(len(words), 0.1, rng)
    assert repeated_indices == sorted(repeated_indices)
    assert sorted(set(repeated_indices)) == all_indices
    assert len(repeated_indices) == len(words) + (edit_count if words else 0)

    deleted_indices = set(all_indices) - set(delete_words(noun_mask, 0.1, rng))
    assert not any(noun_mask[index] for index in deleted_indices)
    assert len(deleted_indices) == min(edit_count, noun_mask.count(False), max(0, len(words) - 1))

    swapped_indices = swap_words(words, rng)
    assert sorted(swapped_indices) == all_indices
    changed_count = sum(words[new] != words[old] for new, old in enumerate(swapped_indices))
    assert changed_count == (2 if len(set(words)) > 1 else 0)


def test_views_depend_on_the_seed_prefix_and_delete_only_function_words(create_harness):
    corpus = Corpus.from_task(MoeSluParams(), create_harness().task, CPU_DEVICE)
    first_view, same_seed_view, other_seed_view = (
        corpus.generate_view("swap", range(30), seed_prefix) for seed_prefix in "aab"
    )
    assert first_view == same_seed_view != other_seed_view
    pairs = zip(corpus.references, corpus.generate_view("delete", range(91), "a"), strict=True)
    deleted_words = {
        word for reference, edited in pairs for word in set(reference.split()) - set(edited.split())
    }
    assert deleted_words == {"please", "the", "a", "now", "me", "it"}


@DETERMINISTIC_SETTINGS
@given(st.lists(st.integers(1, 90), min_size=1, max_size=60), st.integers(1, 300))
def test_packing_and_micro_batching_preserve_every_sequence(lengths, max_tokens):
    sequences = [
        [100 * index + position for position in range(length)]
        for index, length in enumerate(lengths)
    ]
    batch = PackedBatch.from_sequences(sequences, assign_rows(lengths), 0)
    token_ids = batch.ids.flatten()[batch.token_indices]
    assert token_ids.tolist() == [token_id for sequence in sequences for token_id in sequence]
    reconstructed_ids = 100 * batch.sequence_indices + batch.positions
    assert reconstructed_ids[batch.sequence_indices != PADDING].sum() == token_ids.sum()
    assert batch.ids.shape[1] < max(lengths) + 32
    row_slices = split_micro_batches(np.array(lengths), max_tokens)
    assert [length for rows in row_slices for length in lengths[rows]] == lengths
    assert all(sum(lengths[rows]) < max_tokens + max(lengths) + 1 for rows in row_slices)


def test_packed_short_utterances_have_under_four_percent_padding():
    lengths = (3 + np.random.default_rng(0).poisson(7, 320)).tolist()
    sequences = [[1] * length for length in lengths]
    batch = PackedBatch.from_sequences(sequences, assign_rows(lengths), 0)
    assert (batch.sequence_indices == PADDING).float().mean() < 0.04


@pytest.mark.parametrize("family", ["bert", "roberta", *ENCODERS, "minilm"])
def test_packed_and_padded_batches_give_equal_states_and_gradients(tiny_models, family):
    encoder = load_encoder(MINILM if family == "minilm" else Encoder(model=tiny_models[family]))
    model, tokenizer = encoder.model, encoder.tokenizer
    # DeBERTa does not accept a 4-D attention mask.
    assert (tokenizer.first_position is None) == (family == "deberta-v2")
    texts = ["play jazz", "", "wake me " * 25, "rain today please", "a " * 30]
    sequences = tokenizer.encode_texts(texts)
    batch = pack_sequences(sequences, tokenizer)
    packed_output = model(**build_encoder_inputs(batch, tokenizer))
    packed_states = packed_output.last_hidden_state.flatten(0, 1)[batch.token_indices]

    padded_ids = torch.nn.utils.rnn.pad_sequence(
        [*map(torch.tensor, sequences)], batch_first=True, padding_value=tokenizer.pad
    )
    is_token = torch.arange(padded_ids.shape[1]) < batch.lengths[:, None]
    padded_output = model(input_ids=padded_ids, attention_mask=is_token.long())
    padded_states = padded_output.last_hidden_state[is_token]
    assert_close(packed_states, padded_states)

    generator = torch.Generator().manual_seed(0)
    output_gradient = torch.randn(packed_states.shape, generator=generator) / len(packed_states)
    weights = list(model.parameters())
    packed_gradients, padded_gradients = (
        torch.autograd.grad(states, weights, output_gradient, materialize_grads=True)
        for states in (packed_states, padded_states)
    )
    assert_close(packed_gradients, padded_gradients)


@pytest.mark.parametrize("family", ["bert", "roberta", *ENCODERS])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_optimized_forward_pass_matches_the_default_at_the_requested_tokens(
    tiny_models, family, dtype, tolerance
):
    encoder = load_encoder(Encoder(model=tiny_models[family]))
    model, tokenizer = encoder.model, encoder.tokenizer
    texts = ["play jazz", "wake me " * 9, "rain today", "a " * 30]
    batch = pack_sequences(tokenizer.encode_texts(texts), tokenizer)
    inputs, indices = build_encoder_inputs(batch, tokenizer), batch.token_indices[::3]
    expected_states = model(**inputs).last_hidden_state
    device = replace(CPU_DEVICE, dtype=dtype)
    with device.enter_forward_pass(), restrict_last_layer(model, batch, indices):
        optimized_states = model(**inputs).last_hidden_state.float()
    assert gather_tokens(optimized_states - expected_states, indices).abs().max() < tolerance
    assert torch.equal(model(**inputs).last_hidden_state, expected_states)


def test_restrict_last_layer_does_not_affect_other_threads(tiny_models):
    encoder = load_encoder(Encoder(model=tiny_models["bert"]))
    model, tokenizer = encoder.model, encoder.tokenizer
    batch = pack_sequences(tokenizer.encode_texts(["play jazz now"]), tokenizer)
    inputs = build_encoder_inputs(batch, tokenizer)
    expected_states = model(**inputs).last_hidden_state
    with ThreadPoolExecutor() as pool, restrict_last_layer(model, batch, batch.start_indices):
        assert not torch.equal(model(**inputs).last_hidden_state, expected_states)
        assert_close(pool.submit(model, **inputs).result().last_hidden_state, expected_states)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_load_encoder_rejects_causal_and_encoder_decoder_models(tiny_models, family):
    with pytest.raises(UserError, match="not a bidirectional text encoder"):
        load_encoder(Encoder(model=tiny_models[family]))


def test_slots_round_trip_through_decoder_symbols():
    tokenizer = load_encoder(MINILM).tokenizer
    slots = [("time", "7:30 o'clock"), ("place", "café zxqv"), ("time", "noon")]
    annotations = [{"type": slot_type, "value": value} for slot_type, value in slots]
    rows = [{"intent": "a", "slots": annotations}, {"intent": "b", "slots": []}, {"intent": "b"}]
    vocabulary = build_vocabulary(rows, tokenizer)
    target, no_slots_target, unannotated_target = encode_slot_targets(
        pa.Table.from_pylist(rows, SCHEMA), vocabulary.slot_types, tokenizer
    )
    assert vocabulary.decode_slots(target, "meet at the café zxqv", tokenizer) == slots
    assert (no_slots_target, unannotated_target) == ([0], [])


def test_vocabulary_has_two_heads_only_if_scenario_and_action_determine_the_intent(tiny_models):
    tokenizer = load_encoder(Encoder(model=tiny_models["bert"])).tokenizer
    rows = [
        {"intent": f"{scenario}_{action}", "scenario": scenario, "action": action}
        for scenario, action in [("alarm", "query"), ("alarm", "set"), ("timer", "set")]
    ]
    assert build_vocabulary(rows, tokenizer).classes == [[0, 0, 1], [0, 1, 1]]
    assert build_vocabulary([*rows, {"intent": "timer_set"}], tokenizer).classes == [[0, 1, 2]]


def test_two_heads_predict_intents_and_the_decoder_copies_unseen_values(create_harness, tmp_path):
    rows = [
        {
            "text": f"{scenario} {name} {action}",
            "annotation": f"{scenario} [name : {name}] {action}",
            "split": split,
            "scenario": scenario,
            "action": action,
        }
        for split, names in [("train", WORDS[5:22]), ("dev", WORDS[23:]), ("test", WORDS[23:])]
        for name in names
        for scenario in ("play", "wake")
        for action in ("now", "today")
    ]
    data_path = write_jsonl(tmp_path / "names.jsonl", rows)
    harness = create_harness(
        f"data.path={data_path}", "params={fine_tuning: asr, pretrain_steps: 0, dropout: 0}"
    )
    learner = harness.create_learner({"learning_rate": 0.002, "head_learning_rate": 0.002})
    train_steps(learner, step_count=150)
    [predictions] = learner.predict(["wake sunny now", "play cold today"])
    intents = [harness.task.intents[index] for index in predictions.intent_indices]
    assert intents == ["wake_now", "play_today"]
    assert predictions.slots == [[("name", "sunny")], [("name", "cold")]]
