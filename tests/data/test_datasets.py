"""Tests of the named data sets, which are downloaded from a local HTTP server."""

import errno
import hashlib
import json
import os
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from data_fixtures import build_slurp_row, build_spokencse_files, write_files
from slutune.core.errors import UserError
from slutune.data.config import DataConfig
from slutune.data.dataset import read_dataset
from slutune.data.datasets import NAMED_DATASETS, download_dataset
from slutune.data.table import get_languages, get_slots
from slutune.spec.resolved import load_spec

MASSIVE_FILE_NAMES = ["hi-IN.jsonl", "ta-IN.jsonl", "te-IN.jsonl"]


class FileServer:
    def __init__(self, directory, monkeypatch):
        self.directory, self.monkeypatch = directory, monkeypatch
        handler = partial(SimpleHTTPRequestHandler, directory=directory)
        self.http_server = HTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.http_server.server_port}"
        threading.Thread(target=self.http_server.serve_forever, args=[0.01], daemon=True).start()

    def serve_dataset(self, name, contents):
        """Serve `contents`, and patch the URLs and checksums of the data set `name` to match."""
        write_files(self.directory, contents)

        def redirect_file(file):
            content = (self.directory / file.path).read_bytes()
            blob = b"blob %d\0%b" % (len(content), content)
            return replace(
                file,
                url=f"{self.url}/{file.path}",
                sha256=file.sha256 and hashlib.sha256(content).hexdigest(),
                git_blob_id=file.git_blob_id and hashlib.sha1(blob).hexdigest(),
            )

        files = tuple(map(redirect_file, NAMED_DATASETS[name].files))
        self.monkeypatch.setitem(NAMED_DATASETS, name, replace(NAMED_DATASETS[name], files=files))

    def close(self):
        self.http_server.shutdown()
        self.http_server.server_close()


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUTUNE_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = FileServer(tmp_path / "server", monkeypatch)
    yield server
    server.close()


def build_archive(directory, archive_format, files):
    archive_path = shutil.make_archive(directory, archive_format, write_files(directory, files))
    return Path(archive_path).read_bytes()


@pytest.fixture
def trec6(server, tmp_path):
    lines = "".join(f"question {index}\n" for index in range(40))
    files = {
        "trec6/train/text_original.txt": lines,
        "trec6/train/en.classification.txt": lines,
        "trec6/train/labels.classification.txt": "HUM\nLOC\n" * 20,
    }
    server.serve_dataset("trec6", {"trec6.zip": build_archive(tmp_path / "archive", "zip", files)})


@pytest.fixture
def massive(server, tmp_path):
    files = {
        f"1.1/data/{locale}.jsonl": json.dumps({"id": "0", "locale": locale, "utt": "hello"})
        for locale in ("hi-IN", "te-IN")
    }
    files |= {"1.1/data/ta-IN.jsonl": "invalid JSON", "1.1/LICENSE": "CC BY 4.0"}
    archive = build_archive(tmp_path / "archive", "gztar", files)
    server.serve_dataset("massive", {NAMED_DATASETS["massive"].files[0].path: archive})


def test_load_spec_downloads_and_caches_the_data_set(server, trec6):
    resolved_spec = load_spec("quickstart", ["data.path=trec6"])
    server.close()
    assert (resolved_spec.spec.data.path, len(resolved_spec.table)) == ("trec6", 40)
    assert len(read_dataset("trec6")) == 40


def test_connection_error_lists_the_url_and_the_cache_path(server, trec6, tmp_path):
    server.close()
    with pytest.raises(UserError, match="no connection") as error_info:
        read_dataset("trec6")
    *_, url, _, cache_path = str(error_info.value).split()
    assert (url, cache_path) == (f"{server.url}/trec6.zip", str(tmp_path / "cache/trec6/trec6.zip"))
    shutil.copy(server.directory / "trec6.zip", cache_path)
    assert len(read_dataset("trec6")) == 40


