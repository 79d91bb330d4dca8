"""Trains a cohort of DRI-GANs as one batched model, with shared batches, noise and dropout."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup
from slutune.compute.optimizer import CohortAdamW, OptimizerConfig
from slutune.compute.rng import StepRng
from slutune.compute.schedule import Step
from slutune.data.table import get_distinct_texts
from slutune.inference.predictions import Predictions
from slutune.methods.base import Task
from slutune.methods.dri_gan.embeddings import create_embedding_caches
from slutune.methods.dri_gan.features import Features, concatenate_embeddings
from slutune.methods.dri_gan.fusion import Fusion
from slutune.methods.dri_gan.losses import (
    GlobalBatch,
    LossTerms,
    MemberHyperparameters,
    compute_gan_losses,
    compute_head_losses,
    compute_saturated_fraction,
)
from slutune.methods.dri_gan.networks import (
    initialize_discriminator,
    initialize_generator,
    predict_intents,
    run_discriminator,
    run_generator,
)
from slutune.methods.dri_gan.params import DriGanParams


class DriGanLearner:
    def __init__(
        self,
        members: Sequence[DriGanParams],
        task: Task,
        device: Device,
        process_group: ProcessGroup,
    ) -> None:
        self._members = list(members)
        self._shared_params = members[0]
        self._seed = task.seed
        self._device = device
        self._process_group = process_group
        self._features = Features(self._shared_params, task, device)
        self._hyperparameters = MemberHyperparameters.from_params(members, device.torch_device)
        self.rows = self._features.epoch_rows
        self.files: Mapping[str, bytes] = {}

        configs = [
            OptimizerConfig(params.learning_rate, params.weight_decay, params.max_grad_norm)
            for params in members
        ]
        initial_weights = _initialize_networks(
            self._features.fusion, self._shared_params, len(task.intents), task.seed
        )
        self.optimizers = {
            name: CohortAdamW(weights, configs, device, process_group)
            for name, weights in initial_weights.items()
        }
        """The optimizer of each network, which holds its weights, by the name of its loss term."""

    def train(self, steps: Sequence[Step]) -> Iterator[LossTerms]:
        return map(self._train_step, steps)

    def compute_losses(self, step: Step) -> LossTerms:
        """Run the forward pass of `step`, without updating any weights."""
        features, params = self._features, self._shared_params
        rows = torch.from_numpy(step.rows).to(self._device.torch_device)
        text_indices = features.sample_text_indices(step)
        batch = GlobalBatch(features.labels[rows], text_indices >= 0, self._process_group)
        rng = StepRng(self._seed, step.number, len(rows), self._device, self._process_group)

        def apply_real_dropout(name: str, inputs: Tensor) -> Tensor:
            return rng.apply_dropout(f"real {name}", inputs, params.dropout, batch.stream_count)

        def apply_fake_dropout(name: str, inputs: Tensor) -> Tensor:
            return rng.apply_dropout(f"fake {name}", inputs, params.dropout)

        discriminator_weights = self.optimizers["discriminator"].weights
        vectors = features.vectors[text_indices[:, batch.shard_slice].flatten()]
        real_blocks = features.fusion.fuse_vectors(
            discriminator_weights, vectors, self._hyperparameters.tau, rng, batch.stream_count
        )
        real = run_discriminator(discriminator_weights, real_blocks, apply_real_dropout)
        if params.gan:
            noise = rng.sample_normal("noise", params.noise_size)
            generator_weights = self.optimizers["generator"].weights
            fake_blocks = run_generator(
                generator_weights, features.fusion, noise, apply_fake_dropout
            )
            fake = run_discriminator(discriminator_weights, fake_blocks, apply_fake_dropout)
            terms = compute_gan_losses(real, fake, batch, self._hyperparameters)
        else:
            terms = compute_head_losses(real, batch, self._hyperparameters)
        if "gram" in real_blocks:
            terms["gram_saturated"] = compute_saturated_fraction(real_blocks["gram"], batch)
        return terms

    def predict(self, texts: Sequence[str]) -> list[Predictions]:
        weights = self.optimizers["discriminator"].weights
        vectors = self._features.get_vectors(texts)
        return predict_intents(weights, self._features.fusion, vectors, self._hyperparameters.tau)

    def keep(self, members: Sequence[int]) -> None:
        self._members = [self._members[member] for member in members]
        self._hyperparameters = MemberHyperparameters.from_params(
            self._members, self._device.torch_device
        )
        for optimizer in self.optimizers.values():
            optimizer.retain_members(members)

    def state(self, member: int) -> dict[str, Tensor]:
        return {name: optimizer.state(member) for name, optimizer in self.optimizers.items()}

    def restore(self, member: int, state: Mapping[str, Tensor]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state(member, state[name])

    def export(self, member: int) -> dict[str, Tensor]:
        return self.optimizers["discriminator"].export_weights(member) | self._features.statistics

    def _train_step(self, step: Step) -> LossTerms:
        terms = self.compute_losses(step)
        # Each network uses the gradient of its own loss only. Compute both before either update.
        gradients = {
            name: torch.autograd.grad(
                terms[name].sum(), list(optimizer.weights.values()), retain_graph=True
            )
            for name, optimizer in self.optimizers.items()
        }
        for name, optimizer in self.optimizers.items():
            optimizer.step(gradients[name], step.number, step.rate)
        return {name: term.detach() for name, term in terms.items()}


def estimate_member_bytes(params: DriGanParams, task: Task) -> int:
    """Estimate the device memory of one member's weights, optimizer state and activations."""
    sample_texts = get_distinct_texts(task.table)[:1]
    _, shapes = concatenate_embeddings(
        create_embedding_caches(task), sample_texts, Device.select_best(task.precision)
    )
    return estimate_network_bytes(Fusion(params.fusion, shapes), params, len(task.intents))


def estimate_network_bytes(fusion: Fusion, params: DriGanParams, intent_count: int) -> int:
    with torch.device("meta"):
        networks = _initialize_networks(fusion, params, intent_count, seed=0)
    weight_count = sum(
        tensor.numel() for weights in networks.values() for tensor in weights.values()
    )
    input_width = sum(layer_count * width for layer_count, width in fusion.shapes)
    activation_count = params.batch_size * (6 * input_width + 40 * params.width)
    # Seven values per weight: two copies each of the weight and its gradient, Adam's two moments,
    # and the best epoch's weight.
    return 4 * (7 * weight_count + activation_count)


def _initialize_networks(
    fusion: Fusion, params: DriGanParams, intent_count: int, seed: int
) -> dict[str, dict[str, Tensor]]:
    """Return one member's initial weights, by network name."""
    networks = {"discriminator": initialize_discriminator(fusion, params, intent_count, seed)}
    if params.gan:
        networks["generator"] = initialize_generator(fusion, params, seed)
    return networks
