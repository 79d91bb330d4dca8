"""LLMEmbed's fusion of several encoders' vectors into the representation Ψ (eqs. 9 to 11).

The first encoder is the primary one. Ψ has two blocks: `gram`, which depends on a member's τ and
projections, and `pooled`, which is the same for all members.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from slutune.compute.rng import StepRng
from slutune.methods.dri_gan.layers import Weights, apply_linear, initialize_linear
from slutune.methods.dri_gan.params import FusionForm

type FusedBlocks = dict[str, Tensor]

_PROJECTION_DROPOUT = 0.5  # the value in LLMEmbed


class _GramMatrix(torch.autograd.Function):
    """E Eᵀ, with a backward pass that uses its symmetry.

    Autograd's default backward pass takes a quarter of a training step on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return matrix @ matrix.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.mT) @ ctx.saved_tensors[0]


@dataclass(frozen=True)
class Fusion:
    """The fusion of `vectors`, which concatenate all encoders' layers as [rows, total width]."""

    form: FusionForm
    shapes: Sequence[tuple[int, int]]
    """Each encoder's (layer count, width)."""

    @property
    def block_widths(self) -> dict[str, int]:
        """The width of each block of Ψ."""
        pooled_width = sum(width for _, width in self._pooled_shapes)
        if self.form == "concatenation":
            return {"pooled": pooled_width}
        layer_count = sum(count for count, _ in self.shapes)
        return {"gram": layer_count**2, "pooled": pooled_width}

    def compute_statistics(self, vectors: Tensor) -> dict[str, Tensor]:
        """Return the mean and standard deviation of each column of the training `vectors`.

        The keys are tensor names in saved models.
        """
        if self.form == "cooccurrence":
            return {}
        std, mean = torch.std_mean(vectors, dim=0, correction=0)
        return {"mean": mean, "spread": torch.where(std > 1e-6, std, 1)}

    def standardize_vectors(self, vectors: Tensor, statistics: Weights) -> Tensor:
        if self.form == "cooccurrence":
            return vectors
        return (vectors - statistics["mean"]).div_(statistics["spread"])

    def initialize_weights(self, seed: int) -> dict[str, Tensor]:
        """Return one member's projection weights."""
        weights: dict[str, Tensor] = {}
        for name, width in self._projection_widths.items():
            weights |= initialize_linear(name, {"x": width}, self._common_width, seed)
        return weights

    def fuse_vectors(
        self,
        weights: Weights,
        vectors: Tensor,
        tau: Tensor,
        rng: StepRng | None,
        stream_count: int = 1,
    ) -> FusedBlocks:
        """Return Ψ for standardized `vectors`. `tau` has shape [members].

        `rng` is None during inference, which disables dropout.
        """
        parts = vectors.split([count * width for count, width in self.shapes], dim=1)
        stacks = [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]
        pooled = torch.cat([stack.mean(1) for stack in stacks[: len(self._pooled_shapes)]], dim=1)
        if self.form == "concatenation":
            return {"pooled": pooled}

        projection_widths = self._projection_widths
        matrix_rows = []
        for index, vector in enumerate(layer for stack in stacks for layer in stack.unbind(1)):
            if (name := f"projection{index}") in projection_widths:
                vector = apply_linear(weights, name, x=vector).relu()
                if rng and self.form == "cooccurrence":
                    vector = rng.apply_dropout(name, vector, _PROJECTION_DROPOUT, stream_count)
            matrix_rows.append(vector.expand(len(tau), -1, -1).transpose(0, 1))
        # E of eq. 10 has shape [rows, members, layers, width], to match `apply_linear`'s strides.
        gram = _GramMatrix.apply(torch.stack(matrix_rows, dim=2)).transpose(0, 1).float()
        if self.form == "standardised":
            # Use cosine similarities, because unnormalized dot products saturate the tanh.
            scale = (gram.diagonal(dim1=2, dim2=3) + 1e-6).rsqrt()
            gram = gram * scale[..., :, None] * scale[..., None, :]
        gram = torch.tanh(2 * tau[:, None, None] * gram.flatten(2))  # eq. 11
        return {"gram": gram.to(vectors.dtype), "pooled": pooled}

    @property
    def _pooled_shapes(self) -> Sequence[tuple[int, int]]:
        return self.shapes[:1] if self.form == "cooccurrence" else self.shapes

    @property
    def _common_width(self) -> int:
        """The width of the rows of E."""
        return min(width for _, width in self.shapes[1:] or self.shapes)

    @property
    def _projection_widths(self) -> dict[str, int]:
        """The input width of each projection, by layer name.

        The primary encoder's layers are projected, and so is any layer wider than a row of E.
        """
        if self.form == "concatenation":
            return {}
        widths = [width for count, width in self.shapes for _ in range(count)]
        return {
            f"projection{index}": width
            for index, width in enumerate(widths)
            if index < self.shapes[0][0] or width != self._common_width
        }