def test_file_with_a_checksum_mismatch_is_neither_read_nor_cached(server, trec6, tmp_path):
    read_dataset("trec6")
    write_files(tmp_path, {"cache/trec6/trec6.zip": "corrupt"})
    assert len(read_dataset("trec6")) == 40
    shutil.rmtree(tmp_path / "cache")
    write_files(server.directory, {"trec6.zip": "different content"})
    with pytest.raises(UserError, match="not the published file"):
        read_dataset("trec6")
    assert not list((tmp_path / "cache" / "trec6").iterdir())
    (server.directory / "trec6.zip").unlink()
    with pytest.raises(UserError, match="404"):
        read_dataset("trec6")


def build_slurp_files():
    return build_spokencse_files() | {
        f"slots/{split}.jsonl": json.dumps(build_slurp_row(slurp_id))
        for slurp_id, split in enumerate(["train", "devel", "test"], start=1)
    }


@pytest.mark.parametrize("path", ["slurp.json", "slots/train.jsonl"])
def test_slurp_is_verified_by_git_blob_id_and_includes_slots(server, tmp_path, path):
    files, cache_directory = build_slurp_files(), tmp_path / "cache" / "slurp"
    server.serve_dataset("slurp", files)
    write_files(server.directory, {path: "{}"})
    with pytest.raises(UserError, match="not the published file"):
        read_dataset("slurp")
    assert not (cache_directory / path).exists()
    write_files(server.directory, files)
    write_files(cache_directory, {path: "{}"})
    expected_slots = [[("time", f"at {slurp_id}")] for slurp_id in (1, 2, 3)]
    assert get_slots(read_dataset("slurp")) == expected_slots


def test_filtered_slurp_is_validated_as_json_and_has_the_filtered_test_set(server):
    files, path = build_slurp_files(), "slurp_with_oracle_test.json"
    document = json.loads(files["slurp.json"])
    document["google_test"] = [document.pop("test")]
    server.serve_dataset("slurp-filtered", files | {path: "<html>Sign in</html>"})
    with pytest.raises(UserError, match="not the published file"):
        read_dataset("slurp-filtered")
    write_files(server.directory, {path: json.dumps(document)})
    assert read_dataset("slurp-filtered")["split"].to_pylist() == ["train", "dev", "test"]


def test_massive_is_extracted_and_only_the_requested_languages_are_read(massive):
    config = DataConfig(path="massive", languages={"anchor": "hi-IN", "positive": "te_in"})
    assert get_languages(read_dataset(config)) == ["hi-IN", "te-IN"]


def test_finished_extraction_is_reused(massive, tmp_path, monkeypatch):
    data_directory = download_dataset("massive")
    assert data_directory == tmp_path / "cache" / "massive" / "data"
    monkeypatch.delattr("pooch.Untar")
    assert download_dataset("massive") == data_directory


def test_failed_extraction_is_repeated_without_a_download(server, massive, tmp_path, monkeypatch):
    extract_all = tarfile.TarFile.extractall

    def extract_and_fail(archive, **options):
        extract_all(archive, members=archive.getmembers()[:-1], **options)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(tarfile.TarFile, "extractall", extract_and_fail)
        with pytest.raises(UserError, match=r"Can't extract .*No space left"):
            download_dataset("massive")
    assert not (tmp_path / "cache" / "massive" / "data").exists()
    server.close()
    assert sorted(path.name for path in download_dataset("massive").iterdir()) == MASSIVE_FILE_NAMES


def test_checksums_match_the_published_files(shared_data):
    patterns = ["phoneme-bert/*.zip", "slurp/*.jsonl", "spokencse/meta.json"]
    paths = [path for pattern in patterns for path in shared_data.glob(pattern)]
    checksums = {
        file.path.rpartition("/")[2]: file.sha256
        for dataset in NAMED_DATASETS.values()
        for file in dataset.files
    }
    assert len(paths) == 5
    for path in paths:
        assert checksums[path.name] == hashlib.sha256(path.read_bytes()).hexdigest()
