"""Inference with a saved DRI-GAN: the frozen encoders, the fusion and the discriminator."""

from collections.abc import Sequence

import torch

from slutune.compute.device import Device
from slutune.inference.predictions import Predictions
from slutune.methods.base import Saved
from slutune.methods.dri_gan.embeddings import EmbeddingCache
from slutune.methods.dri_gan.features import concatenate_embeddings
from slutune.methods.dri_gan.fusion import Fusion
from slutune.methods.dri_gan.networks import predict_intents
from slutune.methods.dri_gan.params import DriGanParams
from slutune.storage.stages import StageStore


class DriGanPredictor:
    def __init__(
        self, saved: Saved[DriGanParams], device: Device, stages: StageStore | None
    ) -> None:
        self._saved = saved
        self._device = device
        self._caches = [
            EmbeddingCache(encoder, device.precision, stages) for encoder in saved.encoders
        ]
        if stages is None:  # The files of a downloaded model are deleted once it has loaded.
            for cache in self._caches:
                cache.load_encoder(device)
        # The networks are batched over members, so add a member dimension of size 1.
        self._tau = torch.tensor([saved.params.tau], device=device.torch_device)
        self._weights = {
            name: tensor[None].to(device.torch_device, device.dtype)
            for name, tensor in saved.weights.items()
        }

    def predict(self, texts: Sequence[str]) -> Predictions:
        vectors, shapes = concatenate_embeddings(self._caches, texts, self._device)
        fusion = Fusion(self._saved.params.fusion, shapes)
        vectors = fusion.standardize_vectors(vectors, self._saved.weights)
        vectors = vectors.to(self._device.torch_device, self._device.dtype)
        return predict_intents(self._weights, fusion, vectors, self._tau)[0]
