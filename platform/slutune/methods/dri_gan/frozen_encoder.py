"""Pools the hidden states of a frozen Hugging Face model into one vector for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slutune import hub
from slutune.compute.device import Device
from slutune.compute.packing import bucket_by_length
from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder

_MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}
_MAX_ACTIVATION_BYTES = 2 * 10**9  # With a 9B model in bf16, this fits a 24 GB GPU.
_TEMPORARY_STATES_PER_LAYER = 16  # A gated MLP holds three tensors of four times the width.


class FrozenEncoder:
    def __init__(self, encoder: Encoder, device: Device) -> None:
        from transformers import AutoModel

        self._encoder = encoder
        self._torch_device = device.torch_device
        self._tokenizer, model, missing_weights = hub.load_pretrained(
            encoder.model,
            encoder.revision,
            AutoModel,
            device.dtype,
            allow_pickle=encoder.allow_pickle,
        )
        self._model = (model.get_encoder() if model.config.is_encoder_decoder else model).eval()
        self._validate_weights(missing_weights, device)
        self._model.to(device.torch_device)
        self._model.config.use_cache = False
        # In a causal model, the first hidden state has a very large norm and is uninformative.
        # A start token takes that position, and mean pooling excludes it.
        candidate_ids = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id, 0)
        self._start_id = next(token_id for token_id in candidate_ids if token_id is not None)
        self._is_causal = self._detect_causal_attention()
        validate_encoder_options(encoder, model, self._is_causal)
        self._max_batch_tokens = compute_max_batch_tokens(model.config, encoder.layers, device)
        # transformers configures the tokenizer on first use. Concurrent calls then only read it.
        self._tokenize_texts([""])

    @torch.inference_mode()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return fp32 vectors of shape [texts, layers, width], on the CPU."""
        sequences = self._tokenize_texts(texts)
        batches = list(bucket_by_length(sequences, self._max_batch_tokens, min_tokens=0))
        vectors = [
            self._embed_batch(torch.tensor([sequences[index] for index in batch]))
            for batch in batches
        ]
        order = torch.tensor([index for batch in batches for index in batch])
        return torch.cat(vectors).cpu()[order.argsort()]

    def _tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        model_max_tokens = hub.get_max_input_tokens(self._tokenizer, self._model)
        sequences = self._tokenizer(
            list(texts),
            truncation=True,
            max_length=min(self._encoder.max_tokens, model_max_tokens),
            split_special_tokens=True,  # tokenizes a literal "<s>" in the input as ordinary text
        )["input_ids"]
        start_ids = [self._start_id]
        if self._is_causal:
            return [ids if ids[:1] == start_ids else start_ids + ids for ids in sequences]
        return [ids or start_ids for ids in sequences]

    def _embed_batch(self, ids: Tensor) -> Tensor:
        """Map unpadded `ids` of shape [texts, tokens] to [texts, layers, width]."""
        output = self._model(input_ids=ids.to(self._torch_device), output_hidden_states=True)
        if self._encoder.pooling == "pooler":
            return output.pooler_output[:, None].float()
        states = torch.stack(output.hidden_states[-self._encoder.layers :], dim=1).float()
        if self._encoder.pooling == "mean":
            first_position = int(self._is_causal and ids.shape[1] > 1)
            return states[:, :, first_position:].mean(2)
        return states[:, :, 0 if self._encoder.pooling == "first" else -1].clone()

    @torch.inference_mode()
    def _detect_causal_attention(self) -> bool:
        """Return whether changing the last token leaves all earlier hidden states unchanged.

        No configuration field identifies causal attention in every model family.
        """
        ids = self._tokenizer("turn the lights on", add_special_tokens=False)["input_ids"]

        def encode_prefix(last_id: int) -> Tensor:
            input_ids = torch.tensor([[self._start_id, *ids, last_id]], device=self._torch_device)
            return self._model(input_ids=input_ids).last_hidden_state[0, :-1]

        return torch.equal(encode_prefix(self._start_id), encode_prefix(ids[0]))

    def _validate_weights(self, missing_weights: Sequence[str], device: Device) -> None:
        name = self._encoder.model
        required_weights = [
            key for key in missing_weights if not key.startswith(("pooler.", "decoder."))
        ]
        if required_weights:
            raise UserError(f"{name} lacks some of its weights, such as {min(required_weights)}.")
        if self._encoder.pooling == "pooler" and missing_weights:
            raise _create_missing_pooler_error(name)
        weight_bytes = sum(weight.nbytes for weight in self._model.parameters())
        if weight_bytes > (total_bytes := device.get_total_bytes()):
            raise UserError(
                f"The weights of {name} take {weight_bytes / 1e9:.1f} GB, but the device "
                f"({device}) has {total_bytes / 1e9:.1f} GB. Use a smaller encoder or a larger "
                "GPU. bf16, which is half the size of fp32, requires resources.precision: auto "
                "and an Ampere or later GPU."
            )


def validate_encoder_options(encoder: Encoder, model: Any, is_causal: bool) -> None:
    """Raise `UserError` if `model` does not support the `layers` or `pooling` of `encoder`."""
    name, layers = encoder.model, encoder.layers
    model_layers = model.config.get_text_config().num_hidden_layers
    if layers > model_layers:
        raise UserError(f"encoders: layers is {layers}, but {name} has {model_layers}.")
    if encoder.pooling == "pooler":
        if getattr(model, "pooler", None) is None:
            raise _create_missing_pooler_error(name)
        if layers > 1:
            raise UserError(f"encoders: {name}'s pooler reads one layer, but layers is {layers}.")
    if encoder.pooling == "first" and is_causal:
        raise UserError(
            f"encoders: pooling is first, but {name} is causal, so its first hidden state does "
            "not depend on the text. Use pooling: mean or last."
        )


def estimate_token_bytes(model_config: Any, layers: int, dtype: torch.dtype) -> int:
    """Estimate the activation memory per token of a batch, from which `layers` are pooled."""
    config = model_config.get_text_config()
    # transformers returns every layer's hidden state. The pooled ones are stacked and cast to fp32.
    state_count = config.num_hidden_layers + 1 + _TEMPORARY_STATES_PER_LAYER + layers
    return config.hidden_size * (state_count * dtype.itemsize + layers * torch.float32.itemsize)


def compute_max_batch_tokens(model_config: Any, layers: int, device: Device) -> int:
    memory_limit = _MAX_ACTIVATION_BYTES // estimate_token_bytes(model_config, layers, device.dtype)
    return min(_MAX_BATCH_TOKENS[device.torch_device.type], memory_limit)


def _create_missing_pooler_error(name: str) -> UserError:
    return UserError(f"{name} has no trained pooler. Use pooling: first or mean.")
