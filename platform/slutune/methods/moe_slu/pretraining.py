"""Pre-training on λ · contrastive + (1 − λ) · MLM (eq. 5), cached in the stage store."""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from slutune.compute.optimizer import ModuleAdamW, OptimizerConfig
from slutune.compute.packing import gather_tokens
from slutune.compute.rng import seed_dropout
from slutune.compute.schedule import Schedule, Step, prefetch_batches
from slutune.core.errors import UserError
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.base import Paused, Runtime, Task
from slutune.methods.moe_slu.encoder import (
    estimate_micro_batch_tokens,
    load_encoder,
    restrict_last_layer,
    set_dropout,
)
from slutune.methods.moe_slu.inputs import build_encoder_inputs
from slutune.methods.moe_slu.losses import compute_contrastive_loss
from slutune.methods.moe_slu.masking import (
    MASKED_VIEW_COUNT,
    MaskedBatch,
    MaskedMicroBatch,
    MaskingCollator,
)
from slutune.methods.moe_slu.params import ADAM_BETAS, MoeSluParams
from slutune.methods.moe_slu.views import Corpus
from slutune.storage.checksums import CorruptFileError, read_verified_file
from slutune.storage.lease import LeaseHeldError
from slutune.storage.paths import StoragePath
from slutune.storage.stages import StageStore

_STAGE_FORMAT = 1
_WARMUP_FRACTION = 0.4  # The paper uses 4,000 of 10,000 steps.
# Not tuned. At the encoder's learning rate, a randomly initialized head would barely change.
_MIN_NEW_HEAD_LEARNING_RATE = 1e-3
_REPORT_INTERVAL_STEPS = 5  # Each report is a remote call to the driver.
_LOCK_POLL_INTERVAL_SECONDS = 1
_LOSS_WINDOW_STEPS = 20


