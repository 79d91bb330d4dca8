"""A base class for methods that consist of one torch module and one loss function."""

import random
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from slutune.compute.device import Device
from slutune.compute.optimizer import ModuleAdamW, OptimizerConfig
from slutune.compute.rng import seed_dropout
from slutune.compute.schedule import Step
from slutune.data.table import get_references, select_splits
from slutune.inference.predictions import Predictions, Predictor
from slutune.methods.base import Learner, Method, Params, Runtime, Saved, Task
from slutune.methods.noise.injection import get_row_hypotheses
from slutune.storage.stages import StageStore

_PREDICTION_BATCH_SIZE = 256


class SimpleParams(Params):
    """The training loop's and AdamW's hyperparameters. A subclass adds those of its method."""

    learning_rate: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float | None = Field(default=None, gt=0)
    """The threshold of gradient clipping. None disables it."""


@dataclass(frozen=True)
class Batch:
    """One worker's shard of a batch of labeled rows."""

    text: list[str]
    """Each row's reference transcript, or its ASR hypothesis if it has no reference."""
    asr: list[str]
    """Each row's ASR hypothesis, or its reference transcript if it has no hypothesis. For a row
    with an N-best list, it is sampled from the list in each step."""
    intent: Tensor
    """Each row's class index, with shape [rows], on the network's device."""


class SimpleMethod[P: SimpleParams](Method[P]):
    """A method that is trained with AdamW, in cohorts of one trial.

    A subclass sets `params`, and implements `network` and `loss`.
    """

    @abstractmethod
    def network(self, params: P, intents: int) -> nn.Module:
        """Create a module that maps a list of texts to logits of shape [texts, `intents`]."""

    @abstractmethod
    def loss(self, network: nn.Module, params: P, batch: Batch) -> Tensor:
        """Return the mean loss over the rows of `batch`, as a scalar."""

    def member_bytes(self, params: P, task: Task) -> int:
        weights = self.network(params, len(task.intents)).parameters()
        # Five fp32 values per weight: itself, its gradient, two moments and the best epoch's copy.
        return 4 * 5 * sum(weight.numel() for weight in weights)

    def learner(self, members: Sequence[P], task: Task, runtime: Runtime) -> Learner:
        [params] = members
        return _SimpleLearner(self, params, task, runtime)

    def predictor(self, saved: Saved[P], device: Device, stages: StageStore | None) -> Predictor:
        network = self.network(saved.params, len(saved.intents))
        network.load_state_dict(saved.weights)
        return _SimplePredictor(network.to(device.torch_device).eval(), len(saved.intents))


@dataclass(frozen=True)
class _SimplePredictor:
    network: nn.Module
    """In evaluation mode."""
    intent_count: int

    @torch.no_grad()
    def predict(self, texts: Sequence[str]) -> Predictions:
        logits = np.empty((len(texts), self.intent_count), np.float32)
        for start in range(0, len(texts), _PREDICTION_BATCH_SIZE):
            rows = slice(start, start + _PREDICTION_BATCH_SIZE)
            logits[rows] = self.network(list(texts[rows])).float().cpu().numpy()
        return Predictions(logits)


class _SimpleLearner[P: SimpleParams]:
    def __init__(self, method: SimpleMethod[P], params: P, task: Task, runtime: Runtime) -> None:
        self._method = method
        self._params = params
        self._task = task
        self._torch_device = runtime.device.torch_device
        self._process_group = runtime.process_group

        train_rows = select_splits(task.table, "train")
        self._references = get_references(train_rows)
        self._row_hypotheses = get_row_hypotheses(train_rows)
        self._labels = task.intent_numbers(train_rows)
        self.rows = np.flatnonzero(self._labels >= 0)
        self.files: Mapping[str, bytes] = {}

        torch.manual_seed(task.seed)
        self._network = method.network(params, len(task.intents)).to(self._torch_device)
        config = OptimizerConfig(params.learning_rate, params.weight_decay, params.max_grad_norm)
        self._optimizer = ModuleAdamW(
            self._network, self._network, config, params.learning_rate, self._process_group
        )

    def train(self, steps: Sequence[Step]) -> Iterator[dict[str, Tensor]]:
        self._network.train()
        return map(self._train_step, steps)

    def predict(self, texts: Sequence[str]) -> list[Predictions]:
        return [_SimplePredictor(self._network.eval(), len(self._task.intents)).predict(texts)]

    def keep(self, members: Sequence[int]) -> None:
        raise AssertionError("keep() must not be called on a cohort with one member")

    def state(self, member: int) -> dict[str, Tensor]:
        return {"": self._optimizer.state, **dict(self._network.named_buffers())}

    def restore(self, member: int, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state(member).items():
            tensor.copy_(state[name])

    def export(self, member: int) -> dict[str, Tensor]:
        tensors = self._network.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}

    def _train_step(self, step: Step) -> dict[str, Tensor]:
        shard_rows = step.rows[self._process_group.get_shard_slice(len(step.rows))]
        total_loss = torch.zeros(1, device=self._torch_device)
        if len(shard_rows):
            seed_dropout(self._task.seed, step.number, self._process_group.rank)
            references = self._references.take(shard_rows).to_pylist()
            batch = Batch(
                text=references,
                asr=[
                    random.Random(f"{self._task.seed} {step.number} {row}").choice(
                        self._row_hypotheses[row] or [reference]
                    )
                    for row, reference in zip(shard_rows.tolist(), references, strict=True)
                ],
                intent=torch.from_numpy(self._labels[shard_rows]).to(self._torch_device),
            )
            mean_loss = self._method.loss(self._network, self._params, batch)
            shard_loss = mean_loss * len(shard_rows) / len(step.rows)
            shard_loss.backward()
            total_loss += shard_loss.detach()
        self._optimizer.step(step.number, step.rate)
        return {"total": self._process_group.all_reduce_sum(total_loss)}
