"""AdamW on flattened weights, which need one fused update, one all-reduce and one saved tensor.

A state tensor has shape [3, weights]: the fp32 weights, then Adam's first and second moments.
Checkpoints store it unchanged, so they depend on the order of the parameters.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from slutune.compute.device import Device
from slutune.compute.distributed import ProcessGroup


@dataclass(frozen=True)
class OptimizerConfig:
    learning_rate: float
    """The peak learning rate, which the schedule scales."""
    weight_decay: float
    max_grad_norm: float | None
    """The threshold of gradient clipping. None disables it."""
    betas: tuple[float, float] = (0.9, 0.999)


class CohortAdamW:
    """The weights and optimizer state of a batched network, with one config per member.

    `weights` holds the copies that the forward pass uses. Each has the members as its first
    dimension, and the device's dtype.
    """

    def __init__(
        self,
        initial_weights: Mapping[str, Tensor],
        configs: Sequence[OptimizerConfig],
        device: Device,
        process_group: ProcessGroup,
    ) -> None:
        self._shapes = {name: tensor.shape for name, tensor in initial_weights.items()}
        self._configs = list(configs)
        self._device = device
        self._process_group = process_group
        flat_weights = torch.cat([tensor.flatten() for tensor in initial_weights.values()])
        self._states = torch.zeros(len(configs), 3, len(flat_weights), device=device.torch_device)
        self._states[:, 0] = flat_weights.to(device.torch_device)
        self._allocate_buffers()

    def step(self, gradients: Sequence[Tensor], number: int, rate: float) -> None:
        """Sum `gradients`, one per entry of `weights`, over all workers and update every member.

        `number` and `rate` are the fields of `Step`.
        """
        buffers = self._unflatten_weights(self._gradients).values()
        for buffer, gradient in zip(buffers, gradients, strict=True):
            buffer.copy_(gradient)
        self._process_group.all_reduce_sum(self._gradients)
        members = zip(self._configs, self._states, self._gradients, strict=True)
        for config, state, gradient in members:
            clip_divisor = _compute_clip_divisor(gradient, config)
            _apply_adamw(state, gradient, clip_divisor, number, config.learning_rate * rate, config)
        self._sync_weights()

    def retain_members(self, members: Sequence[int]) -> None:
        """Remove all members except those at these indices."""
        self._configs = [self._configs[member] for member in members]
        self._states = self._states[list(members)]
        self._allocate_buffers()

    def state(self, member: int) -> Tensor:
        """Return a view of the member's state tensor."""
        return self._states[member]

    def load_state(self, member: int, state: Tensor) -> None:
        self._states[member] = state
        self._sync_weights()

    def export_weights(self, member: int) -> dict[str, Tensor]:
        """Return a copy of the member's fp32 weights on the CPU."""
        weights = self._unflatten_weights(self._states[:, 0])
        return {name: tensor[member].to("cpu", copy=True) for name, tensor in weights.items()}

    def _allocate_buffers(self) -> None:
        self._gradients = self._states.new_zeros(self._states[:, 0].shape)
        self.weights = {
            name: tensor.new_empty(tensor.shape, dtype=self._device.dtype, requires_grad=True)
            for name, tensor in self._unflatten_weights(self._gradients).items()
        }
        self._sync_weights()

    @torch.no_grad()
    def _sync_weights(self) -> None:
        """Copy the fp32 weights of the state into `weights`."""
        for name, tensor in self._unflatten_weights(self._states[:, 0]).items():
            self.weights[name].copy_(tensor)

    def _unflatten_weights(self, flat_weights: Tensor) -> dict[str, Tensor]:
        """Split [members, weights] into one view of shape [members, *shape] per name."""
        parts = flat_weights.split([shape.numel() for shape in self._shapes.values()], dim=1)
        return {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }


class ModuleAdamW:
    """AdamW for a `torch.nn.Module`, whose weights and gradients become views of flat tensors.

    The submodule `backbone` uses `config.learning_rate`, and all other parameters use
    `head_learning_rate`. A parameter whose `requires_grad` is false is not updated or decayed.
    """

    def __init__(
        self,
        module: nn.Module,
        backbone: nn.Module,
        config: OptimizerConfig,
        head_learning_rate: float,
        process_group: ProcessGroup,
    ) -> None:
        self._config = config
        self._process_group = process_group
        weights = list(dict.fromkeys([*backbone.parameters(), *module.parameters()]))
        sizes = [weight.numel() for weight in weights]
        backbone_count = len(list(backbone.parameters()))
        self._weights = weights
        self._peak_rates = [
            config.learning_rate if index < backbone_count else head_learning_rate
            for index in range(len(weights))
        ]
        self._offsets = [0, *accumulate(sizes)]
        self.state = weights[0].new_zeros(3, sum(sizes))
        self._gradient = weights[0].new_zeros(sum(sizes))
        views = zip(weights, self.state[0].split(sizes), self._gradient.split(sizes), strict=True)
        for weight, weight_view, gradient_view in views:
            weight.data = weight_view.view_as(weight).copy_(weight.data)
            weight.grad = gradient_view.view_as(weight)

    def step(self, number: int, rate: float) -> None:
        """Sum the accumulated gradient over all workers, apply it, and reset it to zero.

        `number` and `rate` are the fields of `Step`.
        """
        self._process_group.all_reduce_sum(self._gradient)
        clip_divisor = _compute_clip_divisor(self._gradient, self._config)
        for group_slice, peak_rate in self._iterate_parameter_groups():
            state, gradient = self.state[:, group_slice], self._gradient[group_slice]
            _apply_adamw(state, gradient, clip_divisor, number, peak_rate * rate, self._config)
        self._gradient.zero_()

    def load_state(self, state: Tensor) -> None:
        self.state.copy_(state)

    def _iterate_parameter_groups(self) -> Iterator[tuple[slice, float]]:
        """Yield each contiguous slice of trainable weights that has one peak learning rate.

        `requires_grad` is read at every step, because a method may change it during training.
        """
        keys = zip(
            self._peak_rates, (weight.requires_grad for weight in self._weights), strict=True
        )
        stop = 0
        for (peak_rate, is_trainable), group in groupby(keys):
            start, stop = stop, stop + len(list(group))
            if is_trainable:
                yield slice(self._offsets[start], self._offsets[stop]), peak_rate


def _compute_clip_divisor(gradient: Tensor, config: OptimizerConfig) -> Tensor | None:
    """Return the divisor that clips `gradient`. The fused update applies it with no extra pass."""
    if config.max_grad_norm is None:
        return None
    return ((gradient.dot(gradient).sqrt() + 1e-6) / config.max_grad_norm).clamp(min=1)


def _apply_adamw(
    state: Tensor,
    gradient: Tensor,
    clip_divisor: Tensor | None,
    step_number: int,
    learning_rate: float,
    config: OptimizerConfig,
) -> None:
    weights, first_moment, second_moment = state
    completed_steps = torch.full((), float(step_number), device=state.device)
    adamw(
        params=[weights],
        grads=[gradient],
        exp_avgs=[first_moment],
        exp_avg_sqs=[second_moment],
        max_exp_avg_sqs=[],
        state_steps=[completed_steps],
        fused=True,
        grad_scale=clip_divisor,
        lr=learning_rate,
        weight_decay=config.weight_decay,
        beta1=config.betas[0],
        beta2=config.betas[1],
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )
