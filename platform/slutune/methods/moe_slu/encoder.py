"""Loads an unmodified Hugging Face text encoder, and configures it for packed batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from slutune import hub
from slutune.compute.device import Device
from slutune.compute.packing import PackedBatch, TokenIds, gather_tokens, scatter_tokens
from slutune.core.errors import UserError
from slutune.inference.manifest import Encoder
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.moe_slu.inputs import build_encoder_inputs, pack_sequences

# The values that one layer saves for the backward pass, per token and hidden dimension.
_ACTIVATIONS_PER_LAYER = 24
_MICRO_BATCH_MEMORY_FRACTION = 0.2
_BERT_LAYOUT_MODEL_TYPES = ("bert", "camembert", "data2vec-text", "roberta", "xlm-roberta")
_PROBE_TEXTS = ("turn the lights on now", "play it", "wake me please")

_last_layer_restriction: ContextVar[tuple[Tensor, torch.Size] | None] = ContextVar(
    "last_layer_restriction", default=None
)
"""The token indices and the batch shape of this thread's `restrict_last_layer` context."""


@dataclass(frozen=True)
class LoadedEncoder:
    model: Any
    tokenizer: TextTokenizer
    missing_head_weights: list[str]
    """The names of the MLM head's weights that are not in the checkpoint."""


def load_encoder(config: Encoder, *, with_mlm_head: bool = False) -> LoadedEncoder:
    from transformers import AutoModel, AutoModelForMaskedLM

    auto_class = AutoModelForMaskedLM if with_mlm_head else AutoModel
    hub_tokenizer, model, missing_keys = hub.load_pretrained(
        config.model, config.revision, auto_class, torch.float32, allow_pickle=config.allow_pickle
    )
    if model.config.is_encoder_decoder:
        raise _create_unsupported_model_error(config)
    base_prefix = f"{model.base_model_prefix}." if with_mlm_head else ""
    missing_base_keys = [
        key for key in missing_keys if key.startswith(base_prefix) and "pooler." not in key
    ]
    if missing_base_keys:
        raise UserError(
            f"The checkpoint of {config.model} is missing encoder weights, such as "
            f"{min(missing_base_keys)}."
        )
    _remove_pooler(model.base_model)
    _register_last_layer_hooks(model.base_model)

    backend = Tokenizer.from_str(hub_tokenizer.backend_tokenizer.to_str())
    backend.no_padding()
    max_tokens = min(config.max_tokens, hub.get_max_input_tokens(hub_tokenizer, model))
    backend.enable_truncation(max_tokens)
    pad_id, mask_id = hub_tokenizer.pad_token_id or 0, hub_tokenizer.mask_token_id
    # Serialize and reload, so that training tokenizes exactly as the saved model does.
    tokenizer = TextTokenizer.from_files(TextTokenizer(backend, pad_id, mask_id, None).to_files())
    if not _is_bidirectional(model.base_model.eval(), tokenizer):
        raise _create_unsupported_model_error(config)
    first_position = _detect_first_position(model.base_model, tokenizer)
    return LoadedEncoder(
        model,
        replace(tokenizer, first_position=first_position),
        [key for key in missing_keys if not key.startswith(base_prefix)],
    )


def create_encoder(config_json: bytes) -> Any:
    """Return an fp32 encoder with random weights, into which a saved state dict can be loaded."""
    from transformers import AutoModel

    model = AutoModel.from_config(hub.load_safe_config(config_json), trust_remote_code=False)
    _remove_pooler(model)
    _register_last_layer_hooks(model)
    return model.float()


@contextmanager
def restrict_last_layer(
    model: Any, batch: PackedBatch, token_indices: Tensor | None
) -> Iterator[None]:
    """Compute the last layer's modules after attention only at `token_indices`.

    This skips three quarters of that layer's work for all other tokens, whose output states are
    then invalid. If `token_indices` is None, the states of all tokens are computed. `model` must be
    from `load_encoder` or `create_encoder`. Other threads are not affected.
    """
    is_supported = model.config.model_type in _BERT_LAYOUT_MODEL_TYPES
    restriction = None if token_indices is None else (token_indices, batch.ids.shape)
    with _last_layer_restriction.set(restriction if is_supported else None):
        yield


