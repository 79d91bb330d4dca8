"""Verifies the files of a committed directory against the checksums in its commit marker.

A directory of format 1 has no checksums. There, a file is corrupt if it fails to parse.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from slutune.core.errors import StorageError
from slutune.storage.paths import COMMIT_MARKER, StoragePath


class CorruptFileError(StorageError):
    """A stored file that is missing, differs from its checksum or fails to parse."""


def read_checksums(directory: StoragePath) -> dict[str, str]:
    """Return the SHA-256 of each file by relative path, or {} if `directory` records none."""
    if not directory.is_committed():
        return {}
    with _translate_read_errors(directory / COMMIT_MARKER):
        return dict(json.loads(directory.read_file(COMMIT_MARKER) or b"{}"))


def read_verified_file[T](directory: StoragePath, name: str, parse: Callable[[bytes], T]) -> T:
    """Return `parse` of the file's content. Raise `CorruptFileError` if the file is corrupt."""
    expected_checksum = read_checksums(directory).get(name)
    with _translate_read_errors(directory / name):
        content = directory.read_file(name)
        if expected_checksum:
            _compare_checksums(hashlib.sha256(content).hexdigest(), expected_checksum)
        return parse(content)


def read_parsed_file[T](directory: StoragePath, name: str, parse: Callable[[bytes], T]) -> T:
    """Like `read_verified_file`, for a file that has no checksum or that users may edit."""
    with _translate_read_errors(directory / name):
        return parse(directory.read_file(name))


def verify_checksum(file: StoragePath, expected_checksum: str) -> None:
    """Raise `CorruptFileError` unless `file` has `expected_checksum`. Memory use is constant."""
    with _translate_read_errors(file):
        _compare_checksums(file.compute_checksum(), expected_checksum)


def _compare_checksums(checksum: str, expected_checksum: str) -> None:
    if checksum != expected_checksum:
        raise ValueError(f"its checksum differs from the one in {COMMIT_MARKER}")


@contextmanager
def _translate_read_errors(file: StoragePath) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if file.exists():  # An outage or a missing permission is not corruption.
            raise
        raise CorruptFileError(f"{file} is missing.") from error
    except (ValueError, TypeError, KeyError, OSError, SafetensorError) as error:
        raise CorruptFileError(f"{file} is corrupt: {str(error).rstrip('.')}.") from error
