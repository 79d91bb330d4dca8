"""Downloads, verifies and caches the named data sets."""

import hashlib
import json
import logging
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from slutune.core.errors import UserError


@dataclass(frozen=True)
class DatasetFile:
    url: str
    path: str
    """The path relative to the data set's directory."""
    sha256: str | None = None
    git_blob_id: str | None = None
    """Used if `sha256` is unknown. A file that has neither is validated as JSON."""


@dataclass(frozen=True)
class NamedDataset:
    files: tuple[DatasetFile, ...]
    """The files to download. The first contains the rows. Empty for a bundled data set."""
    slots_from: str | None = None
    """The default of `data.slots_from`, relative to the data set's directory."""


_DOWNLOAD_TIMEOUT_SECONDS = 30
_GITHUB_URL = "https://raw.githubusercontent.com"
_PHONEME_BERT_URL = (
    f"{_GITHUB_URL}/Observeai-Research/Phoneme-BERT/c5343806b6b6738e19c17fcb1b500833934180ba"
    "/phomeme-bert-data/downstream-datasets"  # "phomeme" is the upstream spelling
)
_SLURP_URL = (
    f"{_GITHUB_URL}/pswietojanski/slurp/8eb16545762be97ace75334109d73824217311f1/dataset/slurp"
)
_SPOKENCSE_URL = (
    f"{_GITHUB_URL}/MiuLab/SpokenCSE/9e932aa44d00fae9a0fda4671817b6ea41e0120c/datasets/slurp"
)
_MASSIVE_URL = "https://amazon-massive-nlu-dataset.s3.amazonaws.com"
_MASSIVE_FILE = "amazon-massive-dataset-1.1.tar.gz"
_SHA256 = {
    "trec6.zip": "2d62240523b43a25189a370a9462058fc0dace5c6b7f44873b06f7517bb6a0d7",
    "atis.zip": "fe32c37f85a0c07af488b0295dfefde075785d1a74a22800a80029216f6a12df",
    "golden/meta.json": "59cdf41040c8864fae44f692b85d3691bf84e7000dc237b4f0aa4f08e877ab77",
    "devel.jsonl": "00d346b183ecc2d160853cd3dc20e8ccd207d9e1809cf6e2c05182076bd0ecc9",
    "test.jsonl": "fe3449af69b42fda7163345482556066c35a80f7e552a6d67e212a0e2f0783cc",
    # MASSIVE's users report this checksum. The others were computed from copies of the files.
    _MASSIVE_FILE: "4cba5faa11c71437928e17cb1b9b3d8b8e727e7ea363a3a9a8045e19c0491577",
}
_GIT_BLOB_IDS = {
    "slurp.json": "ad41c52d424d81264df61378ca1ae676e5c99eaa",
    "train.jsonl": "c7568b5661ea802c9e41204af3d30ef892dcd5c9",
}


def _define_files(base_url: str, *names: str, path_prefix: str = "") -> tuple[DatasetFile, ...]:
    return tuple(
        DatasetFile(
            f"{base_url}/{name}", path_prefix + name, _SHA256.get(name), _GIT_BLOB_IDS.get(name)
        )
        for name in names
    )


_SLURP_LABEL_FILES = _define_files(_SPOKENCSE_URL, "golden/meta.json") + _define_files(
    _SLURP_URL, "train.jsonl", "devel.jsonl", "test.jsonl", path_prefix="slots/"
)
NAMED_DATASETS = {
    "sample": NamedDataset(()),
    "trec6": NamedDataset(_define_files(_PHONEME_BERT_URL, "trec6.zip")),
    "atis": NamedDataset(_define_files(_PHONEME_BERT_URL, "atis.zip")),
    "slurp": NamedDataset(
        _define_files(_SPOKENCSE_URL, "slurp.json") + _SLURP_LABEL_FILES, slots_from="slots"
    ),
    # The test set of both papers: 10,992 of SLURP's 13,078 recordings, selected by a model.
    "slurp-filtered": NamedDataset(
        _define_files(_SPOKENCSE_URL, "slurp_with_oracle_test.json") + _SLURP_LABEL_FILES,
        slots_from="slots",
    ),
    "massive": NamedDataset(_define_files(_MASSIVE_URL, _MASSIVE_FILE)),
}


def get_dataset_directory(name: str) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("SLUTUNE_DATA") or Path(cache_home, "slutune", "data")
    return Path(root).expanduser().absolute() / name


