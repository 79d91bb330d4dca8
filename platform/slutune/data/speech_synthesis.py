"""Generates ASR hypotheses for text: synthesizes speech, degrades it and transcribes it.

The errors come from a real recognizer, so they are phonetically similar to the reference, unlike
random edits. The speech is synthetic and the noise is white, so scores on these hypotheses are not
representative of real audio.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from slutune.core.errors import UserError
from slutune.hub import download_file, download_model

# These are imported lazily: Piper and SciPy are optional, and Hugging Face's libraries read the
# environment variables that `configure_process` sets only on import.
if TYPE_CHECKING:
    from piper_tts import PiperVoice
    from transformers import Pipeline

type Audio = NDArray[np.float32]

VOICE_REPOSITORY = "rhasspy/piper-voices"
VOICE_NAME_PATTERN = re.compile(
    r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<name>\w+)-(?P<quality>\w+)"
)

# A scale below 1 is faster: voice commands are spoken faster than Piper's read speech.
LENGTH_SCALE_RANGE = (0.75, 1.0)
# These two values are estimates for a furnished room with the speaker near the microphone.
RT60_RANGE_SECONDS = (0.1, 0.3)  # The time in which the reverberation decays by 60 dB.
DIRECT_TO_REVERBERANT_RATIO_DB = 10.0
# A hypothesis has at most one token per byte of the text, unless it spells out digits.
NEW_TOKEN_MARGIN = 8
MAX_NEW_TOKENS = 256  # The pipeline's default limit, which is below Whisper's.


def synthesize_hypotheses(
    texts: Sequence[str],
    *,
    voices: Sequence[str],
    recognizer: str,
    snr: tuple[float, float],
    seed: int,
) -> Iterator[str]:
    """Yield the unnormalized ASR hypothesis of each text, or "" if the text produces no audio.

    `voices` are Piper voice names, such as en_US-ljspeech-medium, or paths of .onnx files.
    `recognizer` is the name or directory of a Hugging Face ASR model; Whisper accepts at most 30 s
    of speech per text. `snr` is the range of signal-to-noise ratios, in dB. The models are loaded,
    and loading errors are raised, before this function returns.

    The voice, speaking rate, reverberation and noise of a text depend only on `seed` and the text's
    index. Piper's sampling can be seeded only when a voice is loaded, so it also depends on the
    preceding texts: a call is reproducible on one machine, but editing one text can change the
    hypotheses of later texts.
    """
    _validate_arguments(voices, snr, seed)
    piper_voices = _load_voices(voices, seed)
    asr_pipeline = _load_recognizer(recognizer)
    return (
        _synthesize_hypothesis(
            text, piper_voices, asr_pipeline, snr, np.random.default_rng([seed, index])
        )
        for index, text in enumerate(texts)
    )


def add_reverberation(audio: Audio, sample_rate: int, rng: np.random.Generator) -> Audio:
    """Convolve with a synthetic impulse response: an impulse, then exponentially decaying noise."""
    from scipy.signal import fftconvolve

    sample_count = int(rng.uniform(*RT60_RANGE_SECONDS) * sample_rate)
    tail = rng.standard_normal(sample_count) * np.logspace(0, -3, sample_count)
    tail *= 10 ** (-DIRECT_TO_REVERBERANT_RATIO_DB / 20) / np.linalg.norm(tail)
    return np.asarray(fftconvolve(audio, np.concatenate([[1.0], tail])), dtype=np.float32)


def add_noise(audio: Audio, snr: float, rng: np.random.Generator) -> Audio:
    """Add white noise `snr` dB below the mean power of `audio`, including its pauses."""
    noise_std = np.sqrt(np.mean(audio**2)) * 10 ** (-snr / 20)
    return np.asarray(audio + noise_std * rng.standard_normal(len(audio)), dtype=np.float32)


def _synthesize_hypothesis(
    text: str,
    voices: Sequence[PiperVoice],
    asr_pipeline: Pipeline,
    snr_range: tuple[float, float],
    rng: np.random.Generator,
) -> str:
    from piper_tts import SynthesisConfig
    from scipy.signal import resample_poly

    voice = voices[int(rng.integers(len(voices)))]
    config = SynthesisConfig(length_scale=rng.uniform(*LENGTH_SCALE_RANGE))
    audio_chunks = [chunk.audio_float_array for chunk in voice.synthesize(text, config)]
    if not audio_chunks:
        return ""
    assert asr_pipeline.feature_extractor is not None
    sample_rate = asr_pipeline.feature_extractor.sampling_rate
    # Resampling after `add_noise` would filter out part of the noise and raise the SNR.
    audio = resample_poly(np.concatenate(audio_chunks), sample_rate, voice.config.sample_rate)
    snr = rng.uniform(*snr_range)
    noisy_audio = add_noise(add_reverberation(audio, sample_rate, rng), snr, rng)
    # These arguments apply to generative models. On noisy audio, Whisper can repeat a phrase up to
    # its token limit, and the pipeline's default of five beams takes several times as long.
    max_new_tokens = min(len(text.encode()) + NEW_TOKEN_MARGIN, MAX_NEW_TOKENS)
    return str(asr_pipeline(noisy_audio, num_beams=1, max_new_tokens=max_new_tokens)["text"])


def _validate_arguments(voices: Sequence[str], snr: tuple[float, float], seed: int) -> None:
    if not voices:
        raise UserError("No voice is specified. Pass at least one, such as en_US-ljspeech-medium.")
    min_snr, max_snr = snr
    if not -math.inf < min_snr <= max_snr < math.inf:
        raise UserError(
            f"The SNR range is {min_snr} to {max_snr} dB, but it must be two finite numbers in "
            "ascending order, such as 8 and 30."
        )
    if seed < 0:
        raise UserError(f"The seed is {seed}, but it must be a non-negative integer.")


def _load_voices(voices: Sequence[str], seed: int) -> list[PiperVoice]:
    # onnxruntime sends telemetry to Microsoft by default, and its start-up event precedes any call
    # of disable_telemetry_events(). Only this variable, set before the import, disables that event
    # (see onnxruntime's Privacy.md).
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
        import piper_tts  # noqa: F401
        import scipy  # noqa: F401
    except ModuleNotFoundError as error:
        raise UserError(
            f"Speech synthesis needs the `speak` extra ({error}). "
            "Install it with `pip install '.[speak]'` in a clone of slutune."
        ) from error
    onnxruntime.disable_telemetry_events()  # Windows event tracing ignores the variable.
    onnxruntime.set_seed(seed % 2**32)  # The seed is read only when a session is created.
    return [_load_voice(voice) for voice in voices]


def _load_voice(voice: str) -> PiperVoice:
    from piper_tts import PiperVoice

    is_local = voice.endswith(".onnx")
    model_path, config_path = _find_local_voice(voice) if is_local else _download_voice(voice)
    try:
        return PiperVoice.load(model_path, config_path)
    except Exception as error:  # onnxruntime's errors have no more specific base class.
        raise UserError(
            f"The voice {voice!r} failed to load: {error!r}. "
            f"Check that {model_path} and {config_path} are a Piper voice and its config."
        ) from error


def _find_local_voice(voice: str) -> tuple[Path, Path]:
    """Return the paths of the model and of its config."""
    model_path = Path(voice).expanduser()
    config_path = Path(f"{model_path}.json")
    for path in (model_path, config_path):
        if not path.is_file():
            raise UserError(
                f"The voice file {path} does not exist. A local voice consists of NAME.onnx "
                "and NAME.onnx.json in the same directory."
            )
    return model_path, config_path


def _download_voice(voice: str) -> tuple[Path, Path]:
    """Return the paths of the model and of its config in the Hugging Face cache."""
    hint = (
        f"Choose a voice from https://huggingface.co/{VOICE_REPOSITORY}, such as "
        "en_US-ljspeech-medium, or pass the path of a .onnx file."
    )
    match = VOICE_NAME_PATTERN.fullmatch(voice)
    if match is None:
        raise UserError(f"The voice {voice!r} is not of the form LOCALE-NAME-QUALITY. {hint}")
    directory = "{language}/{locale}/{name}/{quality}".format(**match.groupdict())
    file_name = f"{directory}/{voice}.onnx"
    try:
        model_path = download_file(VOICE_REPOSITORY, file_name)
        return model_path, download_file(VOICE_REPOSITORY, f"{file_name}.json")
    except UserError as error:
        raise UserError(
            f"The voice {voice!r} is not cached and could not be downloaded: either it does not "
            f"exist or the Hugging Face Hub is unreachable. {hint}"
        ) from error


def _load_recognizer(recognizer: str) -> Pipeline:
    from transformers import pipeline

    model_directory = download_model(recognizer)
    try:
        # Without a `device` argument, the pipeline uses the first GPU if there is one.
        return pipeline(
            "automatic-speech-recognition",
            model=str(model_directory),
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
        )
    except (OSError, ValueError) as error:
        reason = re.split(r"\.\s|\n", str(error).strip())[0]
        raise UserError(
            f"The recognizer {recognizer!r} failed to load: {reason}. "
            "Specify a speech recognition model with safetensors weights and no custom code, "
            "such as facebook/wav2vec2-base-960h or openai/whisper-tiny."
        ) from error
