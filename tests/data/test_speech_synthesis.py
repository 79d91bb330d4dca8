"""Tests with a real Piper voice and real ASR models, which the first run downloads."""

import os
import sys

import numpy as np
import pytest
import safetensors.numpy

from slutune.core.errors import UserError
from slutune.data.speech_synthesis import add_noise, add_reverberation, synthesize_hypotheses

DEFAULT_ARGUMENTS = {
    "voices": ["en_US-ljspeech-medium"],
    "recognizer": "facebook/wav2vec2-base-960h",
    "snr": (30, 30),
    "seed": 0,
}


def run_synthesis(texts, **overrides):
    return synthesize_hypotheses(texts, **(DEFAULT_ARGUMENTS | overrides))


def test_speech_with_high_snr_is_transcribed_in_input_order():
    hypotheses = run_synthesis(
        ["open the kitchen window", "", "?!", "Good morning. What time is it?"]
    )
    assert "KITCHEN WINDOW" in next(hypotheses)
    empty, punctuation, two_sentences = hypotheses
    assert empty == punctuation == ""
    assert "MORNING" in two_sentences and "TIME" in two_sentences
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.cluster
def test_low_snr_causes_errors_that_depend_only_on_the_seed():
    text = "remind me to buy zucchini and mozzarella on thursday"
    hypotheses, same_seed, other_seed = (
        list(run_synthesis([text], snr=(0, 0), seed=seed)) for seed in (1, 1, 2)
    )
    assert hypotheses == same_seed != other_seed
    assert hypotheses != [text.upper()]


@pytest.mark.cluster
def test_whisper_outputs_digits_and_its_output_length_is_limited():
    whisper = {"recognizer": "openai/whisper-tiny"}
    assert "25" in next(run_synthesis(["Set a timer for twenty five minutes."], **whisper))
    noisy_hypotheses = run_synthesis(["no no no no no no"] * 2, snr=(-5, -5), **whisper)
    assert all(len(hypothesis.split()) <= 25 for hypothesis in noisy_hypotheses)


@pytest.mark.parametrize("snr", [-5, 8, 30])
def test_noise_has_the_requested_snr(snr):
    # A sine of amplitude 0.2 has power 0.2 ** 2 / 2 = 0.02.
    tone = 0.2 * np.sin(2 * np.pi * 440 * np.arange(160_000) / 16_000).astype(np.float32)
    noise = add_noise(tone, snr, np.random.default_rng(0)) - tone
    assert 10 * np.log10(0.02 / noise.var()) == pytest.approx(snr, abs=0.1)


def test_reverberation_preserves_an_impulse_and_adds_a_decaying_tail():
    response = add_reverberation(np.ones(1, dtype=np.float32), 16_000, np.random.default_rng(0))
    early_energy, late_energy = (np.sum(half**2) for half in np.array_split(response[1:], 2))
    assert response[0] == pytest.approx(1)
    assert early_energy + late_energy == pytest.approx(0.1, rel=1e-3)
    assert late_energy < early_energy / 100


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"voices": []}, "No voice"),
        ({"voices": ["ljspeech"]}, "'ljspeech' is not of the form"),
        ({"voices": ["en_US-ljspeach-medium"]}, "'en_US-ljspeach-medium' is not cached"),
        ({"voices": ["absent.onnx"]}, "absent.onnx does not exist"),
        ({"snr": (30, 8)}, "30 to 8 dB"),
        ({"snr": (float("nan"), 8)}, "nan to 8 dB"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_invalid_arguments_are_rejected_before_iteration(overrides, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=message):
        run_synthesis(["hello"], **overrides)


def test_local_voice_requires_a_config_and_valid_weights(tmp_path):
    voice = tmp_path / "local.onnx"
    voice.write_text("not an ONNX model")
    with pytest.raises(UserError, match=r"local\.onnx\.json does not exist"):
        run_synthesis(["hello"], voices=[str(voice)])
    (tmp_path / "local.onnx.json").write_text("{}")
    with pytest.raises(UserError, match="failed to load"):
        run_synthesis(["hello"], voices=[str(voice)])


def test_text_model_is_rejected_as_recognizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="Specify a speech recognition model"):
        run_synthesis(["hello"], recognizer=str(tmp_path))


def test_error_for_missing_piper_names_the_speak_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "piper_tts", None)
    with pytest.raises(UserError, match=r"pip install '\.\[speak\]'"):
        run_synthesis(["hello"])