def set_dropout(model: nn.Module, probability: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = probability


def estimate_micro_batch_tokens(model_config: Any, device: Device) -> int:
    """Return the token limit of one micro-batch.

    It depends on the total memory of `device` and not the free memory, so a rerun is reproducible.
    """
    layer_count, hidden_size = model_config.num_hidden_layers, model_config.hidden_size
    bytes_per_token = _ACTIVATIONS_PER_LAYER * layer_count * hidden_size * torch.float32.itemsize
    return max(1024, int(_MICRO_BATCH_MEMORY_FRACTION * device.get_total_bytes() / bytes_per_token))


def _create_unsupported_model_error(config: Encoder) -> UserError:
    return UserError(
        f"{config.model} is not a bidirectional text encoder, such as BERT or RoBERTa. "
        "moe-slu requires a model whose first token attends to the whole input."
    )


def _remove_pooler(model: Any) -> None:
    if getattr(model, "pooler", None) is not None:
        model.pooler = None


def _register_last_layer_hooks(model: Any) -> None:
    """Register the hooks of `restrict_last_layer` once, so that no forward pass mutates `model`."""
    if model.config.model_type in _BERT_LAYOUT_MODEL_TYPES:
        last_layer = model.encoder.layer[-1]
        last_layer.attention.output.register_forward_pre_hook(_gather_restricted_inputs)
        last_layer.output.register_forward_hook(_scatter_restricted_output)


def _gather_restricted_inputs(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if (restriction := _last_layer_restriction.get()) is None:
        return inputs
    token_indices, _batch_shape = restriction
    return tuple(gather_tokens(states, token_indices)[None] for states in inputs)


def _scatter_restricted_output(_: nn.Module, _inputs: object, states: Tensor) -> Tensor:
    restriction = _last_layer_restriction.get()
    return states if restriction is None else scatter_tokens(states[0], *restriction)


def _is_bidirectional(model: Any, tokenizer: TextTokenizer) -> bool:
    """Return whether the hidden state of the first token depends on the following tokens."""
    [sequence] = tokenizer.encode_texts(_PROBE_TEXTS[:1])
    full_state = _compute_token_states(model, tokenizer, [sequence])[0]
    truncated_state = _compute_token_states(model, tokenizer, [sequence[:1]])[0]
    return not torch.allclose(full_state, truncated_state, atol=1e-5)


def _detect_first_position(model: Any, padding_tokenizer: TextTokenizer) -> int | None:
    """Return the first position ID for which packed and padded batches give the same states.

    Return None if there is none, which means that `model` does not support sequence packing.
    """
    sequences = padding_tokenizer.encode_texts(_PROBE_TEXTS)
    expected_states = _compute_token_states(model, padding_tokenizer, sequences)
    for first_position in (0, padding_tokenizer.pad + 1):
        packing_tokenizer = replace(padding_tokenizer, first_position=first_position)
        try:
            packed_states = _compute_token_states(model, packing_tokenizer, sequences)
            if torch.allclose(packed_states, expected_states, atol=1e-3):
                return first_position
        except RuntimeError, TypeError, ValueError, IndexError:
            break  # The model does not accept a 4-D attention mask.
    return None


@torch.no_grad()
def _compute_token_states(
    model: Any, tokenizer: TextTokenizer, sequences: Sequence[TokenIds]
) -> Tensor:
    """Return the last hidden states as [tokens, hidden size], without padding."""
    batch = pack_sequences(sequences, tokenizer)
    states = model(**build_encoder_inputs(batch, tokenizer)).last_hidden_state
    return gather_tokens(states, batch.token_indices)
