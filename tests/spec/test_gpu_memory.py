"""Each paper-scale spec fits the GPU that it names, by the product's own memory estimates."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from slutune.compute.device import Device
from slutune.core.config import parse_config
from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder
from slutune.methods.dri_gan.frozen_encoder import (
    FrozenEncoder,
    compute_max_batch_tokens,
    estimate_token_bytes,
)
from slutune.methods.dri_gan.fusion import Fusion
from slutune.methods.dri_gan.learner import estimate_network_bytes
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.moe_slu.encoder import _MICRO_BATCH_MEMORY_FRACTION
from slutune.methods.moe_slu.learner import _WEIGHT_COPIES_PER_MEMBER
from slutune.spec.document import read_spec_document
from slutune.spec.schema import Spec
from sweep_harness import CPU_DEVICE

SPEC_PATHS = [
    path
    for path in sorted((Path(__file__).parents[2] / "search_spaces").glob("*.yaml"))
    if "paper's scale" in path.read_text()
]
# Each model's parameter count, layer count and hidden size.
MODEL_SIZES = {
    "BAAI/bge-multilingual-gemma2": (9.25e9, 42, 3584),
    "meta-llama/Llama-2-7b-chat-hf": (6.74e9, 32, 4096),
    "google-bert/bert-large-uncased": (336e6, 24, 1024),
    "google-bert/bert-base-multilingual-cased": (179e6, 12, 768),
    "FacebookAI/roberta-large": (355e6, 24, 1024),
    "FacebookAI/roberta-base": (125e6, 12, 768),
    "FacebookAI/xlm-roberta-base": (279e6, 12, 768),
    "facebook/data2vec-text-base": (125e6, 12, 768),
}
CUDA_OVERHEAD_BYTES = 1.5e9  # an allowance for the CUDA context and allocator fragmentation
MAX_TEXT_COUNT = 150_000  # SLURP has 72,000 recordings, and MASSIVE 16,500 texts per language
MAX_INTENT_COUNT = 100
GPU_DEVICE = Device(torch.device("cuda"), torch.bfloat16, "auto")


def estimate_dri_gan_bytes(spec, gpu_bytes):
    """Return the larger of prediction, which holds all encoders, and training of one member."""
    weight_bytes, activation_bytes, shapes = 0, 0, []
    for encoder in spec.encoders:
        weight_count, layer_count, width = MODEL_SIZES[encoder.model]
        config = transformers.PreTrainedConfig(num_hidden_layers=layer_count, hidden_size=width)
        token_count = compute_max_batch_tokens(config, encoder.layers, GPU_DEVICE)
        token_bytes = estimate_token_bytes(config, encoder.layers, GPU_DEVICE.dtype)
        weight_bytes += weight_count * GPU_DEVICE.dtype.itemsize
        activation_bytes = max(activation_bytes, token_count * token_bytes)
        shapes.append((encoder.layers, width))
    params = DriGanParams(**{name: spec.params[name] for name in ("fusion", "width", "batch_size")})
    member_bytes = estimate_network_bytes(Fusion(params.fusion, shapes), params, MAX_INTENT_COUNT)
    text_bytes = sum(count * width for count, width in shapes) * GPU_DEVICE.dtype.itemsize
    return max(weight_bytes + activation_bytes, MAX_TEXT_COUNT * text_bytes + member_bytes)


def estimate_moe_slu_bytes(spec, gpu_bytes):
    weight_count = 1.3 * MODEL_SIZES[spec.encoders[0].model][0]  # with the heads and the decoder
    member_bytes = torch.float32.itemsize * _WEIGHT_COPIES_PER_MEMBER * weight_count
    return spec.search.cohort * member_bytes + _MICRO_BATCH_MEMORY_FRACTION * gpu_bytes


@pytest.mark.parametrize("path", SPEC_PATHS, ids=lambda path: path.stem)
def test_paper_scale_spec_fits_the_gpu_that_it_names(path):
    gpu_bytes = 1e9 * int(re.search(r"a (\d+) GB GPU with bf16", path.read_text())[1])
    spec = parse_config(Spec, read_spec_document(path))
    assert spec.resources.precision == "auto"
    estimate_bytes = {"dri-gan": estimate_dri_gan_bytes, "moe-slu": estimate_moe_slu_bytes}
    assert estimate_bytes[spec.method](spec, gpu_bytes) + CUDA_OVERHEAD_BYTES < gpu_bytes


def test_frozen_encoder_converts_an_fp32_checkpoint_to_the_device_dtype(tiny_models):
    device = Device(torch.device("cpu"), torch.bfloat16, "auto")
    encoder = FrozenEncoder(Encoder(model=tiny_models["gemma2"]), device)
    assert {weight.dtype for weight in encoder._model.parameters()} == {torch.bfloat16}


def test_frozen_encoder_that_exceeds_the_device_memory_is_rejected(tiny_models, monkeypatch):
    monkeypatch.setattr(Device, "get_total_bytes", lambda self: 1000)
    with pytest.raises(UserError, match=r"but the device \(CPU, fp32\) has"):
        FrozenEncoder(Encoder(model=tiny_models["gemma2"]), CPU_DEVICE)
