"""DRI-GAN from `torch.nn`: one configuration, autocast, fused AdamW, features on the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slutune.compute.device import Device
from slutune.compute.schedule import Step
from slutune.data.arrays import find_indices
from slutune.data.table import get_distinct_texts, select_splits
from slutune.methods.base import Task
from slutune.methods.dri_gan.embeddings import create_embedding_caches
from slutune.methods.dri_gan.features import concatenate_embeddings
from slutune.methods.dri_gan.params import DriGanParams
from stock.compilation import CompileBackend, get_compile_arguments


@dataclass(frozen=True)
class EmbeddedData:
    """Standardized embeddings of shape [2, rows, total width]: hypotheses, then references."""

    train_vectors: Tensor
    train_labels: Tensor
    dev_vectors: Tensor
    dev_labels: Tensor
    encoder_shapes: Sequence[tuple[int, int]]
    """The layer count and the width of each encoder."""
    intent_count: int

    @classmethod
    def from_task(cls, task: Task, device: Device) -> Self:
        texts = get_distinct_texts(task.table)
        vectors, shapes = concatenate_embeddings(create_embedding_caches(task), texts, device)
        train_table, dev_table = (select_splits(task.table, split) for split in ("train", "dev"))
        train_indices, dev_indices = (
            torch.stack(
                [torch.tensor(find_indices(table[name], texts)) for name in ("asr", "text")]
            )
            for table in (train_table, dev_table)
        )
        std, mean = torch.std_mean(vectors[train_indices.unique()], dim=0, correction=0)
        vectors = ((vectors - mean) / torch.where(std > 1e-6, std, 1)).to(device.dtype)
        return cls(
            train_vectors=vectors[train_indices],
            train_labels=torch.tensor(task.intent_numbers(train_table)),
            dev_vectors=vectors[dev_indices],
            dev_labels=torch.tensor(task.intent_numbers(dev_table)),
            encoder_shapes=shapes,
            intent_count=len(task.intents),
        )


class Fusion(nn.Module):
    """The fusion layer for `params.fusion: standardised`."""

    def __init__(self, encoder_shapes: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.widths = [width for layer_count, width in encoder_shapes for _ in range(layer_count)]
        self.primary_layer_count = encoder_shapes[0][0]
        common_width = min(width for _, width in encoder_shapes[1:])
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(width, common_width), nn.ReLU(inplace=True))
            if index < self.primary_layer_count or width != common_width
            else nn.Identity()
            for index, width in enumerate(self.widths)
        )
        self.output_size = len(self.widths) ** 2 + sum(width for _, width in encoder_shapes)

    def forward(self, vectors: Tensor, tau: float) -> Tensor:
        layers, primary_count = vectors.split(self.widths, dim=1), self.primary_layer_count
        pairs = zip(self.projections, layers, strict=True)
        projected = torch.stack([projection(layer) for projection, layer in pairs], dim=1)
        gram = (projected @ projected.mT).float()
        inverse_norms = (gram.diagonal(dim1=1, dim2=2) + 1e-6).rsqrt()
        cosines = (gram * inverse_norms[:, :, None] * inverse_norms[:, None]).flatten(1)
        pooled = torch.stack(layers[:primary_count]).mean(0), *layers[primary_count:]
        return torch.cat([torch.tanh(2 * tau * cosines).to(projected.dtype), *pooled], dim=1)


class Discriminator(nn.Module):
    def __init__(self, input_size: int, params: DriGanParams, intent_count: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(params.dropout)
        self.hidden1 = nn.Linear(input_size, params.width)
        self.hidden2 = nn.Linear(params.width, params.width)
        self.classifier = nn.Linear(params.width, intent_count + 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last hidden layer's features, and logits whose last class is "fake"."""
        hidden = F.leaky_relu_(self.hidden1(self.dropout(inputs)), 0.2)
        features = F.leaky_relu_(self.hidden2(self.dropout(hidden)), 0.2)
        return features.float(), self.classifier(self.dropout(features)).float()


