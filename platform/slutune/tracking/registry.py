"""Registers and downloads versions in MLflow's model registry. It never modifies an alias."""

import re
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.models_artifact_repo import ModelsArtifactRepository

from slutune.core.errors import UserError
from slutune.core.hashing import hash_file, hash_json
from slutune.inference.ensemble import ENSEMBLE_METHOD
from slutune.inference.manifest import MANIFEST_FILE, Manifest
from slutune.methods.model_files import is_model_intact, verify_model_files
from slutune.methods.registry import BUILT_IN_METHODS
from slutune.results.artifacts import REGISTRATION_DIRECTORY_PREFIX
from slutune.storage.paths import StoragePath
from slutune.tracking import serving
from slutune.tracking.artifact_root import get_artifact_root, relocate_uri
from slutune.tracking.signature import MODEL_SIGNATURE
from slutune.tracking.store import (
    LOCAL_STORE_FILE,
    format_mlflow_error,
    get_sqlite_path,
    get_store_uri,
    is_local_store_missing,
)

DIGEST_TAG = "slutune.digest"
PYFUNC_MODEL_PATH = "data/model"
# The distributions that prediction imports. slutune's source is bundled with the model instead.
_PREDICTION_REQUIREMENTS = [
    *("huggingface-hub", "mlflow", "num2words", "numpy", "psutil", "pyarrow", "pydantic"),
    *("rapidfuzz", "regex", "safetensors", "scipy", "tokenizers", "torch", "transformers"),
]


def register_model(client: MlflowClient, run_id: str, name: str, model_directory: Path) -> str:
    """Return the run's model version with the files of `model_directory`, creating it if needed."""
    verify_model_files(StoragePath.from_path(model_directory), is_published=True)
    paths = (path for path in model_directory.rglob("*") if path.is_file())
    digest = hash_json({str(path.relative_to(model_directory)): hash_file(path) for path in paths})
    for model_version in client.search_model_versions(f"run_id = '{run_id}'"):
        is_match = model_version.name == name and model_version.tags.get(DIGEST_TAG) == digest
        if is_match and not _has_corrupt_local_files(model_version.source or ""):
            return str(model_version.version)
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    experiment_id, tags = client.get_run(run_id).info.experiment_id, {DIGEST_TAG: digest}
    # An interrupted upload leaves a logged model with this digest, which is reused.
    logged_models = client.search_logged_models(
        [experiment_id], f"tags.`{DIGEST_TAG}` = '{digest}'"
    )
    logged_model = next(iter(logged_models), None) or client.create_logged_model(
        experiment_id, "model", run_id, tags
    )
    with TemporaryDirectory(
        prefix=REGISTRATION_DIRECTORY_PREFIX, dir=model_directory.parent
    ) as temporary_directory:
        pyfunc_directory = Path(temporary_directory, "model")
        _save_pyfunc_model(model_directory, pyfunc_directory)
        client.log_model_artifacts(logged_model.model_id, str(pyfunc_directory))
    client.finalize_logged_model(logged_model.model_id, "READY")
    model_version = client.create_model_version(
        name, logged_model.artifact_location, run_id, tags, model_id=logged_model.model_id
    )
    return str(model_version.version)


def download_model_version(uri: str, output_directory: StoragePath, destination: Path) -> Path:
    """Download `uri` into `destination`, and return the model directory inside it.

    The code that is bundled with the model is not executed.
    """
    if is_local_store_missing(output_directory):
        raise UserError(
            f"Can't resolve {uri}: {output_directory / LOCAL_STORE_FILE} does not exist. "
            "Pass the sweep's --out, or set MLFLOW_TRACKING_URI."
        )
    mlflow.set_tracking_uri(get_store_uri(output_directory))
    try:
        source_uri = uri
        if database_path := get_sqlite_path(output_directory):
            # The store may have been moved, and may be read-only.
            stored_uri = ModelsArtifactRepository.get_underlying_uri(uri)
            source_uri = relocate_uri(stored_uri, database_path, requires_files=True)
        pyfunc_directory = mlflow.artifacts.download_artifacts(
            source_uri, dst_path=str(destination)
        )
    except (MlflowException, OSError, ImportError) as error:
        reason = format_mlflow_error(error)
        raise UserError(f"Can't download {uri} from MLflow: {reason}.") from None
    return Path(pyfunc_directory, PYFUNC_MODEL_PATH)


def _has_corrupt_local_files(source_uri: str) -> bool:
    """Verify a version's files if they are in a local artifact root. Others are not downloaded."""
    if not source_uri.startswith("file:") or not get_artifact_root(source_uri):
        return False
    directory = StoragePath.from_path(Path.from_uri(source_uri) / PYFUNC_MODEL_PATH)
    return not is_model_intact(directory, is_published=True)


def _save_pyfunc_model(model_directory: Path, destination: Path) -> None:
    method = Manifest.model_validate_json((model_directory / MANIFEST_FILE).read_bytes()).method
    is_custom_method = method not in (*BUILT_IN_METHODS, ENSEMBLE_METHOD)
    packages = sorted({"slutune", re.split("[.:]", method)[0] if is_custom_method else "slutune"})
    mlflow.pyfunc.save_model(
        str(destination),
        loader_module=serving.__name__,
        data_path=str(model_directory),
        code_paths=[path for package in packages for path in _get_source_paths(package)],
        signature=MODEL_SIGNATURE,
        input_example=["wake me at six"],
        pip_requirements=[
            f"{name}=={version(name).partition('+')[0]}" for name in _PREDICTION_REQUIREMENTS
        ],
    )


def _get_source_paths(package: str) -> list[str]:
    module = import_module(package)
    return list(getattr(module, "__path__", [module.__file__]))
