"""The slot decoder. It generates slot types and values, so it needs no token labels on ASR text.

Each target is packed into the same row as its input text, so cross-attention uses the encoder's
output without reordering it.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slutune.compute.packing import (
    PADDING,
    PackedBatch,
    TokenGrid,
    gather_tokens,
    scatter_tokens,
    to_additive_mask,
)
from slutune.inference.labels import END_SYMBOL, MAX_TARGET_LENGTH, LabelVocabulary
from slutune.inference.tokenizer import TextTokenizer

_LAYER_COUNT = 2


@dataclass(frozen=True)
class DecoderSource:
    """The encoder's input tokens, with the result of `LabelVocabulary.build_output_columns`."""

    tokens: TokenGrid
    column_symbols: Tensor
    """The symbol of each output column."""
    token_columns: Tensor
    """The output column of each input token, as [rows, length]."""

    @classmethod
    def from_batch(
        cls, batch: PackedBatch, vocabulary: LabelVocabulary, tokenizer: TextTokenizer
    ) -> Self:
        arrays = vocabulary.build_output_columns(batch.ids.numpy(), tokenizer)
        return cls(batch, *map(torch.from_numpy, arrays))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(value.to(device) for value in vars(self).values()))


@dataclass(frozen=True)
class _StepLayout:
    """The location of the decoder steps in a [rows, length] grid. Only attention uses the grid."""

    indices: Tensor
    """The index of each step in the flattened grid."""
    shape: tuple[int, ...]
    self_attention_mask: Tensor | None = None
    """An additive mask. None if each row has one step, which attends to all cached steps."""

    def to_grid(self, states: Tensor) -> Tensor:
        """Convert `states` from [steps, size] to [rows, length, size]."""
        if self.self_attention_mask is None:
            return states[:, None]
        return scatter_tokens(states, self.indices, self.shape)


@dataclass
class _DecoderCache:
    """The inputs of attention and of the copy mechanism. Each tensor's first dimension is rows."""

    memory: Tensor
    """The encoder's output states."""
    cross_attention_mask: Tensor
    """An additive mask."""
    token_columns: Tensor
    cross_keys_values: list[Tensor]
    """One tensor per layer: [rows, 2 (keys and values), heads, length, head size]."""
    self_keys_values: list[Tensor]
    """The same layout, for the previous steps. Empty before the first step."""

    def select_rows(self, rows: Tensor) -> Self:
        return type(self)(
            self.memory.index_select(0, rows),
            self.cross_attention_mask[rows],
            self.token_columns[rows],
            [tensor.index_select(0, rows) for tensor in self.cross_keys_values],
            [tensor.index_select(0, rows) for tensor in self.self_keys_values],
        )


