"""Locates the MLflow tracking store, without importing MLflow."""

import os
import textwrap
from pathlib import Path

from slutune.core.errors import UserError
from slutune.storage.paths import StoragePath
from slutune.storage.uris import build_sqlite_url, redact_credentials

LOCAL_STORE_FILE = "mlflow.db"
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "AWS_SECRET_ACCESS_KEY")
_MAX_ERROR_LENGTH = 600


def get_configured_uri() -> str | None:
    """Return `MLFLOW_TRACKING_URI`. Raise UserError if it is malformed or names a file store."""
    uri = os.environ.get("MLFLOW_TRACKING_URI") or None
    if uri and uri.startswith("file:"):
        raise UserError(
            f"MLFLOW_TRACKING_URI is {redact_credentials(uri)}, but MLflow no longer supports file "
            f"stores. Unset it to use {LOCAL_STORE_FILE} in the --out directory, or set it to "
            f"sqlite:///PATH/{LOCAL_STORE_FILE} or to a server's URL."
        )
    if uri and "://" not in uri and not uri.startswith("databricks"):
        raise UserError("MLFLOW_TRACKING_URI should be a URL, such as http://mlflow:5000.")
    return uri


def get_store_uri(output_directory: StoragePath) -> str:
    """Return the configured URI, or else the URL of the SQLite store in `output_directory`."""
    return get_configured_uri() or build_sqlite_url((output_directory / LOCAL_STORE_FILE).path)


def is_local_store_missing(output_directory: StoragePath) -> bool:
    """Return whether no URI is configured and `output_directory` has no SQLite store."""
    return not get_configured_uri() and not (output_directory / LOCAL_STORE_FILE).exists()


def get_sqlite_path(output_directory: StoragePath) -> Path | None:
    """Return the absolute path of the store's file, or None if the store is not SQLite."""
    uri = get_store_uri(output_directory)
    if not uri.startswith("sqlite"):
        return None

    from sqlalchemy import make_url

    path = Path(make_url(uri).database or LOCAL_STORE_FILE)
    return path.parent.resolve() / path.name


def format_mlflow_error(error: Exception) -> str:
    """Return the type and the text of `error` on one line, without credentials."""
    text = redact_credentials(f"{type(error).__name__}: {error}")
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    # A driver's message can quote part of a password that contains an unescaped @.
    uri_password = uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
    secrets = [*(os.environ.get(name) for name in _SECRET_VARIABLES), *uri_password.split("@")]
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    return textwrap.shorten(text, _MAX_ERROR_LENGTH, placeholder=" …").rstrip(".")
