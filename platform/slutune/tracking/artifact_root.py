"""The artifact root of a store that has no tracking server.

MLflow stores absolute artifact URIs, so they are updated when a SQLite store is moved or copied.
"""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

from slutune.core.errors import StorageError

ARTIFACT_DIRECTORY = "mlflow.artifacts"
_ARTIFACT_ROOT_PATTERN = re.compile(rf"\w+://.*/{re.escape(ARTIFACT_DIRECTORY)}(?=/|$)")
_LOCK_TIMEOUT_SECONDS = 30


def get_artifact_root(uri: str) -> str | None:
    """Return the prefix of `uri` that is an artifact root created by slutune, if there is one."""
    match = _ARTIFACT_ROOT_PATTERN.match(uri)
    return match.group() if match else None


def relocate_uri(uri: str, database_path: Path, *, requires_files: bool) -> str:
    """Return `uri` with its artifact root replaced by the one next to `database_path`.

    With `requires_files`, return `uri` unchanged if the new location does not exist.
    """
    if not uri.startswith("file:") or not (stored_root := get_artifact_root(uri)):
        return uri
    new_uri = database_path.with_name(ARTIFACT_DIRECTORY).as_uri() + uri.removeprefix(stored_root)
    return uri if requires_files and not Path.from_uri(new_uri).exists() else new_uri


def relocate_artifacts(database_path: Path) -> None:
    """Point the store's URIs at the artifact root next to `database_path`, in one transaction.

    MLflow has no API for this. If the store has not moved, nothing is written.
    """
    try:
        database = sqlite3.connect(database_path, timeout=_LOCK_TIMEOUT_SECONDS)
        with closing(database), database:
            for table, column in [
                ("experiments", "artifact_location"),
                ("runs", "artifact_uri"),
                ("logged_models", "artifact_location"),
                ("model_versions", "source"),
                ("model_versions", "storage_location"),
            ]:
                # MLflow only reads a version's URI, so it may stay outside the artifact root.
                requires_files = table == "model_versions"
                statement = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
                query = f"SELECT rowid, {column} FROM {table} WHERE {column} IS NOT NULL"
                for row_id, uri in database.execute(query).fetchall():
                    new_uri = relocate_uri(uri, database_path, requires_files=requires_files)
                    if new_uri != uri:
                        database.execute(statement, [new_uri, row_id])
    except sqlite3.Error as error:
        raise StorageError(
            f"Can't update the artifact URIs in {database_path}: {error}."
        ) from error
