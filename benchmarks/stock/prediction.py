"""The standard prediction loop: tokenize, pad each batch to its longest sequence, run in bf16."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slutune import hub
from slutune.compute.device import Device
from slutune.inference.labels import LABELS_FILE, LabelVocabulary
from slutune.inference.pipeline import UtterancePrediction, build_slot_predictions
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.model_files import read_model_files
from slutune.methods.moe_slu.method import MoeSlu
from slutune.storage.paths import StoragePath
from slutune.text.normalization import normalize_text
from stock.networks import Network, pad_sequences


class PaddedPredictor:
    def __init__(self, model_directory: Path, device: Device, attention: str) -> None:
        # Imported lazily, so that `configure_process` can set its environment variables first.
        from transformers import AutoModel

        saved = read_model_files(StoragePath.from_path(model_directory)).to_saved(MoeSlu())
        config = hub.load_safe_config(saved.files["encoder.json"])
        encoder = AutoModel.from_config(config, attn_implementation=attention)
        encoder.pooler, encoder.config.use_cache = None, False
        self._tokenizer, self._intents = TextTokenizer.from_files(saved.files), saved.intents
        self._labels = LabelVocabulary.from_json(saved.files[LABELS_FILE])
        self._torch_device = device.torch_device
        self._network = Network(encoder, self._labels, saved.params)
        self._network.load_state_dict(saved.weights)
        self._network.to(device.torch_device, device.dtype).eval()

    @torch.inference_mode()
    def predict_texts(
        self, texts: Sequence[str], batch_size: int, *, sort_by_length: bool
    ) -> list[UtterancePrediction]:
        normalized_texts = [normalize_text(text) for text in texts]
        sequences = self._tokenizer.encode_texts(normalized_texts)
        row_order = list(range(len(texts)))
        if sort_by_length:
            row_order.sort(key=lambda row: len(sequences[row]))
        predictions: dict[int, UtterancePrediction] = {}
        for start in range(0, len(row_order), batch_size):
            rows = row_order[start : start + batch_size]
            outputs = self._predict_batch([sequences[row] for row in rows])
            for row, confidence, intent_index, symbols in zip(rows, *outputs, strict=True):
                slots = self._labels.decode_slots(symbols, normalized_texts[row], self._tokenizer)
                predictions[row] = {
                    "text": texts[row],
                    "intent": self._intents[intent_index],
                    "confidence": confidence,
                    "slots": build_slot_predictions(
                        texts[row], normalized_texts[row], slots, normalize_text
                    ),
                }
        return [predictions[row] for row in range(len(texts))]

    def _predict_batch(self, sequences: Sequence[Sequence[int]]) -> tuple[list[Any], ...]:
        """Return the confidences, the intent indices and the slot symbols."""
        network, labels, torch_device = self._network, self._labels, self._torch_device
        token_ids, mask = pad_sequences(sequences, self._tokenizer.pad)
        mask = mask.to(torch_device)
        states, head_log_probs = network(token_ids.to(torch_device), mask)
        logits = network.compute_intent_logits(head_log_probs)
        confidences, intent_indices = logits.softmax(-1).max(-1)
        slot_symbols: list[list[int]] = [[] for _ in sequences]
        if network.decoder:
            arrays = labels.build_output_columns(np.asarray(token_ids), self._tokenizer)
            symbols, copy_columns = (torch.from_numpy(array).to(torch_device) for array in arrays)
            slot_symbols = network.generate_symbols(
                states, mask, symbols, copy_columns, labels.longest_target
            )
        return confidences.tolist(), intent_indices.tolist(), slot_symbols
