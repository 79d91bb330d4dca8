"""Opens a study's storage: a SQLite file in the sweep's directory, or PostgreSQL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import URL, NullPool, create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from slutune.core.errors import StorageError, UserError
from slutune.results.sweep_directory import DATABASE_URL_VARIABLE, SweepDirectory
from slutune.storage.uris import build_sqlite_url

_SCHEMA_LOCK_ID = 0x736C7574  # Arbitrary, but the same for all sweeps.


def open_study_storage(directory: SweepDirectory, study_type: str) -> tuple[RDBStorage, str]:
    """Return the storage of the sweep's search or retraining study, and the study's name."""
    manifest = directory.read_manifest()
    sweep_name = manifest.name if manifest else directory.name
    with translate_database_errors():
        if not directory.uses_database:
            return RDBStorage(build_sqlite_url((directory / f"{study_type}.db").path)), sweep_name
        return _open_postgres(_read_database_url()), f"{sweep_name} ({study_type}, {directory.id})"


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise StorageError with the DBAPI's message, since SQLAlchemy's repeats the statement."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        reason = str(cause.orig if isinstance(cause, DBAPIError) else cause).splitlines()[0]
        raise StorageError(f"The study's database failed: {reason}") from None


def _read_database_url() -> URL:
    try:
        url = make_url(os.environ.get(DATABASE_URL_VARIABLE, "").strip())
    except ArgumentError, ValueError:
        url = URL.create("none")
    # The part of a password after an @ is parsed as the host, which error messages would print.
    if not url.drivername.startswith("postgres") or "@" in f"{url.host}{url.database}":
        raise UserError(
            f"{DATABASE_URL_VARIABLE} must have the form postgresql://USER@HOST:5432/DATABASE, "
            "with the password in PGPASSWORD."
        )
    return url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})


def _open_postgres(url: URL) -> RDBStorage:
    with create_engine(url, poolclass=NullPool).begin() as connection:
        # Prevents two sweeps from creating the tables concurrently.
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK_ID})"))
        try:
            return RDBStorage(url.render_as_string(hide_password=False), {"pool_pre_ping": True})
        except RuntimeError as error:
            raise UserError(
                f"The database {url.database} holds the tables of another program, such as MLflow, "
                "or of another Optuna version. Use a separate database for the studies."
            ) from error
