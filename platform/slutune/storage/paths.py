"""Paths on storage that all nodes share, either a disk or an object store, through `pyarrow.fs`.

Object stores have no atomic rename, so a directory is valid only once it is committed: a marker
file is written after its other files and deleted before them. It holds their checksums as JSON.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from pyarrow import ArrowException, fs

from slutune.core.errors import StorageError, UserError
from slutune.storage.uris import is_uri, open_uri, redact_credentials

COMMIT_MARKER = "COMMITTED"
_CHUNK_BYTES = 2**22


@dataclass(frozen=True)
class StoragePath:
    """The path of a directory or a file. A failed operation raises `StorageError`."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""
    """The URI scheme. Empty for the local file system."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(fs.LocalFileSystem(), path.absolute().as_posix())

    @classmethod
    def from_uri(cls, uri: str | Path) -> Self:
        """Parse a user-supplied URI or local path. Resolve `~` and symbolic links in a path."""
        if not is_uri(uri := str(uri)):
            expanded_path = os.path.expanduser(uri)  # noqa: PTH111 (Path.expanduser can raise)
            return cls.from_path(Path(os.path.realpath(expanded_path)))
        if redact_credentials(uri) != uri:
            raise UserError(
                "The URI contains credentials, which Ray would write to its logs. Set them in the "
                "environment: for S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        filesystem, path, scheme = open_uri(uri)
        if isinstance(filesystem, fs.LocalFileSystem):
            return cls.from_uri(path)
        if "" in path.rstrip("/").split("/"):
            raise UserError(
                f"{uri} must have the form {scheme}://BUCKET/PATH, with no empty path segment."
            )
        return cls(filesystem, path.rstrip("/"), scheme)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, name: str | int) -> StoragePath:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def parent(self) -> StoragePath:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def list_entries(self, *, recursive: bool = False) -> list[fs.FileInfo]:
        """Return all entries, including hidden ones. Return [] if this is not a directory."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        with self._translate_errors("list"), suppress(FileNotFoundError, NotADirectoryError):
            return self.filesystem.get_file_info(selector)
        return []

    def list_names(self) -> list[str]:
        """Return the sorted names of the entries that are not hidden."""
        names = (entry.base_name for entry in self.list_entries())
        return sorted(name for name in names if not name.startswith("."))

    def list_files(self) -> list[str]:
        """Return `list_names()` without the commit marker."""
        return [name for name in self.list_names() if name != COMMIT_MARKER]

    def list_file_paths(self) -> list[str]:
        """Return the sorted relative paths of all files under this directory, at any depth."""
        entries = self.list_entries(recursive=True)
        return sorted(e.path.removeprefix(f"{self.path}/") for e in entries if e.is_file)

    def list_committed(self) -> list[str]:
        """Return the sorted names of the committed subdirectories."""
        return [name for name in self.list_names() if (self / name).is_committed()]

    def get_size(self) -> int:
        """Return the total size in bytes of all files under this directory."""
        return sum(entry.size or 0 for entry in self.list_entries(recursive=True))

    def is_committed(self) -> bool:
        return (self / COMMIT_MARKER).exists()

    def exists(self) -> bool:
        return self._get_file_type() != fs.FileType.NotFound

    def read_file(self, name: str) -> bytes:
        file = self / name
        with file._translate_errors("read"), self.filesystem.open_input_stream(file.path) as stream:
            return stream.read()

    def compute_checksum(self) -> str:
        """Return the SHA-256 of this file."""
        checksum = hashlib.sha256()
        with self._translate_errors("read"), self.filesystem.open_input_stream(self.path) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                checksum.update(chunk)
        return checksum.hexdigest()

    def write_file(self, name: str, content: bytes) -> None:
        """Write the file atomically: a reader gets the old or the new content, even after a crash.

        A write to an object store is already atomic. A write to a disk renames a temporary file.
        """
        if self.scheme:
            self._write_object(name, content)
        else:
            temporary_name = f".{name}.draft"
            self._write_object(temporary_name, content)
            (self / temporary_name).move_to(self / name)

    def commit_files(self, files: Mapping[str, bytes | StoragePath]) -> None:
        """Replace the contents of this directory with `files`, then write the commit marker.

        Each value of `files` is a file's content, or the file to copy.
        """
        self.remove_tree()
        checksums = {}
        for name, content in files.items():
            if isinstance(content, StoragePath):
                content.copy_to(self / name)
                checksums[name] = content.compute_checksum()
            else:
                self._write_object(name, content)
                checksums[name] = hashlib.sha256(content).hexdigest()
        self.write_file(COMMIT_MARKER, json.dumps(checksums, indent=2).encode())

    def copy_to(self, destination: StoragePath) -> None:
        """Copy this file or directory to `destination`, which may be on another file system."""
        if relative_paths := self.list_file_paths():
            for relative_path in relative_paths:
                (self / relative_path).copy_to(destination / relative_path)
            return
        with self._translate_errors("read"):
            source_stream = self.filesystem.open_input_stream(self.path)
        with source_stream, destination._translate_errors("write"):
            destination.parent._create_directory()
            with destination.filesystem.open_output_stream(destination.path) as stream:
                shutil.copyfileobj(source_stream, stream, _CHUNK_BYTES)

    def move_to(self, destination: StoragePath) -> None:
        """Move this file, creating the parent directory of `destination` if necessary."""
        with destination._translate_errors("write"):
            destination.parent._create_directory()
            self.filesystem.move(self.path, destination.path)

    def remove_tree(self) -> None:
        """Delete this file or directory recursively. Do nothing if it does not exist."""
        file_type = self._get_file_type()
        with self._translate_errors("remove"), suppress(FileNotFoundError):
            if file_type == fs.FileType.File:
                self.filesystem.delete_file(self.path)
            elif file_type == fs.FileType.Directory:
                (self / COMMIT_MARKER).remove_tree()
                self.filesystem.delete_dir(self.path)

    def remove_children(self, keep: int | None = None) -> None:
        """Delete every entry that is not hidden, except the one named `keep`."""
        for name in self.list_names():
            if name != str(keep):
                (self / name).remove_tree()

    @contextmanager
    def as_local_path(self) -> Iterator[Path]:
        """Yield this path if it is local, or else a temporary local copy of the file or directory.

        It serves libraries that accept only local paths.
        """
        if not self.scheme:
            yield Path(self.path)
            return
        with TemporaryDirectory() as temporary_directory:
            local_path = Path(temporary_directory, self.name)
            self.copy_to(StoragePath.from_path(local_path))
            yield local_path

    def _get_file_type(self) -> fs.FileType:
        with self._translate_errors("read"):
            return self.filesystem.get_file_info(self.path).type

    def _create_directory(self) -> None:
        if not self.scheme:  # an object store has no directories
            self.filesystem.create_dir(self.path)

    def _write_object(self, name: str, content: bytes) -> None:
        file = self / name
        with file._translate_errors("write"):
            self._create_directory()
            with self.filesystem.open_output_stream(file.path) as stream:
                stream.write(content)

    @contextmanager
    def _translate_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            error_number = getattr(error, "errno", None)
            reason = os.strerror(error_number) if error_number else str(error).rstrip(".")
            raise StorageError(f"Can't {operation} {self}: {reason}.") from error
