"""DRI-GAN's frozen encoders, embedding cache and fusion."""

import pytest
import torch
import transformers

from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder
from slutune.methods.dri_gan.embeddings import EmbeddingCache
from slutune.methods.dri_gan.frozen_encoder import FrozenEncoder
from slutune.methods.dri_gan.fusion import Fusion, _GramMatrix
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore
from sweep_harness import CPU_DEVICE, assert_close
from tiny import CAUSAL, CONFIGS

TEXTS = ["play jazz", "wake me", "turn the lights on now please", "rain"]


@pytest.mark.parametrize("family", CONFIGS)
def test_mean_pooling_matches_unbatched_transformers_output(tiny_models, family):
    model_directory = tiny_models[family]
    model = transformers.AutoModel.from_pretrained(model_directory)
    model = model.encoder if family == "t5" else model
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    start_ids = [tokenizer.bos_token_id] if family in CAUSAL else []
    expected = []
    for text in TEXTS:
        ids = torch.tensor([start_ids + tokenizer(text)["input_ids"]])
        states = model(input_ids=ids, output_hidden_states=True).hidden_states[-2:]
        expected.append(torch.stack([state[0, len(start_ids) :].mean(0) for state in states]))

    encoder = FrozenEncoder(Encoder(model=model_directory, layers=2), CPU_DEVICE)
    assert_close(encoder.embed_texts(TEXTS), torch.stack(expected))
    assert encoder.embed_texts(["", "play " * 5000]).isfinite().all()


def test_special_tokens_in_the_input_are_tokenized_as_ordinary_text():
    encoder = FrozenEncoder(Encoder(model="sentence-transformers/all-MiniLM-L6-v2"), CPU_DEVICE)
    assert_close(*encoder.embed_texts(["a [SEP] b", "a [ sep ] b"]))


@pytest.mark.parametrize(
    ("family", "options", "expected_message"),
    [
        ("bert", {"layers": 4}, "layers is 4, but .* has 3"),
        ("llama", {"pooling": "first"}, "is causal"),
        ("llama", {"pooling": "pooler"}, "no trained pooler"),
    ],
)
def test_frozen_encoder_rejects_unsupported_options(tiny_models, family, options, expected_message):
    with pytest.raises(UserError, match=expected_message):
        FrozenEncoder(Encoder(model=tiny_models[family], **options), CPU_DEVICE)


def test_frozen_encoder_rejects_pickled_weights(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"never opened")
    with pytest.raises(UserError, match="pickled weights are not loaded"):
        FrozenEncoder(Encoder(model=str(tmp_path)), CPU_DEVICE)


def test_cache_embeds_each_text_once_and_ignores_uncommitted_shards(tiny_models, tmp_path):
    def create_cache(**options):
        encoder = Encoder(model=tiny_models["bert"], **options)
        return EmbeddingCache(encoder, "fp32", StageStore(StoragePath.from_path(tmp_path)))

    first_vectors = create_cache().get_vectors(TEXTS[:3], CPU_DEVICE)
    assert create_cache().find_missing_texts(TEXTS) == ["rain"]
    assert create_cache(layers=2).find_missing_texts(TEXTS) == TEXTS
    second_vectors = create_cache().get_vectors(["rain", "wake me", "rain"], CPU_DEVICE)
    assert (second_vectors[1] == first_vectors[1]).all()
    assert sum(len(path.read_bytes()) for path in tmp_path.rglob("digests")) == 16 * len(TEXTS)

    next(tmp_path.rglob("COMMITTED")).unlink()  # simulates a process killed during the write
    assert create_cache().find_missing_texts(TEXTS)
    recomputed_vectors = create_cache().get_vectors(TEXTS[:3], CPU_DEVICE)
    assert recomputed_vectors == pytest.approx(first_vectors, abs=1e-5)


@pytest.mark.parametrize(
    ("shapes", "expected_width"),
    [([(5, 4096), (1, 1024), (1, 1024)], 4145), ([(5, 3584), (1, 768), (1, 768)], 3633)],
)
def test_fusion_output_has_the_width_in_the_paper(shapes, expected_width):
    fusion = Fusion("cooccurrence", shapes)
    weights = {name: weight[None] for name, weight in fusion.initialize_weights(seed=0).items()}
    vectors = torch.randn(2, sum(count * width for count, width in shapes))
    blocks = fusion.fuse_vectors(weights, vectors, torch.tensor([0.5]), rng=None)
    assert sum(block.shape[-1] for block in blocks.values()) == expected_width
    assert sum(fusion.block_widths.values()) == expected_width


@pytest.mark.parametrize("form", ["cooccurrence", "standardised"])
def test_fusion_matches_equations_9_to_11(form):
    fusion, tau = Fusion(form, [(2, 5), (1, 3)]), 0.3
    weights = fusion.initialize_weights(seed=1)
    vector = torch.linspace(-1, 2, 13)
    primary_layers, secondary_layer = [vector[:5], vector[5:10]], vector[10:]
    projected_layers = [
        (layer @ weights[f"projection{index}.x"] + weights[f"projection{index}.bias"][0]).relu()
        for index, layer in enumerate(primary_layers)
    ]
    matrix = torch.stack([*projected_layers, secondary_layer])
    pooled = (primary_layers[0] + primary_layers[1]) / 2
    if form == "standardised":
        matrix = torch.nn.functional.normalize(matrix)
        pooled = torch.cat([pooled, secondary_layer])

    batched_weights = {name: weight[None] for name, weight in weights.items()}
    blocks = fusion.fuse_vectors(batched_weights, vector[None], torch.tensor([tau]), rng=None)
    assert_close(blocks["gram"][0, 0], torch.tanh(2 * tau * matrix @ matrix.T).flatten())
    assert_close(blocks["pooled"][0], pooled)


def test_gram_matrix_backward_passes_gradcheck():
    matrix = torch.randn(2, 3, 4).double().requires_grad_()
    assert torch.autograd.gradcheck(_GramMatrix.apply, matrix)
