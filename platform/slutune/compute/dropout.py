"""Fast dropout masks. Torch's own masks take one seventh of a training step on a CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MIN_BUFFER_SIZE = 2**14  # so that a small mask also has many possible offsets


def sample_dropout_mask(
    shape: Sequence[int], rate: float, like: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Return a mask whose elements are 0 with probability `rate`, and otherwise 1 / (1 − rate).

    The mask has the dtype and device of `like`. One random 64-bit integer provides four elements.
    """
    element_count = math.prod(shape)
    random_bits = torch.empty((element_count + 3) // 4, dtype=torch.int64, device=like.device)
    random_bits.random_(-(2**63), None, generator=generator)
    uniform = random_bits.view(torch.int16)[:element_count].view(*shape)
    threshold = min(round(rate * 2**16), 2**16 - 1) - 2**15
    mask = torch.empty_like(uniform, dtype=like.dtype)
    torch.ge(uniform, threshold, out=mask)
    return mask.div_(1 - rate)


class DropoutMaskCache:
    """The dropout masks of one forward pass, as slices at random offsets of one random buffer.

    The elements of a mask are independent. Two masks share elements, but at unrelated indices.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[float, torch.dtype], Tensor] = {}

    def apply_dropout(self, inputs: Tensor, rate: float) -> Tensor:
        element_count = inputs.numel()
        key = (rate, inputs.dtype)
        buffer = self._buffers.get(key)
        if buffer is None or len(buffer) < 1.25 * element_count:
            buffer_size = max(math.ceil(1.5 * element_count), _MIN_BUFFER_SIZE)
            buffer = self._buffers[key] = sample_dropout_mask([buffer_size], rate, inputs)
        offset = int(torch.randint(len(buffer) - element_count + 1, ()))
        return inputs * buffer[offset : offset + element_count].view(inputs.shape)
