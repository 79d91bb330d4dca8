"""Opens files and directories on a disk, in a zip archive, or at a URI that pyarrow supports."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from weakref import WeakKeyDictionary

from slutune.core.errors import UserError
from slutune.data import limits
from slutune.storage.remote import RemotePath
from slutune.storage.uris import is_uri, open_uri

type Source = Path | zipfile.Path | RemotePath

_MEMBER_INDICES: WeakKeyDictionary[zipfile.ZipFile, dict[str, list[str]]] = WeakKeyDictionary()


def resolve_source(path: str) -> Source:
    """Return the path object for a local path or a URI."""
    if not is_uri(path):
        return Path(path)
    scheme = path.partition("://")[0]
    if scheme.lower() in ("http", "https"):
        raise UserError(
            f"pyarrow cannot open {scheme}:// URIs. Download the file and pass its local path."
        )
    filesystem, filesystem_path, _ = open_uri(path)
    return RemotePath(filesystem, PurePosixPath(filesystem_path), scheme)


@contextmanager
def translate_read_errors(source: Source) -> Iterator[None]:
    """Convert I/O and decompression errors to a `UserError` that names `source`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Can't read {source}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise _create_corrupt_file_error(source, error) from error


def _create_corrupt_file_error(source: Source, error: Exception) -> UserError:
    return UserError(f"{source} is corrupt, or its format does not match its extension ({error}).")


def read_bytes(file: Source, max_bytes: int = limits.MAX_FILE_BYTES) -> bytes:
    with translate_read_errors(file):
        if (byte_count := _get_file_size(file)) > max_bytes:
            raise UserError(f"{file} has {byte_count:,} bytes, but the limit is {max_bytes:,}.")
        try:
            return file.read_bytes()
        except (RuntimeError, ValueError) as error:  # zip encryption, or unsupported compression
            raise UserError(f"Can't read {file}: {error}. Unzip the archive first.") from error


def _get_file_size(file: Source) -> int:
    """Return the size in bytes, or 0 for a zip member: `open_zip` has checked the total size."""
    if isinstance(file, Path):
        return file.stat().st_size
    return (file.get_info().size or 0) if isinstance(file, RemotePath) else 0


def open_zip(file: Source) -> zipfile.ZipFile:
    """Open a zip archive in memory, and reject a zip bomb.

    The check uses the sizes that the members declare, because `zipfile` never decompresses more.
    """
    content = read_bytes(file)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise _create_corrupt_file_error(file, error) from error
    archive.filename = str(file)
    uncompressed_bytes = sum(member.file_size for member in archive.infolist())
    ratio_limit = max(
        limits.COMPRESSION_RATIO_THRESHOLD_BYTES, limits.MAX_COMPRESSION_RATIO * len(content)
    )
    if uncompressed_bytes > (max_bytes := min(limits.MAX_FILE_BYTES, ratio_limit)):
        raise UserError(
            f"{file} would decompress to {uncompressed_bytes:,} bytes, but the limit for an "
            f"archive of its size is {max_bytes:,}. Save the data as uncompressed CSV files."
        )
    return archive


def list_entries(
    directory: Source, hidden_prefixes: tuple[str, ...] = (".", "_", "~$")
) -> list[Source]:
    """List the entries by name, without the auxiliary files of macOS, Jupyter, Excel and Spark."""
    entries: list[Source]
    with translate_read_errors(directory):
        if isinstance(directory, zipfile.Path):
            member_names = _index_members(directory.root).get(directory.at, [])
            entries = [zipfile.Path(directory.root, name) for name in member_names]
        else:
            entries = list(directory.iterdir())
    visible_entries = (entry for entry in entries if not entry.name.startswith(hidden_prefixes))
    return sorted(visible_entries, key=lambda entry: entry.name)


def _index_members(archive: zipfile.ZipFile) -> dict[str, list[str]]:
    """Map each directory to its members, because `zipfile.Path.iterdir` scans the whole archive."""
    if archive not in _MEMBER_INDICES:
        index = _MEMBER_INDICES[archive] = {}
        for name in dict.fromkeys(archive.namelist()):
            if name.strip("/"):
                index.setdefault(name[: name.rstrip("/").rfind("/") + 1], []).append(name)
    return _MEMBER_INDICES[archive]


def validate_depth(directory: Source, depth: int) -> None:
    if depth > limits.MAX_DIRECTORY_DEPTH:
        raise UserError(
            f"{directory} is nested more than {limits.MAX_DIRECTORY_DEPTH} directories deep."
        )
