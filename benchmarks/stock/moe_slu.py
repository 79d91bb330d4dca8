"""MoE-SLU from transformers: autocast, fused AdamW, and all views in one padded forward pass.

The views, masks, labels and loss formulas are slutune's, so both train on identical inputs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slutune import hub
from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.compute.schedule import Step
from slutune.data.table import select_splits
from slutune.inference.labels import END_SYMBOL
from slutune.methods.base import Task
from slutune.methods.moe_slu.encoder import load_encoder
from slutune.methods.moe_slu.labels import build_label_vocabulary, encode_slot_targets
from slutune.methods.moe_slu.losses import compute_contrastive_loss, compute_fine_tuning_losses
from slutune.methods.moe_slu.masking import IGNORED_LABEL, MaskingCollator
from slutune.methods.moe_slu.params import ADAM_BETAS, MoeSluParams
from slutune.methods.moe_slu.pretraining import initialize_mlm_head
from slutune.methods.moe_slu.views import Corpus
from stock.compilation import get_compile_arguments
from stock.networks import Network, pad_sequences, pool_states

type Batch = dict[str, Tensor]

_DEV_BATCH_SIZE = 64


class TrainingData:
    """The texts and labels that all trials of a sweep share."""

    def __init__(self, params: MoeSluParams, task: Task, device: Device) -> None:
        self.task, self.corpus = task, Corpus.from_task(params, task, device)
        self.tokenizer = load_encoder(task.encoders[0]).tokenizer
        train_table = select_splits(task.table, "train")
        self.labels = build_label_vocabulary(params, train_table, task.intents, self.tokenizer)
        self.intent_indices = task.intent_numbers(train_table)
        self.slot_targets = encode_slot_targets(train_table, self.labels.slot_types, self.tokenizer)
        self.sentence_ids = np.unique(self.corpus.references, return_inverse=True)[1]


class Trainer(ABC):
    """`learning_rates` holds the peak rates of `encoder` and of the rest of `model`."""

    def __init__(
        self, model: nn.Module, encoder: Any, learning_rates: tuple[float, float], device: Device
    ) -> None:
        self.model, self.encoder = model.to(device.torch_device).train(), encoder
        self._learning_rates, self._device = learning_rates, device
        encoder.set_attn_implementation(select_attention(device))
        encoder_weights = set(encoder.parameters())
        head_weights = [weight for weight in model.parameters() if weight not in encoder_weights]
        groups = [{"params": list(encoder.parameters())}, {"params": head_weights}]
        self._optimizer = torch.optim.AdamW(groups, betas=ADAM_BETAS, weight_decay=0, fused=True)

    def compile_layers(self) -> None:
        """Compile each layer separately, so one compilation serves all layers and batch shapes."""
        for layer in self.encoder.encoder.layer:
            layer.compile(dynamic=True, **get_compile_arguments(self._device))

    def prepare_batch(self, step: Step) -> Batch:
        batch = self._collate_batch(step)
        return {name: tensor.to(self._device.torch_device) for name, tensor in batch.items()}

    def train_step(self, step: Step, batch: Batch | None = None) -> None:
        self.compute_loss(batch or self.prepare_batch(step)).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1, foreach=True)
        for group, peak_rate in zip(
            self._optimizer.param_groups, self._learning_rates, strict=True
        ):
            group["lr"] = peak_rate * step.rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    @abstractmethod
    def compute_loss(self, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _collate_batch(self, step: Step) -> Batch: ...


class Pretrainer(Trainer):
    def __init__(self, params: MoeSluParams, data: TrainingData, device: Device) -> None:
        self.params, self._data = params, data
        model, has_new_head = _load_model(params, data.task, with_mlm_head=True)
        [self._mlm_head] = (module for module in model.children() if module is not model.base_model)
        encoder_rate = params.pretrain_learning_rate
        head_rate = 1e-3 if has_new_head else encoder_rate
        super().__init__(model, model.base_model, (encoder_rate, head_rate), device)
        if has_new_head:
            initialize_mlm_head(model, data.tokenizer, data.corpus)
        self._collator = MaskingCollator(
            params,
            data.corpus,
            data.tokenizer,
            model.config.vocab_size,
            data.task.seed,
            ProcessGroup(),
            max_tokens=2**62,
        )

    def compute_loss(self, batch: Batch) -> Tensor:
        params, mask, sentence_ids = self.params, batch["mask"], batch["sentence_ids"]
        unmasked_count = len(params.pretraining_views) * len(sentence_ids)
        with self._device.autocast():
            states = self.encoder(
                input_ids=batch["token_ids"], attention_mask=mask
            ).last_hidden_state
            logits = self._mlm_head(states[unmasked_count:].flatten(0, 1)[batch["masked_indices"]])
        embeddings = pool_states(states[:unmasked_count], mask[:unmasked_count], params.pooling)
        contrastive_loss = compute_contrastive_loss(
            embeddings.unflatten(0, (-1, len(sentence_ids))),
            sentence_ids,
            params.tau,
            params.generated_pairs,
        )
        mlm_loss = F.cross_entropy(logits.float(), batch["mlm_labels"])
        return params.lambda_ * contrastive_loss + (1 - params.lambda_) * mlm_loss

    def _collate_batch(self, step: Step) -> Batch:
        views, masked_views = self._collator.sample_views(step)
        masked_sequences, label_sequences = zip(
            *(sequence for view in masked_views for sequence in view), strict=True
        )
        sequences = [*(sequence for view in views for sequence in view), *masked_sequences]
        token_ids, mask = pad_sequences(sequences, self._data.tokenizer.pad)
        labels, _ = pad_sequences(label_sequences, IGNORED_LABEL)
        padding = (0, token_ids.shape[1] - labels.shape[1])
        labels = F.pad(labels, padding, value=IGNORED_LABEL).flatten()
        [masked_indices] = torch.where(labels != IGNORED_LABEL)
        return {
            "token_ids": token_ids,
            "mask": mask,
            "masked_indices": masked_indices,
            "mlm_labels": labels[masked_indices],
            "sentence_ids": torch.from_numpy(self._data.sentence_ids[step.rows]),
        }


class FineTuner(Trainer):
    """Fine-tunes `encoder`, or the task's checkpoint if `encoder` is None."""

    def __init__(
        self, params: MoeSluParams, data: TrainingData, device: Device, encoder: Any = None
    ) -> None:
        self.params, self._data, self.row_count = params, data, len(data.intent_indices)
        encoder = encoder or _load_model(params, data.task, with_mlm_head=False)[0]
        encoder.pooler = None
        self.network = Network(encoder, data.labels, params)
        learning_rates = params.learning_rate, params.head_learning_rate
        super().__init__(self.network, encoder, learning_rates, device)

    def compute_loss(self, batch: Batch) -> Tensor:
        network, mask, intents = self.network, batch["mask"], batch["intents"]
        with self._device.autocast():
            states, head_log_probs = network(batch["token_ids"], mask)
            slot_log_probs = (
                self._compute_slot_log_probs(states, batch) if network.decoder else None
            )
        log_gate = network.compute_log_gate(states, mask)
        outputs = [
            (log_probs, log_gate, classes[intents])
            for log_probs, classes in zip(head_log_probs, network.head_classes, strict=True)
        ]
        if slot_log_probs is not None:
            outputs.append((slot_log_probs, log_gate[:, batch["target_rows"]], batch["targets"]))
        total = states.new_zeros(())
        for log_probs, item_log_gate, targets in outputs:
            terms = compute_fine_tuning_losses(
                log_probs.unflatten(0, (len(log_gate), -1)),
                item_log_gate,
                targets,
                substitute=False,
            )
            total = total + terms[""] + terms["_mixture"] + self.params.gamma * terms["_jsd"]
        return total / len(intents)

    @torch.inference_mode()
    def compute_dev_accuracy(self) -> float:
        task, tokenizer = self._data.task, self._data.tokenizer
        dev_table, torch_device = select_splits(task.table, "dev"), self._device.torch_device
        sequences = tokenizer.encode_texts(dev_table["asr"].to_pylist())
        gold_indices, correct_count = task.intent_numbers(dev_table), 0
        rows_by_length = np.argsort([len(sequence) for sequence in sequences])
        self.model.eval()
        with self._device.autocast():
            for rows in np.array_split(rows_by_length, math.ceil(len(sequences) / _DEV_BATCH_SIZE)):
                token_ids, mask = pad_sequences([sequences[row] for row in rows], tokenizer.pad)
                _, head_log_probs = self.network(token_ids.to(torch_device), mask.to(torch_device))
                logits = self.network.compute_intent_logits(head_log_probs)
                correct_count += (logits.argmax(-1).cpu().numpy() == gold_indices[rows]).sum()
        self.model.train()
        return float(correct_count / len(gold_indices))

    def get_weights(self) -> Mapping[str, Tensor]:
        return self.model.state_dict()

    def _compute_slot_log_probs(self, memory: Tensor, batch: Batch) -> Tensor:
        decoder, mask, prefixes = self.network.decoder, batch["mask"], batch["prefixes"]
        assert decoder
        # Use a single embedding lookup, because each lookup has a dense gradient of the full table.
        symbols = torch.cat([prefixes.flatten(), decoder.output_symbols])
        prefix_embeddings, output_embeddings = self.network.embed_symbols(symbols).split(
            [prefixes.numel(), len(decoder.output_symbols)]
        )
        states = decoder(prefix_embeddings.unflatten(0, prefixes.shape), memory, mask)
        return decoder.compute_log_probs(
            states,
            batch["step_indices"].unbind(1),
            output_embeddings,
            memory,
            mask,
            batch["copy_columns"],
            len(batch["symbols"]),
        )

    def _collate_batch(self, step: Step) -> Batch:
        data, rows, view_names = self._data, step.rows.tolist(), self.params.fine_tuning_views
        seed_prefix = f"fine-tuning {data.task.seed} {step.epoch}"
        texts = [
            text
            for view_name in view_names
            for text in data.corpus.generate_view(view_name, rows, seed_prefix)
        ]
        token_ids, mask = pad_sequences(data.tokenizer.encode_texts(texts), data.tokenizer.pad)
        intents = torch.from_numpy(data.intent_indices[rows])
        batch = {"token_ids": token_ids, "mask": mask, "intents": intents}
        if self.network.decoder:
            targets = [data.slot_targets[row] for row in rows]
            shifted_targets = [[END_SYMBOL, *target[:-1]] for target in targets]
            prefixes, step_mask = pad_sequences(shifted_targets * len(view_names), END_SYMBOL)
            symbols, columns = data.labels.build_output_columns(token_ids.numpy(), data.tokenizer)
            target_columns = np.searchsorted(data.labels.output_symbols, np.concatenate(targets))
            batch |= {
                "symbols": torch.from_numpy(symbols),
                "copy_columns": torch.from_numpy(columns),
                "targets": torch.from_numpy(target_columns),
                "prefixes": prefixes,
                "step_indices": step_mask.nonzero(),
                "target_rows": step_mask[: len(rows)].nonzero()[:, 0],
            }
        return batch


def select_attention(device: Device) -> str:
    # On a CPU, SDPA with dropout falls back to fp32 matrix multiplications.
    return "sdpa" if device.torch_device.type == "cuda" else "eager"


def _load_model(params: MoeSluParams, task: Task, *, with_mlm_head: bool) -> tuple[Any, bool]:
    """Return the task's encoder, and whether its checkpoint lacks any of the model's weights."""
    # Imported lazily, so that `configure_process` can set its environment variables first.
    from transformers import AutoModel, AutoModelForMaskedLM

    model_class: Any = AutoModelForMaskedLM if with_mlm_head else AutoModel
    model, loading_info = model_class.from_pretrained(
        hub.download_model(task.encoders[0].model, task.encoders[0].revision),
        dtype=torch.float32,
        hidden_dropout_prob=params.dropout,
        attention_probs_dropout_prob=params.dropout,
        use_cache=False,
        output_loading_info=True,
    )
    return model, bool(loading_info["missing_keys"])
