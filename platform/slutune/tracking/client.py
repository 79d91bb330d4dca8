"""Opens a sweep's MLflow experiment, and creates the store and the experiment if necessary."""

import uuid
from importlib.util import find_spec
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy import NullPool, create_engine

from slutune.core.errors import StorageError, SweepError, UserError
from slutune.storage.lease import acquire_lease
from slutune.storage.paths import StoragePath
from slutune.storage.uris import build_sqlite_url, redact_credentials
from slutune.tracking.artifact_root import ARTIFACT_DIRECTORY, get_artifact_root, relocate_artifacts
from slutune.tracking.store import (
    LOCAL_STORE_FILE,
    format_mlflow_error,
    get_configured_uri,
    get_sqlite_path,
    get_store_uri,
    is_local_store_missing,
)

_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")


def open_experiment(name: str, output_directory: StoragePath) -> tuple[MlflowClient, str]:
    """Return a client of the store, and the id of the experiment `name`."""
    # The lease prevents two sweeps from creating the store concurrently.
    with acquire_lease(output_directory / ".mlflow.claims"):
        if is_local_store_missing(output_directory):
            _create_local_store(Path(output_directory.path, LOCAL_STORE_FILE))
        store_uri = get_store_uri(output_directory)
        client = MlflowClient(tracking_uri=store_uri, registry_uri=store_uri)
        if database_path := get_sqlite_path(output_directory):
            relocate_artifacts(database_path)
        return client, _get_or_create_experiment(client, name, output_directory)


def validate_tracking_store(experiment_name: str, output_directory: StoragePath) -> None:
    """Raise if the configured store is unreachable, denies access or cannot store artifacts."""
    uri = get_configured_uri()
    if not uri or uri.startswith("databricks"):
        return
    server = f"MLflow at {redact_credentials(uri)}"
    try:
        if uri.startswith(_DATABASE_SCHEMES) and not uri.startswith("sqlite"):
            create_engine(uri, poolclass=NullPool).connect().close()  # MLflow retries for minutes.
        open_experiment(experiment_name, output_directory)
    except UserError, StorageError:
        raise
    except Exception as error:  # MLflow, SQLAlchemy and its drivers share no narrower base class.
        status_code = error.get_http_status_code() if isinstance(error, MlflowException) else None
        if status_code in (401, 403):
            raise UserError(
                f"{server} denied access (HTTP {status_code}). Check MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD, and that the server's --allowed-hosts includes this "
                "address."
            ) from None
        raise SweepError(
            f"{server} is unreachable ({format_mlflow_error(error)}). Check MLFLOW_TRACKING_URI."
        ) from None


def _get_or_create_experiment(
    client: MlflowClient, name: str, output_directory: StoragePath
) -> str:
    """Return the id of the experiment. Raise UserError if its artifact root is unusable."""
    artifact_root = _select_artifact_root(output_directory)
    if not (experiment := client.get_experiment_by_name(name)):
        # Without this tag, the UI opens the experiment on its LLM traces page.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        experiment = client.get_experiment(client.create_experiment(name, artifact_root, tags))
    if experiment.lifecycle_stage == "deleted":  # MLflow keeps its name reserved.
        client.restore_experiment(experiment.experiment_id)
    location = experiment.artifact_location
    if artifact_root and get_artifact_root(location) not in (None, artifact_root):
        raise UserError(
            f"The MLflow experiment '{name}' stores its artifacts in {location}, which belongs to "
            "another results directory. Use that directory as --out, choose another name, or "
            "unset MLFLOW_TRACKING_URI."
        )
    if location.startswith("s3://") and not find_spec("boto3"):
        raise UserError(
            f"The MLflow experiment '{name}' stores its artifacts in "
            f"{redact_credentials(location)}, for which MLflow needs boto3. Run `pip install "
            "boto3`, or use a tracking server that was started with --artifacts-destination."
        )
    return str(experiment.experiment_id)


def _select_artifact_root(output_directory: StoragePath) -> str | None:
    """Return None for a server, which has its own. A database's default would be `./mlruns`."""
    if not get_store_uri(output_directory).startswith(_DATABASE_SCHEMES):
        return None
    if database_path := get_sqlite_path(output_directory):
        return database_path.with_name(ARTIFACT_DIRECTORY).as_uri()
    root = output_directory / ARTIFACT_DIRECTORY
    return str(root) if root.scheme else Path(root.path).as_uri()


def _create_local_store(path: Path) -> None:
    """Create the SQLite store atomically, because MLflow cannot open a partially created one."""
    for stale_path in path.parent.glob(".mlflow-draft-*"):
        stale_path.unlink()
    temporary_path = path.with_name(f".mlflow-draft-{uuid.uuid4().hex}")
    MlflowClient(build_sqlite_url(temporary_path)).search_experiments(max_results=1)
    temporary_path.rename(path)