class SlotDecoder(nn.Module):
    """A transformer decoder with an optional pointer-generator copy mechanism.

    `token_embeddings` is always the encoder's embedding matrix, to which the decoder's input and
    output embeddings are tied. Saved models depend on the parameter and submodule names, and
    checkpoints also depend on their order.
    """

    output_symbols: Tensor

    def __init__(
        self,
        vocabulary: LabelVocabulary,
        token_embeddings: Tensor,
        hidden_size: int,
        head_count: int,
        *,
        use_copy: bool,
    ) -> None:
        super().__init__()
        self.head_count = head_count
        embedding_size, embedding_std = token_embeddings.shape[1], token_embeddings.detach().std()
        output_symbols = torch.from_numpy(vocabulary.output_symbols)
        self.register_buffer("output_symbols", output_symbols, persistent=False)
        # The embeddings of END_SYMBOL and the slot types.
        self.specials = nn.Parameter(
            torch.randn(vocabulary.special_symbol_count, embedding_size) * embedding_std
        )
        # The input projection.
        self.read = nn.Sequential(
            nn.LayerNorm(embedding_size), nn.Linear(embedding_size, hidden_size)
        )
        self.positions = nn.Parameter(torch.randn(MAX_TARGET_LENGTH, hidden_size) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                hidden_size,
                head_count,
                dim_feedforward=4 * hidden_size,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(_LAYER_COUNT)
        )
        self.norm = nn.LayerNorm(hidden_size)
        # The output projection, and the bias of the output logits.
        self.write = nn.Linear(hidden_size, embedding_size)
        self.bias = nn.Parameter(torch.zeros(len(output_symbols)))
        # Outputs the copy attention's query, then the logit of generating instead of copying.
        self.pointer = nn.Linear(hidden_size, hidden_size + 1) if use_copy else None

    def forward(
        self, token_embeddings: Tensor, memory: Tensor, source: DecoderSource, inputs: PackedBatch
    ) -> Tensor:
        """Return the next symbol's log probabilities as [unpadded steps of `inputs`, columns]."""
        indices, length = inputs.token_indices, inputs.ids.shape[1]
        causal_mask = memory.new_ones(length, length, dtype=torch.bool).tril()
        self_attention_mask = to_additive_mask(inputs.build_attention_mask(inputs) & causal_mask)
        layout = _StepLayout(indices, inputs.ids.shape, self_attention_mask)
        cache = self._create_cache(memory, source, inputs.build_attention_mask(source.tokens))
        embeddings = self._embed_symbols(token_embeddings, gather_tokens(inputs.ids, indices))
        positions = gather_tokens(inputs.positions, indices)
        states = self._apply_layers(embeddings, positions, layout, cache)
        output_embeddings = self._embed_symbols(token_embeddings, self.output_symbols)
        return self._compute_log_probs(states, output_embeddings, layout, cache, source)

    def generate_symbols(
        self, token_embeddings: Tensor, memory: Tensor, source: DecoderSource, max_length: int
    ) -> list[list[int]]:
        """Decode greedily from a `source` with one text per row.

        A row is removed from the batch when it outputs `END_SYMBOL`.
        """
        is_token = source.tokens.sequence_indices != PADDING
        cache = self._create_cache(memory, source, is_token[:, None])
        output_embeddings = self._embed_symbols(token_embeddings, self.output_symbols)
        output_embeddings = output_embeddings.to(memory.dtype)
        active_rows = all_rows = torch.arange(len(memory), device=memory.device)
        symbols = all_rows.new_full((len(memory), max_length + 1), END_SYMBOL)
        for length in range(1, max_length + 1):
            layout = _StepLayout(all_rows[: len(active_rows)], (len(active_rows), 1))
            embeddings = self._embed_symbols(token_embeddings, symbols[active_rows, length - 1])
            positions = torch.full_like(active_rows, length - 1)
            states = self._apply_layers(embeddings, positions, layout, cache)
            log_probs = self._compute_log_probs(states, output_embeddings, layout, cache, source)
            if length == 1:  # The first symbol must be a slot type or END_SYMBOL.
                log_probs = log_probs[:, : len(self.specials)]
            next_symbols = source.column_symbols[log_probs.argmax(-1)]
            symbols[active_rows, length] = next_symbols
            [unfinished_indices] = torch.where(next_symbols != END_SYMBOL)
            if not len(unfinished_indices):
                break
            if len(unfinished_indices) < len(active_rows):
                active_rows = active_rows[unfinished_indices]
                cache = cache.select_rows(unfinished_indices)
        return symbols[:, 1 : length + 1].tolist()

    def _create_cache(
        self, memory: Tensor, source: DecoderSource, cross_attention_mask: Tensor
    ) -> _DecoderCache:
        keys_values = [
            self._split_heads(_project_qkv(layer.multihead_attn, memory, 1, 3))
            for layer in self.layers
        ]
        additive_mask = to_additive_mask(cross_attention_mask)
        return _DecoderCache(memory, additive_mask, source.token_columns, keys_values, [])

    def _apply_layers(
        self, embeddings: Tensor, positions: Tensor, layout: _StepLayout, cache: _DecoderCache
    ) -> Tensor:
        """Return the output of `layers` as [steps, hidden size], and append the steps to `cache`.

        This equals calling each layer, but computes no projection for padding.
        """
        states = self.read(embeddings) + F.embedding(positions, self.positions)
        self_keys_values = []
        layer: Any
        for index, layer in enumerate(self.layers):
            projected = layout.to_grid(_project_qkv(layer.self_attn, layer.norm1(states), 0, 3))
            query, keys_values = self._split_heads(projected).split([1, 2], dim=1)
            if cache.self_keys_values:
                keys_values = torch.cat([cache.self_keys_values[index], keys_values], 3)
            self_keys_values.append(keys_values)
            attention_output = _apply_attention(
                layer.self_attn, query, keys_values, layout.self_attention_mask, layout
            )
            states = states + layer.dropout1(attention_output)

            projected = _project_qkv(layer.multihead_attn, layer.norm2(states), 0, 1)
            query = self._split_heads(layout.to_grid(projected))
            keys_values = cache.cross_keys_values[index]
            attention_output = _apply_attention(
                layer.multihead_attn, query, keys_values, cache.cross_attention_mask, layout
            )
            states = states + layer.dropout2(attention_output)

            activations = layer.dropout(F.gelu(layer.linear1(layer.norm3(states))))
            states = states + layer.dropout3(layer.linear2(activations))
        cache.self_keys_values = self_keys_values
        return self.norm(states)

    def _compute_log_probs(
        self,
        states: Tensor,
        output_embeddings: Tensor,
        layout: _StepLayout,
        cache: _DecoderCache,
        source: DecoderSource,
    ) -> Tensor:
        """Return the mixture of the generation and copy distributions as [steps, columns]."""
        logits = F.linear(self.write(states), output_embeddings, self.bias).float()
        if self.pointer is None:
            return logits.log_softmax(-1)
        hidden_size = states.shape[-1]
        query, generation_logit = self.pointer(states).split([hidden_size, 1], dim=-1)
        scores = (layout.to_grid(query) @ cache.memory.mT).float() * hidden_size**-0.5
        masked_scores = scores + cache.cross_attention_mask[:, 0]
        copy_attention = gather_tokens(masked_scores, layout.indices).softmax(-1)
        generation_prob = generation_logit.float().sigmoid()
        copy_only_count = len(source.column_symbols) - len(output_embeddings)
        probs = F.pad(generation_prob * logits.softmax(-1), (0, copy_only_count))
        columns = cache.token_columns[layout.indices // layout.shape[1]]
        return (probs.scatter_add(1, columns, (1 - generation_prob) * copy_attention) + 1e-12).log()

    def _split_heads(self, projected: Tensor) -> Tensor:
        """Convert [rows, length, n × hidden size] to [rows, n, heads, length, head size]."""
        head_size = self.positions.shape[1] // self.head_count
        by_head = projected.unflatten(2, (-1, self.head_count, head_size))
        return by_head.permute(0, 2, 3, 1, 4).contiguous()

    def _embed_symbols(self, token_embeddings: Tensor, symbols: Tensor) -> Tensor:
        offset = len(self.specials)
        as_special = F.embedding(symbols.clamp(max=offset - 1), self.specials)
        as_token = F.embedding((symbols - offset).clamp(min=0), token_embeddings, sparse=True)
        return torch.where((symbols < offset)[..., None], as_special, as_token)


def _project_qkv(attention: Any, states: Tensor, start: int, stop: int) -> Tensor:
    """Apply the input projections `start:stop` of `attention`: 0 is query, 1 key and 2 value."""
    rows = slice(start * attention.embed_dim, stop * attention.embed_dim)
    return F.linear(states, attention.in_proj_weight[rows], attention.in_proj_bias[rows])


def _apply_attention(
    attention: Any, query: Tensor, keys_values: Tensor, mask: Tensor | None, layout: _StepLayout
) -> Tensor:
    keys, values = keys_values.unbind(1)
    output = F.scaled_dot_product_attention(query.squeeze(1), keys, values, attn_mask=mask)
    return attention.out_proj(gather_tokens(output.transpose(1, 2).flatten(2), layout.indices))