class Trainer:
    """Trains one configuration, eagerly if `compile_backend` is None."""

    def __init__(
        self,
        params: DriGanParams,
        data: EmbeddedData,
        device: Device,
        *,
        compile_backend: CompileBackend | None = None,
    ) -> None:
        self.params, self._device, self._is_compiled = params, device, compile_backend is not None
        self._train_vectors = data.train_vectors.to(device.torch_device)
        self._train_labels = data.train_labels.to(device.torch_device)
        self._dev_vectors = data.dev_vectors[0].to(device.torch_device)
        self._dev_labels = data.dev_labels.to(device.torch_device)
        self.row_count = len(self._train_labels)
        self.fusion = Fusion(data.encoder_shapes)
        self.discriminator = Discriminator(self.fusion.output_size, params, data.intent_count)
        self.generator = nn.Sequential()
        for input_size in (params.noise_size, params.width):
            layers = nn.Linear(input_size, params.width), nn.LeakyReLU(0.2, inplace=True)
            self.generator.extend([*layers, nn.Dropout(params.dropout)])
        self.generator.append(nn.Linear(params.width, self.fusion.output_size))
        self.model = nn.ModuleList([self.fusion, self.discriminator, self.generator])
        self.model.to(device.torch_device)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), weight_decay=params.weight_decay, fused=True
        )
        self._loss_function = (
            torch.compile(self._compute_losses, **get_compile_arguments(device, compile_backend))
            if compile_backend
            else self._compute_losses
        )

    def train_step(self, step: Step, noise: Tensor | None = None) -> dict[str, Tensor]:
        torch_device = self._device.torch_device
        rows = torch.from_numpy(step.rows).to(torch_device, non_blocking=True)
        if noise is None:
            noise = torch.randn(len(rows), self.params.noise_size, device=torch_device)
        with self._device.autocast():
            vectors = self._train_vectors[:, rows].flatten(0, 1)
            losses = self._loss_function(vectors, self._train_labels[rows], noise)
        if self._is_compiled:
            (losses["discriminator"] + losses["generator"]).backward()
        else:
            discriminator_weights = [*self.fusion.parameters(), *self.discriminator.parameters()]
            losses["discriminator"].backward(inputs=discriminator_weights, retain_graph=True)
            losses["generator"].backward(inputs=list(self.generator.parameters()))
        self._optimizer.param_groups[0]["lr"] = self.params.learning_rate * step.rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return losses

    @torch.inference_mode()
    def compute_dev_accuracy(self) -> float:
        self.model.eval()
        with self._device.autocast():
            _, logits = self.discriminator(self.fusion(self._dev_vectors, self.params.tau))
        self.model.train()
        return (logits[:, :-1].argmax(-1) == self._dev_labels).float().mean().item()

    def get_weights(self) -> Mapping[str, Tensor]:
        """Return the weights that prediction needs, which exclude the generator's."""
        return self.model[:2].state_dict()

    def _compute_losses(self, vectors: Tensor, labels: Tensor, noise: Tensor) -> dict[str, Tensor]:
        params = self.params
        features, logits = self.discriminator(self.fusion(vectors, params.tau))
        features, logits = features.unflatten(0, (2, -1)), logits.unflatten(0, (2, -1))
        generated = self.generator(noise)
        if self._is_compiled:
            # A compiled graph has a single backward pass, so each loss needs its own forward pass
            # of the discriminator on the generated inputs.
            frozen_weights = {
                name: weight.detach() for name, weight in self.discriminator.named_parameters()
            }
            fake_features, fake_logits = self.discriminator(generated.detach())
            generator_features, generator_logits = torch.func.functional_call(
                self.discriminator, frozen_weights, generated
            )
        else:
            fake_features, fake_logits = self.discriminator(generated)
            generator_features, generator_logits = fake_features, fake_logits

        cross_entropies = [F.cross_entropy(stream[:, :-1], labels) for stream in logits]
        supervised_loss = _mix_streams(cross_entropies, params.alpha)
        real_losses = F.softplus(-_compute_real_log_odds(logits)).mean(1).unbind()
        real_loss = _mix_streams(real_losses, params.alpha)
        unsupervised_loss = real_loss + F.softplus(_compute_real_log_odds(fake_logits)).mean()
        anchor, positive, negative = (
            F.normalize(stream, dim=-1) for stream in (*features, fake_features)
        )
        triplet_loss = F.relu((anchor * (negative - positive)).sum(-1) + params.margin).mean()
        gan_loss = supervised_loss + params.unsupervised_weight * unsupervised_loss
        mean_differences = features.detach().mean(1) - generator_features.mean(0)
        matching_loss = _mix_streams(mean_differences.square().mean(1).unbind(), params.beta)
        adversarial_loss = F.softplus(-_compute_real_log_odds(generator_logits)).mean()
        return {
            "discriminator": params.lambda_ * triplet_loss + (1 - params.lambda_) * gan_loss,
            "generator": matching_loss + adversarial_loss,
        }


def _compute_real_log_odds(logits: Tensor) -> Tensor:
    return logits[..., :-1].logsumexp(-1) - logits[..., -1]


def _mix_streams(losses: Sequence[Tensor], hypothesis_weight: float) -> Tensor:
    """Return the weighted mean of the losses on the hypotheses and on the references."""
    return hypothesis_weight * losses[0] + (1 - hypothesis_weight) * losses[1]