def download_dataset(name: str) -> Path:
    """Return the file or directory that contains the rows of the data set `name`.

    A cached file is verified against its checksum on every call, and needs no network access.
    """
    files, directory = NAMED_DATASETS[name].files, get_dataset_directory(name)
    if not files:
        return Path(__file__).with_name(name)
    for index, file in enumerate(files):
        try:
            _retrieve_file(file, directory / file.path)
        except (OSError, ValueError) as error:
            raise _create_download_error(name, error, files[index:]) from error
    data_path = directory / files[0].path
    return _extract_archive(data_path) if data_path.name.endswith(".tar.gz") else data_path


def _retrieve_file(file: DatasetFile, path: Path) -> None:
    import pooch

    def download_file(url: str, temporary_path: str, _: object) -> None:
        print(f"Downloading {url}", file=sys.stderr)
        pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)(url, temporary_path, None)
        if file.git_blob_id and _compute_git_blob_id(Path(temporary_path)) != file.git_blob_id:
            raise ValueError(f"The git blob id of {url} is not {file.git_blob_id}.")
        if not (file.sha256 or file.git_blob_id):
            _validate_json(Path(temporary_path), path.suffix)

    with _suppress_pooch_logs():
        if file.git_blob_id and path.exists() and _compute_git_blob_id(path) != file.git_blob_id:
            # pooch cannot verify a blob id. The cached file stays until its replacement is valid.
            new_name = f"{path.name}.new"
            pooch.retrieve(file.url, None, new_name, path.parent, downloader=download_file)
            path.with_name(new_name).replace(path)
        pooch.retrieve(file.url, file.sha256, path.name, path.parent, downloader=download_file)


def _compute_git_blob_id(path: Path) -> str:
    """Return the result of `git hash-object`: the SHA-1 of a header and the content."""
    header = f"blob {path.stat().st_size}\0".encode()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.sha1(header)).hexdigest()


@contextmanager
def _suppress_pooch_logs() -> Iterator[None]:
    """Filter out pooch's messages below ERROR, without changing its process-wide log level."""
    import pooch

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = pooch.get_logger()
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


def _validate_json(path: Path, suffix: str) -> None:
    """Raise `ValueError` for a truncated file or a proxy's error page, so that it is not cached."""
    with path.open("rb") as stream:
        for document in stream if suffix == ".jsonl" else [stream.read()]:
            json.loads(document)


def _create_download_error(
    name: str, error: Exception, remaining_files: tuple[DatasetFile, ...]
) -> UserError:
    """List the URL and path of each missing file. `remaining_files[0]` is the one that failed."""
    import requests

    directory = get_dataset_directory(name)
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        reason = "there is no connection"
    elif isinstance(error, OSError):
        reason = f"{error.strerror or error!s:.200}"
    else:
        reason = "the response is not the published file; its checksum or its format is invalid"
    failed_file, *later_files = remaining_files
    missing_files = [file for file in later_files if not (directory / file.path).exists()]
    lines = [f"Can't download '{name}': {reason}. Download these files manually:"]
    lines += [
        f"  {file.url}\n    as {directory / file.path}" for file in (failed_file, *missing_files)
    ]
    return UserError("\n".join(lines))


def _extract_archive(archive: Path) -> Path:
    """Extract the JSON Lines files of `archive` into its sibling directory `data`, and return it.

    `pooch.Untar` is not atomic and keeps the archive's subdirectories, so it writes to a temporary
    directory. The final rename is atomic: the existence of `data` marks a finished extraction.
    """
    import pooch

    data_directory = archive.with_name("data")
    if data_directory.is_dir():
        return data_directory
    try:
        with tempfile.TemporaryDirectory(dir=archive.parent) as temporary, _suppress_pooch_logs():
            untar = pooch.Untar(extract_dir=str(Path(temporary, "archive")))
            staging_directory = Path(temporary, "data")
            staging_directory.mkdir()
            for path in map(Path, untar(str(archive), "download", None)):
                if path.suffix == ".jsonl":
                    path.move_into(staging_directory)
            staging_directory.rename(data_directory)
    except (OSError, tarfile.TarError) as error:
        if not data_directory.is_dir():  # If it exists, a concurrent process has extracted it.
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"Can't extract {archive}: {reason}.") from error
    return data_directory
