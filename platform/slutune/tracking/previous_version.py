"""Finds the model version that precedes a sweep's, and the texts that it was trained on.

A sweep's parent run stores digests of its train and dev texts, because its data may change later.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np
import pyarrow as pa
from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from numpy.typing import NDArray

from slutune.core.errors import SweepError
from slutune.data.arrays import Mask
from slutune.data.table import get_distinct_texts, get_references, select_splits
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath
from slutune.text.numbers import spell_numbers
from slutune.tracking.client import open_experiment
from slutune.tracking.registry import DIGEST_TAG, PYFUNC_MODEL_PATH
from slutune.tracking.store import format_mlflow_error

_DIGESTS_FILE = "training_texts.digests"
_DIGEST_TYPE = np.dtype("<u8")


@dataclass(frozen=True)
class PreviousVersion:
    version: str
    sweep_name: str
    text_digests: NDArray[np.uint64] | None
    """None if its run has none, as in format 1."""

    def find_trained_rows(self, table: pa.Table) -> Mask | None:
        """Return the mask of the rows whose reference is a train or dev text of this version."""
        if self.text_digests is None:
            return None
        return np.isin(_hash_texts(get_references(table).to_pylist()), self.text_digests)


def upload_text_digests(client: MlflowClient, run_id: str, table: pa.Table) -> None:
    """Store the digests of the train and dev texts of `table` with the run."""
    digests = np.unique(_hash_texts(get_distinct_texts(select_splits(table, "train", "dev"))))
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, _DIGESTS_FILE)
        digests.tofile(path)
        client.log_artifact(run_id, str(path))


def download_previous_version(
    registered_name: str, directory: SweepDirectory, destination: StoragePath
) -> PreviousVersion | None:
    """Copy the model directory of the previous version to `destination`, if there is one.

    That is the newest version which another sweep registered before this sweep's first version.
    """
    manifest = directory.read_manifest()
    assert manifest is not None
    try:
        client, _ = open_experiment(manifest.name, directory.output_directory)
        if not (found := _find_previous_version(client, registered_name, manifest.id)):
            return None
        model_version, run = found
        with TemporaryDirectory() as temporary_directory:
            pyfunc_directory = mlflow.artifacts.download_artifacts(
                client.get_model_version_download_uri(registered_name, model_version.version),
                dst_path=temporary_directory,
                tracking_uri=client.tracking_uri,
            )
            destination.remove_tree()
            StoragePath.from_path(Path(pyfunc_directory, PYFUNC_MODEL_PATH)).copy_to(destination)
        digests = _download_text_digests(client, run.info.run_id)
    except Exception as error:  # MLflow, SQLAlchemy and its drivers share no narrower base class.
        raise SweepError(
            f"Can't download the previous version of {registered_name} from MLflow "
            f"({format_mlflow_error(error)})."
        ) from error
    return PreviousVersion(str(model_version.version), run.info.run_name, digests)


def _find_previous_version(
    client: MlflowClient, registered_name: str, sweep_id: str
) -> tuple[ModelVersion, Run] | None:
    previous = None
    model_versions = client.search_model_versions(f"name = '{registered_name}'")
    for model_version in sorted(model_versions, key=lambda item: int(item.version)):
        if DIGEST_TAG in model_version.tags and model_version.run_id:  # A sweep registered it.
            run = client.get_run(model_version.run_id)
            if run.data.tags.get("slutune.sweep") == sweep_id:
                break
            previous = model_version, run
    return previous


def _download_text_digests(client: MlflowClient, run_id: str) -> NDArray[np.uint64] | None:
    if all(artifact.path != _DIGESTS_FILE for artifact in client.list_artifacts(run_id)):
        return None
    with TemporaryDirectory() as temporary_directory:
        path = client.download_artifacts(run_id, _DIGESTS_FILE, temporary_directory)
        return np.fromfile(path, _DIGEST_TYPE)


def _hash_texts(texts: Iterable[str]) -> NDArray[np.uint64]:
    """Spell out numbers first, because one of two sweeps may have done so."""
    digests = (
        hashlib.blake2b(spell_numbers(text).encode(), digest_size=_DIGEST_TYPE.itemsize).digest()
        for text in texts
    )
    return np.frombuffer(b"".join(digests), _DIGEST_TYPE)
