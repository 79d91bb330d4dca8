"""Linear layers of a batched model, whose weights have the members as their first dimension.

A layer's input is a concatenation of named blocks. The layer NAME has a weight `NAME.BLOCK` for
each block, and a bias `NAME.bias`. These keys are tensor names in saved models, and they seed the
initialization, so they must not change. A layer with a single input names its block `x`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from slutune.compute.rng import create_generator

type Weights = Mapping[str, Tensor]


def initialize_linear(
    name: str, block_widths: Mapping[str, int], output_width: int, seed: int
) -> dict[str, Tensor]:
    """Return one member's weights, sampled from the same distribution as `torch.nn.Linear`."""
    bound = sum(block_widths.values()) ** -0.5
    shapes = {f"{name}.{block}": (width, output_width) for block, width in block_widths.items()}
    shapes[f"{name}.bias"] = (1, output_width)
    return {
        key: torch.empty(shape).uniform_(-bound, bound, generator=create_generator(seed, key))
        for key, shape in shapes.items()
    }


def apply_linear(weights: Weights, name: str, **blocks: Tensor) -> Tensor:
    """Apply the layer `name` to the concatenation of `blocks`, as [members, rows, output width].

    A block has shape [members, rows, width]. At most one may have shape [rows, width], for an input
    that all members share.
    """
    outputs = weights[f"{name}.bias"]
    for block, inputs in sorted(blocks.items(), key=lambda item: item[1].dim()):
        weight = weights[f"{name}.{block}"]
        if inputs.dim() == 2:
            # One matrix multiplication, with the members' weights concatenated by column.
            flat_outputs = torch.addmm(outputs.flatten(), inputs, weight.transpose(0, 1).flatten(1))
            outputs = flat_outputs.unflatten(1, (len(weight), -1)).transpose(0, 1)
        else:
            outputs = torch.baddbmm(outputs, inputs, weight)
    return outputs
