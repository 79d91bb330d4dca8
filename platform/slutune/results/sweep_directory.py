"""A sweep's directory: its paths, its JSON records and its lease."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError
from pydantic_core import from_json

from slutune.core.errors import StorageError, UserError
from slutune.results.records import SWEEP_FORMAT, Record
from slutune.storage.lease import LEASE_TIMEOUT_SECONDS, Lease, LeaseOwner, acquire_lease
from slutune.storage.paths import StoragePath
from slutune.text.normalization import FORMAT_1_NORMALIZATION, LATEST_NORMALIZATION, Normalization

DATABASE_URL_VARIABLE = "SLUTUNE_DATABASE_URL"
SEARCH_STUDY, RETRAINING_STUDY = "optuna", "retraining"
SWEEP_MANIFEST_FILE = "sweep.json"
NAME_CONFLICT_HINT = "Choose another name (--set name=...) or another --out."


class SweepManifest(Record):
    """The content of `sweep.json`, which is written once, just before the first trial."""

    format: int = SWEEP_FORMAT
    id: str
    name: str
    """The name of the sweep's studies, even if its directory is renamed later."""
    database: bool
    """Whether the studies are in PostgreSQL."""
    identity: dict[str, Any]
    revisions: list[str | None]
    """The resolved revision of each encoder."""
    normalisation: Normalization = FORMAT_1_NORMALIZATION
    """The version of `normalize_text` that the sweep reads its data with."""


@dataclass(frozen=True)
class SweepDirectory:
    output_directory: StoragePath
    name: str

    def __truediv__(self, name: str) -> StoragePath:
        return self.root / name

    def __str__(self) -> str:
        return str(self.root)

    @classmethod
    def find_sweeps(cls, path: StoragePath) -> list[Self]:
        """Return the sweep at `path`, or else the sweeps in its subdirectories."""
        if (path / SWEEP_MANIFEST_FILE).exists():
            return [cls(path.parent, path.name)]
        directories = []
        for name in path.list_names():
            with suppress(StorageError):  # An unreadable entry, such as lost+found.
                if (path / name / SWEEP_MANIFEST_FILE).exists():
                    directories.append(cls(path, name))
        return directories

    @property
    def root(self) -> StoragePath:
        return self.output_directory / self.name

    @property
    def location(self) -> Path | str:
        """`root` as the Python API returns it: a `Path` on a disk, or else a URI."""
        return str(self.root) if self.root.scheme else Path(self.root.path)

    @property
    def stage_directory(self) -> StoragePath:
        return self.output_directory / "stages"

    @property
    def lease_directory(self) -> StoragePath:
        return self / ".claims"

    @cached_property
    def id(self) -> str:
        """The stored id, or the id that a new sweep will store."""
        manifest = self.read_manifest()
        return manifest.id if manifest else uuid.uuid4().hex

    @cached_property
    def uses_database(self) -> bool:
        """Whether the studies are in PostgreSQL. A sweep keeps the backend that it started with."""
        manifest = self.read_manifest()
        return manifest.database if manifest else bool(os.environ.get(DATABASE_URL_VARIABLE))

    @cached_property
    def format(self) -> int:
        """The format that the sweep started with, or else that of a new sweep."""
        manifest = self.read_manifest()
        return manifest.format if manifest else SWEEP_FORMAT

    def read_normalization(self) -> Normalization:
        """Return the normalization that the sweep started with, or else that of a new sweep."""
        manifest = self.read_manifest()
        return manifest.normalisation if manifest else LATEST_NORMALIZATION

    def read_manifest(self) -> SweepManifest | None:
        return self.read_record(SWEEP_MANIFEST_FILE, SweepManifest)

    def read_record[R: Record](self, file_name: str, record_type: type[R]) -> R | None:
        """Return the record in the JSON file `file_name`, or None if the file does not exist."""
        if not (self / file_name).exists():
            return None
        try:
            content = from_json(self.root.read_file(file_name))
            if isinstance(content, dict) and content.get("format", 0) > SWEEP_FORMAT:
                raise UserError(f"{self} was written by a newer slutune. Upgrade to open it.")
            return record_type.model_validate(content)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"{self / file_name} is corrupt: '{key}' is invalid.") from error
        except (ValueError, TypeError) as error:
            raise UserError(f"{self / file_name} is corrupt: {error}") from error

    def write_record(self, file_name: str, record: Record, indent: int | None = 2) -> None:
        """Write `record` as JSON. All records of a sweep have the format of its `sweep.json`."""
        if file_name != SWEEP_MANIFEST_FILE and "format" in type(record).model_fields:
            record = record.model_copy(update={"format": self.format})
        self.root.write_file(file_name, record.model_dump_json(indent=indent).encode())

    @contextmanager
    def acquire_lease(self, on_warning: Callable[[str], object]) -> Iterator[Lease]:
        """Hold the sweep's lease. Raise UserError if a live driver holds it."""
        renewal_times: dict[str, float] = {}

        def inspect_owner(owner: LeaseOwner) -> None:
            # A competing contender appears once. A live owner appears again, or renews its lease.
            is_local = owner.is_alive_locally()
            previous_renewal = renewal_times.get(owner.name)
            if previous_renewal is not None and (is_local or owner.renewed_at != previous_renewal):
                raise UserError(f"The sweep in {self} is already running, on {owner.host}.")
            if not is_local and not renewal_times:
                on_warning(
                    f"A driver on {owner.host} holds this sweep's lease. "
                    f"If it has exited, the lease expires within {LEASE_TIMEOUT_SECONDS} s."
                )
            renewal_times[owner.name] = owner.renewed_at

        with ExitStack() as stack:
            try:
                lease = stack.enter_context(acquire_lease(self.lease_directory, inspect_owner))
            except StorageError as error:
                raise UserError(f"The results cannot be written to {self}. {error}") from error
            self._validate_contents()
            yield lease

    def _validate_contents(self) -> None:
        """Refuse an existing directory of the user's that has the sweep's name."""
        studies = (SEARCH_STUDY, RETRAINING_STUDY)
        names = [name for name in self.root.list_names() if name.partition(".")[0] not in studies]
        if names and SWEEP_MANIFEST_FILE not in names:
            raise UserError(f"{self} is not a sweep, and contains {names[0]}. {NAME_CONFLICT_HINT}")
