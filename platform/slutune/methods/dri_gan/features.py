"""A task's embeddings and labels, resident on the device."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slutune.compute.device import Device
from slutune.compute.schedule import Step
from slutune.data.table import select_splits
from slutune.methods.base import Task
from slutune.methods.dri_gan.embeddings import EmbeddingCache, create_embedding_caches
from slutune.methods.dri_gan.fusion import Fusion
from slutune.methods.dri_gan.losses import UNLABELED
from slutune.methods.dri_gan.params import DriGanParams
from slutune.methods.dri_gan.streams import build_streams, list_embedded_texts


def concatenate_embeddings(
    caches: Sequence[EmbeddingCache], texts: Sequence[str], device: Device
) -> tuple[Tensor, list[tuple[int, int]]]:
    """Return the vectors of all encoders' layers as [texts, total width], on the CPU.

    The second result is each encoder's (layer count, width).
    """
    embeddings = [torch.from_numpy(cache.get_vectors(texts, device)) for cache in caches]
    shapes = [(vectors.shape[1], vectors.shape[2]) for vectors in embeddings]
    return torch.cat([vectors.flatten(1) for vectors in embeddings], dim=1), shapes


class Features:
    """The standardized vectors of a task's texts, and the train split's indices into them."""

    def __init__(self, params: DriGanParams, task: Task, device: Device) -> None:
        streams = build_streams(params, task)
        texts = list_embedded_texts(task, streams)
        train_rows = select_splits(task.table, "train")
        self._seed = task.seed
        self._index_by_text = {text: index for index, text in enumerate(texts)}
        self._torch_device = device.torch_device

        # The rows of all streams are concatenated, each with the indices of its texts, or with -1.
        row_indices = [
            [self._index_by_text[text] for text in row_texts] or [-1]
            for stream in streams
            for row_texts in stream
        ]
        self._text_indices = text_indices = np.fromiter(chain.from_iterable(row_indices), np.int64)
        self._counts = np.array(list(map(len, row_indices))).reshape(len(streams), -1)
        self._offsets = self._counts.cumsum().reshape(self._counts.shape) - self._counts
        labels = task.intent_numbers(train_rows)
        has_text = text_indices[self._offsets].max(0) >= 0
        self.epoch_rows = _build_epoch_rows(has_text, labels != UNLABELED)
        self.labels = torch.from_numpy(labels).to(device.torch_device)

        vectors, shapes = concatenate_embeddings(create_embedding_caches(task), texts, device)
        self.fusion = Fusion(params.fusion, shapes)
        train_text_indices = torch.from_numpy(np.unique(text_indices[text_indices >= 0]))
        self.statistics = self.fusion.compute_statistics(vectors[train_text_indices])
        vectors = self.fusion.standardize_vectors(vectors, self.statistics)
        self.vectors = vectors.to(device.torch_device, device.dtype)

    def sample_text_indices(self, step: Step) -> Tensor:
        """Return indices into `vectors` as [streams, batch rows]. -1 marks a missing text.

        A row with several texts in a stream gets one of them, uniformly at random.
        """
        rng = np.random.default_rng([self._seed, step.epoch, step.number])
        positions = self._offsets[:, step.rows] + rng.integers(self._counts[:, step.rows])
        return torch.from_numpy(self._text_indices[positions]).to(self._torch_device)

    def get_vectors(self, texts: Sequence[str]) -> Tensor:
        """Return the vectors of `texts`, all of which must occur in the task's table."""
        indices = torch.tensor([self._index_by_text[text] for text in texts], dtype=torch.int64)
        return self.vectors[indices.to(self._torch_device)]


def _build_epoch_rows(
    has_text: NDArray[np.bool_], has_label: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return the row indices of one epoch. As in GAN-BERT, scarce labeled rows are oversampled."""
    labeled_rows = np.flatnonzero(has_text & has_label)
    repeat_count = max(1, int(math.log2(has_text.sum() // max(1, len(labeled_rows)))))
    return np.concatenate([np.flatnonzero(has_text), *[labeled_rows] * (repeat_count - 1)])
