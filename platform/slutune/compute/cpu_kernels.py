"""Faster CPU implementations of the torch functions that transformer modules call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slutune.compute.dropout import DropoutMaskCache

VECTOR_WIDTH = 32
"""The number of bf16 values in an AVX-512 register. Softmax is several times slower if the last
dimension is not a multiple of it."""
_BATCH_SIZE_HINT = 1024  # the number of input rows for which oneDNN chooses a weight layout


class CpuKernelMode(TorchFunctionMode):
    """Overrides of dropout, layer norm and attention. Create one instance per forward pass."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._mask_cache = DropoutMaskCache()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and kwargs["p"]:
            return self._mask_cache.apply_dropout(args[0], kwargs["p"])
        if func is F.layer_norm:
            # Autocast would return fp32 and then cast the output once per consuming operation.
            return func(*args, **kwargs).to(self._dtype)
        is_attention = func is F.scaled_dot_product_attention
        if is_attention and len(args) == 3 and _is_supported_attention(kwargs):
            return self._compute_attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        scale: float | None = None,
        **_: bool,
    ) -> Tensor:
        """Compute unfused attention. On 10 tokens, torch's fused kernel takes 4 times as long."""
        scores = query @ key.mT
        scale = scale or query.shape[-1] ** -0.5
        if attn_mask is None:
            weights = _compute_softmax(scores.mul_(scale))
        else:
            weights = _compute_softmax(attn_mask.to(scores.dtype).add(scores, alpha=scale))
        if dropout_p:
            weights = self._mask_cache.apply_dropout(weights, dropout_p)
        return weights @ value


def prepack_linear_layers(model: nn.Module) -> None:
    """Replace the bf16 linear layers of `model` with inference-only layers, in place.

    They store their weights in oneDNN's layout, to which torch otherwise converts on every call.
    """
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, _PrepackedLinear(layer))


class _PrepackedLinear(nn.Module):
    """A linear layer on private oneDNN operators, for which torch has no public equivalent."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")


def _is_supported_attention(kwargs: dict[str, Any]) -> bool:
    mask = kwargs.get("attn_mask")
    is_additive = mask is None or mask.is_floating_point()
    return is_additive and not kwargs.get("is_causal") and not kwargs.get("enable_gqa")


def _compute_softmax(scores: Tensor) -> Tensor:
    """Compute softmax over the last dimension, padded to whole registers if necessary."""
    width = scores.shape[-1]
    if width % VECTOR_WIDTH == 0:
        return scores.softmax(-1)
    padded_scores = F.pad(scores, (0, -width % (VECTOR_WIDTH // 2)), value=-torch.inf).float()
    return padded_scores.softmax(-1).to(scores.dtype)[..., :width]