def load_or_pretrain_encoder(
    params: MoeSluParams, corpus: Corpus, task: Task, runtime: Runtime
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Return the pre-trained encoder's weights and final losses. Pre-train it on a cache miss."""
    task, process_group = replace(task, seed=task.stage_seed), runtime.process_group
    stage_key = [
        _STAGE_FORMAT,
        task.encoders[0].model_dump(),
        task.seed,
        str(runtime.device.dtype),
        params.dump_pretraining_params(),
        corpus.compute_hash(),
    ]
    entry = task.stages.get_entry("pretrained", stage_key)
    with ExitStack() as exit_stack:
        # Poll, because the collective calls of the other workers would time out if rank 0 blocked.
        try_lock_entry = partial(_try_lock_entry, task.stages, entry, exit_stack)
        while not process_group.run_on_rank_zero(try_lock_entry):
            _report_activity(runtime, "waiting for another trial's pre-training")
            time.sleep(_LOCK_POLL_INTERVAL_SECONDS)
        stored_encoder = None
        with suppress(CorruptFileError):
            stored_encoder = _read_encoder(entry) if (entry / "encoder").is_committed() else None
        # Each gather is a barrier: rank 0 holds the lock until all workers have read the entry.
        if any(process_group.all_gather_objects(stored_encoder is None)):
            Pretrainer(params, corpus, task, runtime).train_encoder(entry)
            process_group.run_on_rank_zero(task.stages.evict_entries)
            stored_encoder = _read_encoder(entry)
            process_group.all_gather_objects(None)
    _report_activity(runtime, "")
    assert stored_encoder
    return stored_encoder


def _read_encoder(entry: StoragePath) -> tuple[dict[str, Tensor], dict[str, float]]:
    weights = read_verified_file(entry / "encoder", "weights.safetensors", safetensors.torch.load)
    return weights, read_verified_file(entry / "encoder", "losses.json", json.loads)


def _read_optimizer_state(directory: StoragePath) -> Tensor:
    return read_verified_file(directory, "state", safetensors.torch.load)["state"]


def _find_latest_step(checkpoints_directory: StoragePath) -> int:
    """Return the step count of the latest intact checkpoint, or 0 if there is none."""
    for step_count in sorted(map(int, checkpoints_directory.list_committed()), reverse=True):
        with suppress(CorruptFileError):
            _read_optimizer_state(checkpoints_directory / step_count)
            return step_count
    return 0


def _try_lock_entry(store: StageStore, entry: StoragePath, exit_stack: ExitStack) -> bool:
    try:
        exit_stack.enter_context(store.lock_entry(entry, wait=False))
    except LeaseHeldError:
        return False
    return True


def _report_activity(runtime: Runtime, activity: str) -> None:
    """Send `activity` to the monitor, and raise `Paused` if it requests a pause."""
    if runtime.process_group.run_on_rank_zero(partial(runtime.monitor.working, activity)):
        raise Paused


class Pretrainer:
    def __init__(self, params: MoeSluParams, corpus: Corpus, task: Task, runtime: Runtime) -> None:
        self._params, self._corpus, self._seed, self._runtime = params, corpus, task.seed, runtime
        process_group, model_name = runtime.process_group, task.encoders[0].model
        torch.manual_seed(task.seed)
        loaded_encoder = load_encoder(task.encoders[0], with_mlm_head=True)
        self._model = loaded_encoder.model.to(runtime.device.torch_device).train()
        self._tokenizer = loaded_encoder.tokenizer
        if self._tokenizer.mask is None:
            raise UserError(
                f"{model_name} has no mask token, which pre-training requires. "
                "Set pretrain_steps to 0."
            )
        learning_rate = head_learning_rate = params.pretrain_learning_rate
        if loaded_encoder.missing_head_weights:
            note = f"{model_name} has no trained MLM head, so pre-training initializes a new one."
            process_group.run_on_rank_zero(partial(runtime.monitor.note, note))
            initialize_mlm_head(self._model, self._tokenizer, corpus)
            head_learning_rate = max(learning_rate, _MIN_NEW_HEAD_LEARNING_RATE)
        set_dropout(self._model, params.dropout)
        self._sentence_ids = np.unique(np.array(corpus.references, object), return_inverse=True)[1]
        config = self._model.config
        max_tokens = task.pass_tokens or estimate_micro_batch_tokens(config, runtime.device)
        self.collator = MaskingCollator(
            params, corpus, self._tokenizer, config.vocab_size, task.seed, process_group, max_tokens
        )
        self.optimizer = ModuleAdamW(
            self._model,
            self._model.base_model,
            OptimizerConfig(learning_rate, weight_decay=0, max_grad_norm=1, betas=ADAM_BETAS),
            head_learning_rate,
            process_group,
        )

    def train_encoder(self, entry: StoragePath) -> None:
        """Train from the latest checkpoint in `entry`, and store the encoder there.

        If the monitor requests a pause, save a checkpoint and raise `Paused`.
        """
        process_group, total_steps = self._runtime.process_group, self._params.pretrain_steps
        checkpoints_directory = entry / "checkpoints"
        start_step = process_group.run_on_rank_zero(
            partial(_find_latest_step, checkpoints_directory)
        )
        if start_step:
            self.optimizer.load_state(_read_optimizer_state(checkpoints_directory / start_step))
        saved_at = time.monotonic()
        recent_losses: deque[dict[str, Tensor]] = deque(maxlen=_LOSS_WINDOW_STEPS)
        remaining_steps = (step for step in self._iterate_steps() if step.number >= start_step)
        for step, batch in prefetch_batches(self.collator.prepare_batch, remaining_steps):
            recent_losses.append(self.train_step(step, batch))
            step_count, should_pause = step.number + 1, False
            if step.number % _REPORT_INTERVAL_STEPS == 0:
                activity = f"pre-training, step {step_count:,} of {total_steps:,}"
                should_pause = process_group.run_on_rank_zero(
                    partial(self._runtime.monitor.working, activity)
                )
            is_checkpoint_due = time.monotonic() - saved_at >= self._runtime.checkpoint_seconds
            if step_count < total_steps and (should_pause or is_checkpoint_due):
                self._save_checkpoint(checkpoints_directory, step_count)
                saved_at = time.monotonic()
                if should_pause:
                    raise Paused
        process_group.run_on_rank_zero(partial(self._save_encoder, entry, recent_losses))

    def train_step(self, step: Step, batch: MaskedBatch) -> dict[str, Tensor]:
        """Apply one update, and return the contrastive and MLM losses of the global batch.

        The contrastive loss needs the embeddings of all rows. With several micro-batches, each has
        two forward passes: one to compute its embeddings, and one to backpropagate their gradient
        (gradient caching, Gao et al. 2021).
        """
        params, process_group = self._params, self._runtime.process_group
        torch_device = self._runtime.device.torch_device
        shape = len(params.pretraining_views), len(step.rows), self._model.config.hidden_size
        all_embeddings, outputs = torch.zeros(shape, device=torch_device), []
        needs_recomputation = len(batch.micro_batches) != 1
        with torch.set_grad_enabled(not needs_recomputation):
            for micro_batch in batch.micro_batches:
                outputs.append(self._run_forward_pass(step, micro_batch))
                all_embeddings[:, micro_batch.rows] = outputs[-1][0].detach()
        process_group.all_reduce_sum(all_embeddings).requires_grad_()
        sentence_ids = torch.from_numpy(self._sentence_ids[step.rows])
        contrastive_loss = compute_contrastive_loss(
            all_embeddings,
            sentence_ids.to(torch_device, non_blocking=True),
            params.tau,
            params.generated_pairs,
        )
        [embedding_grad] = torch.autograd.grad(params.lambda_ * contrastive_loss, all_embeddings)

        total_mlm_loss = all_embeddings.new_zeros(())
        for micro_batch, output in zip(batch.micro_batches, outputs, strict=True):
            embeddings, mlm_loss_sum = (
                self._run_forward_pass(step, micro_batch) if needs_recomputation else output
            )
            mlm_loss = mlm_loss_sum / max(1, batch.masked_count)
            surrogate_loss = (embeddings * embedding_grad[:, micro_batch.rows]).sum()
            (surrogate_loss + (1 - params.lambda_) * mlm_loss).backward()
            total_mlm_loss += mlm_loss.detach()
        self.optimizer.step(step.number, step.rate)
        return {
            "contrastive": contrastive_loss.detach(),
            "mlm": process_group.all_reduce_sum(total_mlm_loss),
        }

    def _run_forward_pass(self, step: Step, micro_batch: MaskedMicroBatch) -> tuple[Tensor, Tensor]:
        """Return the unmasked embeddings as [views, rows, hidden size], and the summed MLM loss."""
        device, view_count = self._runtime.device, len(self._params.pretraining_views)
        seed_dropout(self._seed, "pre-training", step.number, micro_batch.rows.start)
        micro_batch = micro_batch.to(device.torch_device)
        inputs, captured_states = micro_batch.inputs, []

        def select_masked_states(_module: Any, _inputs: Any, output: Any) -> None:
            # Pass only the masked tokens to the MLM head. A hook does this without the head's
            # attribute name, which differs between architectures.
            states = output.last_hidden_state
            captured_states.append(states)
            output.last_hidden_state = gather_tokens(states, micro_batch.masked_indices)[None]

        with (
            device.enter_forward_pass(),
            restrict_last_layer(self._model.base_model, inputs, micro_batch.output_indices),
            self._model.base_model.register_forward_hook(select_masked_states),
        ):
            logits = self._model(**build_encoder_inputs(inputs, self._tokenizer)).logits[0]
        pooled_states = inputs.pool_states(captured_states[0], self._params.pooling)
        embeddings = pooled_states.unflatten(0, (view_count + MASKED_VIEW_COUNT, -1))[:view_count]
        return embeddings, F.cross_entropy(logits.float(), micro_batch.labels, reduction="sum")

    def _iterate_steps(self) -> Iterator[Step]:
        rows, batch_size = self._corpus.in_scope_rows, self._params.pretrain_batch_size
        schedule = Schedule(rows, batch_size, self._seed, _WARMUP_FRACTION, decays=True)
        return schedule.iterate_steps(self._params.pretrain_steps)

    def _save_checkpoint(self, checkpoints_directory: StoragePath, step_count: int) -> None:
        if self._runtime.process_group.rank == 0:
            content = safetensors.torch.save({"state": self.optimizer.state})
            (checkpoints_directory / step_count).commit_files({"state": content})
            checkpoints_directory.remove_children(keep=step_count)

    def _save_encoder(self, entry: StoragePath, recent_losses: Sequence[dict[str, Tensor]]) -> None:
        mean_losses = {
            name: fmean(losses[name].item() for losses in recent_losses)
            for name in recent_losses[0]
        }
        state_dict = self._model.base_model.state_dict()
        weights = {name: tensor.clone() for name, tensor in state_dict.items()}
        (entry / "encoder").commit_files(
            {
                "weights.safetensors": safetensors.torch.save(weights),
                "losses.json": json.dumps(mean_losses).encode(),
            }
        )
        (entry / "checkpoints").remove_tree()


@torch.no_grad()
def initialize_mlm_head(model: Any, tokenizer: TextTokenizer, corpus: Corpus) -> None:
    """Initialize an untrained MLM head to predict about the unigram distribution of `corpus`.

    With the default initialization, the head's gradient in MiniLM is random noise, and four times
    as large as the gradient of the contrastive loss.
    """
    base_modules = set(model.base_model.modules())
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm) and module not in base_modules:
            module.weight.fill_(0.1)
    if (bias := model.get_output_embeddings().bias) is not None:
        sequences = tokenizer.encode_texts(corpus.references, add_special_tokens=False)
        token_ids = [token_id for sequence in sequences for token_id in sequence]
        smoothed_counts = np.bincount(token_ids, minlength=len(bias)) + 0.01
        bias.copy_(torch.from_numpy(np.log(smoothed_counts / smoothed_counts.sum())))
