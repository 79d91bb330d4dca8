"""The generator and the discriminator: GAN-BERT's multilayer perceptrons with two hidden layers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from slutune.inference.predictions import Predictions
from slutune.methods.dri_gan.fusion import FusedBlocks, Fusion
from slutune.methods.dri_gan.layers import Weights, apply_linear, initialize_linear
from slutune.methods.dri_gan.params import DriGanParams

type DropoutFunction = Callable[[str, Tensor], Tensor]
"""Maps a layer name, which seeds the mask, and activations to the activations after dropout."""

_NEGATIVE_SLOPE = 0.2
_PREDICTION_BATCH_SIZE = 1024


@dataclass(frozen=True)
class DiscriminatorOutput:
    features: Tensor
    """The last hidden layer before dropout, with shape [members, rows, width]."""
    logits: Tensor
    """Shape [members, rows, intents + 1]. The last class is "fake"."""


def initialize_discriminator(
    fusion: Fusion, params: DriGanParams, intent_count: int, seed: int
) -> dict[str, Tensor]:
    """Return one member's weights, including the fusion's projections, which use the same loss."""
    return (
        fusion.initialize_weights(seed)
        | initialize_linear("hidden1", fusion.block_widths, params.width, seed)
        | initialize_linear("hidden2", {"x": params.width}, params.width, seed)
        | initialize_linear("classes", {"x": params.width}, intent_count + 1, seed)
    )


def initialize_generator(fusion: Fusion, params: DriGanParams, seed: int) -> dict[str, Tensor]:
    """Return one member's weights, with one output layer for each block of Ψ."""
    weights = initialize_linear("noise1", {"x": params.noise_size}, params.width, seed)
    weights |= initialize_linear("noise2", {"x": params.width}, params.width, seed)
    for block, width in fusion.block_widths.items():
        weights |= initialize_linear(block, {"x": params.width}, width, seed)
    return weights


def run_discriminator(
    weights: Weights, blocks: FusedBlocks, apply_dropout: DropoutFunction
) -> DiscriminatorOutput:
    inputs = {name: apply_dropout(name, block) for name, block in blocks.items()}
    hidden = F.leaky_relu(apply_linear(weights, "hidden1", **inputs), _NEGATIVE_SLOPE)
    hidden = apply_dropout("hidden1", hidden)
    features = F.leaky_relu(apply_linear(weights, "hidden2", x=hidden), _NEGATIVE_SLOPE)
    logits = apply_linear(weights, "classes", x=apply_dropout("hidden2", features))
    return DiscriminatorOutput(features, logits.float())


def run_generator(
    weights: Weights, fusion: Fusion, noise: Tensor, apply_dropout: DropoutFunction
) -> FusedBlocks:
    """Map `noise` of shape [rows, noise_size] to fake samples of Ψ."""
    hidden = noise
    for name in ("noise1", "noise2"):
        hidden = F.leaky_relu(apply_linear(weights, name, x=hidden), _NEGATIVE_SLOPE)
        hidden = apply_dropout(name, hidden)
    return {block: apply_linear(weights, block, x=hidden) for block in fusion.block_widths}


@torch.no_grad()
def predict_intents(
    weights: Weights, fusion: Fusion, vectors: Tensor, tau: Tensor
) -> list[Predictions]:
    """Return each member's predictions for standardized `vectors`, without the fake class."""
    logits = []
    for batch in vectors.split(_PREDICTION_BATCH_SIZE):
        blocks = fusion.fuse_vectors(weights, batch, tau, rng=None)
        logits.append(run_discriminator(weights, blocks, lambda _, inputs: inputs).logits)
    return list(map(Predictions, torch.cat(logits, dim=1)[..., :-1].cpu().numpy()))
