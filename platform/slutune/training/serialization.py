"""Serializes a trained model as JSON and safetensors, so that loading it needs no pickle."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

from slutune.data.table import get_languages, get_metadata
from slutune.inference.manifest import MANIFEST_FILE, WEIGHTS_FILE, Manifest
from slutune.methods.base import Params
from slutune.training.protocol import TrainingContext


def serialize_model(
    context: TrainingContext, params: Params, weights: Mapping[str, Tensor]
) -> dict[str, bytes]:
    """Return the contents of the manifest file and the weights file, by file name."""
    task = context.task
    metadata = get_metadata(task.table)
    manifest = Manifest(
        method=context.method_name,
        params=params.model_dump(),
        intents=list(task.intents),
        languages=get_languages(task.table),
        normalisation=metadata.normalization,
        spells_numbers=metadata.spells_numbers,
        encoders=list(task.encoders),
        precision=task.precision,
        split_hashes=metadata.split_hashes,
    )
    return {MANIFEST_FILE: manifest.to_json(), WEIGHTS_FILE: safetensors.torch.save(dict(weights))}
