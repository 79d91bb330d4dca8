"""Fine-tunes the members of a cohort from one pre-trained encoder, on shared batches."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from slutune.compute.optimizer import ModuleAdamW, OptimizerConfig
from slutune.compute.rng import seed_dropout
from slutune.compute.schedule import Step, prefetch_batches
from slutune.data.table import select_splits
from slutune.inference.labels import LabelVocabulary
from slutune.inference.predictions import Predictions
from slutune.methods.base import Runtime, Task
from slutune.methods.moe_slu.batches import FineTuningCollator, MicroBatch
from slutune.methods.moe_slu.encoder import estimate_micro_batch_tokens, load_encoder
from slutune.methods.moe_slu.labels import build_label_vocabulary
from slutune.methods.moe_slu.losses import compute_consistency_losses, compute_fine_tuning_losses
from slutune.methods.moe_slu.network import MoeSluNetwork
from slutune.methods.moe_slu.params import ADAM_BETAS, MoeSluParams
from slutune.methods.moe_slu.pretraining import load_or_pretrain_encoder
from slutune.methods.moe_slu.views import Corpus

# The weights, two Adam moments, the gradient, and the weights of the best epoch.
_WEIGHT_COPIES_PER_MEMBER = 5


@dataclass(frozen=True)
class _Member:
    gamma: float
    network: MoeSluNetwork
    optimizer: ModuleAdamW


class MoeSluLearner:
    def __init__(self, members: Sequence[MoeSluParams], task: Task, runtime: Runtime) -> None:
        self._shared_params = shared_params = members[0]
        self._seed, self._runtime = task.seed, runtime
        corpus = Corpus.from_task(shared_params, task, runtime.device)
        loaded_encoder = load_encoder(task.encoders[0])
        encoder, tokenizer = loaded_encoder.model, loaded_encoder.tokenizer
        self._pretraining_losses: dict[str, float] = {}
        if shared_params.pretrain_steps:
            weights, self._pretraining_losses = load_or_pretrain_encoder(
                shared_params, corpus, task, runtime
            )
            encoder.load_state_dict(weights)
        train_table = select_splits(task.table, "train")
        vocabulary = build_label_vocabulary(shared_params, train_table, task.intents, tokenizer)
        self._collator = FineTuningCollator(
            shared_params.fine_tuning_views, corpus, vocabulary, tokenizer, task
        )
        self._max_tokens = task.pass_tokens or estimate_micro_batch_tokens(
            encoder.config, runtime.device
        )
        self._members = []
        for params in members:
            torch.manual_seed(task.seed)
            network = MoeSluNetwork(
                copy.deepcopy(encoder), tokenizer, vocabulary, params, runtime.device
            )
            config = OptimizerConfig(
                params.learning_rate, params.weight_decay, params.max_grad_norm, ADAM_BETAS
            )
            optimizer = ModuleAdamW(
                network, network.encoder, config, params.head_learning_rate, runtime.process_group
            )
            self._members.append(_Member(params.gamma, network, optimizer))
        self.rows = self._collator.labeled_rows
        self.files: Mapping[str, bytes] = network.to_files()
        self._term_names = _list_term_names(shared_params, vocabulary)

    def train(self, steps: Sequence[Step]) -> Iterator[dict[str, Tensor]]:
        torch_device, process_group = self._runtime.device.torch_device, self._runtime.process_group
        prepare_batch = partial(
            self._collator.prepare_batch, process_group=process_group, max_tokens=self._max_tokens
        )
        for step, cpu_micro_batches in prefetch_batches(prepare_batch, steps):
            micro_batches = [micro_batch.to(torch_device) for micro_batch in cpu_micro_batches]
            term_values = torch.stack(
                [self._train_step(member, step, micro_batches) for member in self._members], dim=1
            )
            term_values = process_group.all_reduce_sum(term_values)
            terms = dict(zip(self._term_names, term_values, strict=True))
            for name, value in self._pretraining_losses.items():
                terms[f"pretrained_{name}"] = torch.full_like(term_values[0], value)
            yield terms

    def predict(self, texts: Sequence[str]) -> list[Predictions]:
        return [member.network.eval().predict(texts) for member in self._members]

    def keep(self, members: Sequence[int]) -> None:
        self._members = [self._members[member] for member in members]

    def state(self, member: int) -> dict[str, Tensor]:
        return {"network": self._members[member].optimizer.state}

    def restore(self, member: int, state: Mapping[str, Tensor]) -> None:
        self._members[member].optimizer.load_state(state["network"])

    def export(self, member: int) -> dict[str, Tensor]:
        weights = self._members[member].network.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def _train_step(
        self, member: _Member, step: Step, micro_batches: Sequence[MicroBatch]
    ) -> Tensor:
        """Update `member`, and return this worker's contribution to each of `_term_names`.

        Every term is a sum over rows, so gradient accumulation over micro-batches is exact.
        """
        member.network.train()
        term_sums = torch.zeros(len(self._term_names), device=self._runtime.device.torch_device)
        for micro_batch in micro_batches:
            seed_dropout(self._seed, "fine-tuning", step.number, micro_batch.start_row)
            terms = self._compute_terms(member.network, micro_batch)
            weighted_losses = [
                value * (member.gamma if name.endswith("_jsd") else 1)
                for name, value in terms.items()
                if not name.startswith("gate_")
            ]
            terms["total"] = torch.stack(weighted_losses).sum()  # eq. 12
            (terms["total"] / len(step.rows)).backward()
            term_sums += torch.stack(
                [terms.get(name, term_sums.new_zeros(())).detach() for name in self._term_names]
            )
        member.optimizer.step(step.number, step.rate)
        return term_sums / len(step.rows)

    def _compute_terms(self, network: MoeSluNetwork, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Return the loss terms and the gate weights, each summed over rows."""
        params, slot_targets = self._shared_params, micro_batch.slot_targets
        view_names, use_gate = params.fine_tuning_views, params.fine_tuning == "mixture"
        with self._runtime.device.enter_forward_pass():
            states, embeddings = network.encode_batch(micro_batch.inputs, use_gate=use_gate)
            head_log_probs = network.compute_head_log_probs(embeddings)
            if slot_targets and network.decoder:
                slot_log_probs = network.decoder(
                    network.token_embeddings,
                    states,
                    slot_targets.source,
                    slot_targets.decoder_inputs,
                )

        terms, log_gate = {}, None
        if use_gate:
            log_gate = network.compute_log_gate(micro_batch.inputs, states, embeddings)
            gate_sums = zip(view_names, log_gate.exp().sum(1), strict=True)
            terms = {f"gate_{name}": gate_sum for name, gate_sum in gate_sums}
        outputs = [
            ("intent", log_probs, log_gate, classes[micro_batch.intent_indices])
            for log_probs, classes in zip(head_log_probs, network.head_classes, strict=True)
        ]
        if slot_targets:
            step_log_gate = None if log_gate is None else log_gate[:, slot_targets.step_rows]
            outputs.append(("slots", slot_log_probs, step_log_gate, slot_targets.columns))
        for prefix, log_probs, output_log_gate, targets in outputs:
            view_log_probs = log_probs.unflatten(0, (len(view_names), -1))
            if params.fine_tuning == "consistency":
                losses = compute_consistency_losses(view_log_probs, targets)
            else:
                losses = compute_fine_tuning_losses(
                    view_log_probs, output_log_gate, targets, substitute=params.substitute
                )
            for suffix, loss in losses.items():
                terms[prefix + suffix] = terms.get(prefix + suffix, 0) + loss
        return terms


def estimate_member_bytes(params: MoeSluParams, task: Task) -> int:
    """Return the memory per member. Activations are excluded, because members run sequentially."""
    model = load_encoder(task.encoders[0], with_mlm_head=params.pretrain_steps > 0).model
    weight_count = sum(weight.numel() for weight in model.parameters())
    return torch.float32.itemsize * _WEIGHT_COPIES_PER_MEMBER * weight_count


def _list_term_names(params: MoeSluParams, vocabulary: LabelVocabulary) -> list[str]:
    prefixes = ["intent", "slots"] if vocabulary.slot_types else ["intent"]
    if params.fine_tuning == "consistency":
        return ["total", *(prefix + suffix for prefix in prefixes for suffix in ("", "_jsd"))]
    if params.fine_tuning != "mixture":
        return ["total", *prefixes]
    suffixes = ["", "_mixture", "_jsd", *(["_views"] if params.substitute else [])]
    loss_names = (prefix + suffix for prefix in prefixes for suffix in suffixes)
    return ["total", *loss_names, *(f"gate_{name}" for name in params.fine_tuning_views)]
