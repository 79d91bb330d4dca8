"""MoE-SLU's network on padded batches. It has slutune's tensor names, so it loads saved models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slutune.inference.labels import END_SYMBOL, MAX_TARGET_LENGTH, LabelVocabulary
from slutune.methods.moe_slu.params import MoeSluParams


def pad_sequences(sequences: Sequence[Sequence[int]], pad_id: int) -> tuple[Tensor, Tensor]:
    """Return the ids, padded to the longest sequence, and a mask that is False at the padding."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    token_ids = np.full(mask.shape, pad_id)
    token_ids[mask] = np.concatenate([*sequences])
    return torch.from_numpy(token_ids), torch.from_numpy(mask)


def pool_states(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    if pooling == "first":
        return states[:, 0]
    return (mask[:, None].to(states.dtype) @ states)[:, 0] / mask.sum(1, keepdim=True)


class Network(nn.Module):
    head_classes: Tensor
    """Each intent's class in each head, with shape [heads, intents]."""

    def __init__(self, encoder: Any, labels: LabelVocabulary, params: MoeSluParams) -> None:
        super().__init__()
        width, view_count = encoder.config.hidden_size, len(params.fine_tuning_views)
        self.encoder, self.pooling = encoder, params.pooling
        self.register_buffer("head_classes", torch.tensor(labels.classes), persistent=False)
        self.heads = nn.ModuleList(nn.Linear(width, max(classes) + 1) for classes in labels.classes)
        self.gate_weight = nn.Parameter(torch.zeros(view_count, 1, 2 * width))
        self.gate_bias = nn.Parameter(torch.zeros(view_count, 1))
        head_count = encoder.config.num_attention_heads
        self.decoder = (
            SlotDecoder(labels, width, head_count, params.dropout) if labels.slot_types else None
        )

    def forward(self, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the encoder's hidden states and each head's log probabilities."""
        states = self.encoder(input_ids=token_ids, attention_mask=mask).last_hidden_state
        pooled = pool_states(states, mask, self.pooling)
        return states, [head(pooled).float().log_softmax(-1) for head in self.heads]

    def compute_intent_logits(self, head_log_probs: Sequence[Tensor]) -> Tensor:
        pairs = zip(head_log_probs, self.head_classes, strict=True)
        return torch.stack([log_probs[:, classes] for log_probs, classes in pairs]).sum(0)

    def compute_log_gate(self, states: Tensor, mask: Tensor) -> Tensor:
        pooled = torch.cat([states[:, 0], pool_states(states, mask, "mean")], dim=-1)
        pooled = pooled.unflatten(0, (len(self.gate_bias), -1))
        return ((pooled * self.gate_weight).sum(-1) + self.gate_bias).tanh().log_softmax(0)

    def embed_symbols(self, symbols: Tensor) -> Tensor:
        assert self.decoder
        special_count = len(self.decoder.specials)
        tokens = self.encoder.get_input_embeddings()((symbols - special_count).clamp(min=0))
        specials = F.embedding(symbols.clamp(max=special_count - 1), self.decoder.specials)
        return torch.where((symbols < special_count)[..., None], specials, tokens)

    def generate_symbols(
        self, memory: Tensor, mask: Tensor, symbols: Tensor, copy_columns: Tensor, max_length: int
    ) -> list[list[int]]:
        """Decode greedily and drop finished rows. `torch.nn`'s decoder has no key-value cache."""
        assert self.decoder
        output_embeddings = self.embed_symbols(self.decoder.output_symbols)
        symbol_embeddings = self.embed_symbols(symbols)
        active_rows = torch.arange(len(memory), device=memory.device)
        outputs = active_rows.new_full((len(active_rows), max_length + 1), END_SYMBOL)
        for length in range(1, max_length + 1):
            prefixes = symbol_embeddings[outputs[active_rows, :length]]
            states = self.decoder(prefixes, memory[active_rows], mask[active_rows])
            step_mask = torch.ones_like(active_rows, dtype=torch.bool)[:, None]
            log_probs = self.decoder.compute_log_probs(
                states[:, -1:],
                step_mask.nonzero(as_tuple=True),
                output_embeddings,
                memory[active_rows],
                mask[active_rows],
                copy_columns[active_rows],
                len(symbols),
            )
            # The first symbol must be a slot type or the end symbol.
            allowed_count = len(self.decoder.specials) if length == 1 else None
            outputs[active_rows, length] = log_probs[:, :allowed_count].argmax(-1)
            active_rows = active_rows[outputs[active_rows, length] != END_SYMBOL]
            if not len(active_rows):
                break
        return symbols[outputs[:, 1:]].tolist()


class SlotDecoder(nn.Module):
    """A pointer-generator. `read` and `write` are the input and output projections' saved names."""

    output_symbols: Tensor

    def __init__(
        self, labels: LabelVocabulary, width: int, head_count: int, dropout: float
    ) -> None:
        super().__init__()
        output_symbols = torch.from_numpy(labels.output_symbols)
        self.register_buffer("output_symbols", output_symbols, persistent=False)
        self.specials = nn.Parameter(torch.randn(labels.special_symbol_count, width) * 0.02)
        self.read = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.positions = nn.Parameter(torch.randn(MAX_TARGET_LENGTH, width) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, head_count, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        for module in self.layers.modules():  # As in slutune, attention weights get no dropout.
            if isinstance(module, nn.Dropout):
                module.p = dropout
        self.norm, self.write = nn.LayerNorm(width), nn.Linear(width, width)
        self.bias = nn.Parameter(torch.zeros(len(output_symbols)))
        self.pointer = nn.Linear(width, width + 1)

    def forward(self, prefixes: Tensor, memory: Tensor, memory_mask: Tensor) -> Tensor:
        length = prefixes.shape[1]
        causal_mask = memory_mask.new_ones(length, length).triu(1)
        states = self.read(prefixes) + self.positions[:length]
        for layer in self.layers:
            states = layer(
                states, memory, causal_mask, None, None, ~memory_mask, tgt_is_causal=True
            )
        return self.norm(states)

    def compute_log_probs(
        self,
        states: Tensor,
        step_indices: tuple[Tensor, ...],
        output_embeddings: Tensor,
        memory: Tensor,
        memory_mask: Tensor,
        copy_columns: Tensor,
        column_count: int,
    ) -> Tensor:
        """Return the log probability of generating or copying each symbol, at `step_indices`.

        `copy_columns` maps each source token to one of the `column_count` output columns.
        """
        logits = F.linear(self.write(states[step_indices]), output_embeddings, self.bias).float()
        queries, generation_logits = self.pointer(states).split([states.shape[-1], 1], dim=-1)
        scores = (queries @ memory.mT).float() * states.shape[-1] ** -0.5
        attention = scores.masked_fill(~memory_mask[:, None], -torch.inf)[step_indices].softmax(-1)
        generation_probs = generation_logits[step_indices].float().sigmoid()
        padding = (0, column_count - len(output_embeddings))
        probs = F.pad(generation_probs * logits.softmax(-1), padding)
        copy_probs = (1 - generation_probs) * attention
        return (probs.scatter_add(1, copy_columns[step_indices[0]], copy_probs) + 1e-12).log()
