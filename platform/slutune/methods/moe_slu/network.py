"""The fine-tuned model: one encoder, the intent heads, the gate and an optional slot decoder."""

from collections.abc import Sequence
from typing import Any, Final, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slutune.compute.cpu_kernels import prepack_linear_layers
from slutune.compute.device import Device
from slutune.compute.packing import PackedBatch, TokenIds, bucket_by_length
from slutune.inference.labels import LABELS_FILE, LabelVocabulary
from slutune.inference.predictions import Predictions, Slot
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.base import Saved
from slutune.methods.moe_slu.decoder import DecoderSource, SlotDecoder
from slutune.methods.moe_slu.encoder import create_encoder, restrict_last_layer, set_dropout
from slutune.methods.moe_slu.inputs import build_encoder_inputs, pad_sequences
from slutune.methods.moe_slu.params import MoeSluParams

_ENCODER_CONFIG_FILE = "encoder.json"
_GATE_POOLINGS: Final = ("first", "mean")
_MAX_PREDICTION_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
# A decoder step takes about as long for a few texts as for a hundred, so its batches are larger.
_ENCODER_BATCHES_PER_DECODER_BATCH = 4


class MoeSluNetwork(nn.Module):
    """The trainable network, which also implements `Predictor`.

    Saved models depend on the parameter and submodule names, and checkpoints also on their order.
    """

    head_classes: Tensor
    """Class indices as [heads, intents]."""

    def __init__(
        self,
        encoder: Any,
        tokenizer: TextTokenizer,
        vocabulary: LabelVocabulary,
        params: MoeSluParams,
        device: Device,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.tokenizer, self.vocabulary, self.device = tokenizer, vocabulary, device
        self.pooling = params.pooling
        hidden_size, view_count = encoder.config.hidden_size, len(params.fine_tuning_views)
        self.register_buffer("head_classes", torch.tensor(vocabulary.classes), persistent=False)
        self.heads = nn.ModuleList(
            nn.Linear(hidden_size, max(classes) + 1) for classes in vocabulary.classes
        )
        # Zero initialization gives all views the same initial weight.
        self.gate_weight = nn.Parameter(torch.zeros(view_count, 1, 2 * hidden_size))
        self.gate_bias = nn.Parameter(torch.zeros(view_count, 1))
        self.decoder = None
        if vocabulary.slot_types:
            self.decoder = SlotDecoder(
                vocabulary,
                self.token_embeddings,
                hidden_size,
                encoder.config.num_attention_heads,
                use_copy=params.copy_slots,
            )
        # A dense embedding gradient takes a tenth of the step time on a CPU.
        encoder.get_input_embeddings().sparse = True
        set_dropout(self, params.dropout)
        self.to(device.torch_device)

    @classmethod
    def from_saved(cls, saved: Saved[MoeSluParams], device: Device) -> Self:
        encoder = create_encoder(saved.files[_ENCODER_CONFIG_FILE])
        tokenizer = TextTokenizer.from_files(saved.files)
        vocabulary = LabelVocabulary.from_json(saved.files[LABELS_FILE])
        network = cls(encoder, tokenizer, vocabulary, saved.params, device)
        network.load_state_dict(saved.weights)
        for module in network.modules():  # Cast once, so that autocast does not on every call.
            if isinstance(module, nn.Linear | nn.MultiheadAttention):
                module.to(device.dtype)
        if device.torch_device.type == "cpu" and device.dtype == torch.bfloat16:
            prepack_linear_layers(encoder)
        return network.eval()

    def to_files(self) -> dict[str, bytes]:
        """Return the files that `from_saved` needs besides the weights. It downloads nothing."""
        return {
            _ENCODER_CONFIG_FILE: self.encoder.config.to_json_string(use_diff=False).encode(),
            LABELS_FILE: self.vocabulary.to_json(),
            **self.tokenizer.to_files(),
        }

    @property
    def token_embeddings(self) -> Tensor:
        return self.encoder.get_input_embeddings().weight

    def encode_batch(self, batch: PackedBatch, *, use_gate: bool = False) -> tuple[Tensor, Tensor]:
        """Return the token states, and the text embeddings as [sequences, hidden size].

        Unless the gate, the decoder or mean pooling needs all states, only those of each sequence's
        first token are valid.
        """
        needs_all_states = use_gate or self.decoder or self.pooling == "mean"
        token_indices = None if needs_all_states else batch.start_indices
        with restrict_last_layer(self.encoder, batch, token_indices):
            states = self.encoder(**build_encoder_inputs(batch, self.tokenizer)).last_hidden_state
        return states, batch.pool_states(states, self.pooling)

    def compute_head_log_probs(self, embeddings: Tensor) -> list[Tensor]:
        return [head(embeddings).float().log_softmax(-1) for head in self.heads]

    def compute_log_gate(self, batch: PackedBatch, states: Tensor, embeddings: Tensor) -> Tensor:
        """Return the log gate weights (eqs. 2 and 3) as [views, rows] for a view-major `batch`."""
        pooled_states = [
            embeddings if pooling == self.pooling else batch.pool_states(states, pooling)
            for pooling in _GATE_POOLINGS
        ]
        features = torch.cat(pooled_states, dim=-1).unflatten(0, (len(self.gate_bias), -1))
        return ((features * self.gate_weight).sum(-1) + self.gate_bias).tanh().log_softmax(0)

    @torch.no_grad()
    def predict(self, texts: Sequence[str]) -> Predictions:
        """Predict from each text alone. Inference has no other views, so the gate is not used.

        The network must be in evaluation mode. This method mutates nothing, so it is thread-safe.
        """
        sequences = self.tokenizer.encode_texts(texts)
        logits = np.empty((len(texts), self.head_classes.shape[1]), np.float32)
        slots: list[list[Slot]] = [[] for _ in texts]
        max_tokens = _MAX_PREDICTION_BATCH_TOKENS[self.device.torch_device.type]
        for indices in bucket_by_length(sequences, max_tokens * _ENCODER_BATCHES_PER_DECODER_BATCH):
            with self.device.enter_forward_pass():
                bucket_logits, bucket_symbols = self._predict_bucket(
                    [sequences[index] for index in indices], max_tokens
                )
            logits[indices] = bucket_logits.cpu().numpy()
            for index, symbols in zip(indices, bucket_symbols, strict=False):
                slots[index] = self.vocabulary.decode_slots(symbols, texts[index], self.tokenizer)
        return Predictions(logits, slots if self.decoder else None)

    def _predict_bucket(
        self, sequences: Sequence[TokenIds], max_tokens: int
    ) -> tuple[Tensor, list[list[int]]]:
        """Return the intent logits and decoder symbols of `sequences`, sorted by ascending length.

        `max_tokens` limits each encoder batch. Without a decoder, the list of symbols is empty.
        """
        torch_device, padded_states, embeddings = self.device.torch_device, [], []
        for indices in bucket_by_length(sequences, max_tokens, min_tokens=max_tokens // 4):
            batch = pad_sequences([sequences[index] for index in indices], self.tokenizer)
            states, batch_embeddings = self.encode_batch(batch.to(torch_device))
            embeddings.append(batch_embeddings)
            if self.decoder:
                padded_states.append(F.pad(states, (0, 0, 0, len(sequences[-1]) - states.shape[1])))
        # With two heads, score only the (scenario, action) pairs that are valid intents.
        head_log_probs = self.compute_head_log_probs(torch.cat(embeddings))
        heads = zip(head_log_probs, self.head_classes, strict=True)
        logits = torch.stack([log_probs[:, classes] for log_probs, classes in heads]).sum(0)
        if self.decoder is None:
            return logits, []
        batch = pad_sequences(sequences, self.tokenizer)
        source = DecoderSource.from_batch(batch, self.vocabulary, self.tokenizer).to(torch_device)
        return logits, self.decoder.generate_symbols(
            self.token_embeddings, torch.cat(padded_states), source, self.vocabulary.longest_target
        )
