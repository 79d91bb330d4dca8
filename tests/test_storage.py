"""Storage paths and leases, on a disk and on a real S3 server."""

import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from services import run_s3
from slutune.core.errors import StorageError, UserError
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage import lease
from slutune.storage.checksums import CorruptFileError, read_verified_file
from slutune.storage.lease import LeaseLostError, acquire_lease, list_lease_owners, raise_lease_held
from slutune.storage.paths import StoragePath
from slutune.storage.uris import redact_credentials

ACQUIRE_LEASE_AND_CRASH_SCRIPT = """
import os, signal, sys
from slutune.storage.lease import acquire_lease
from slutune.storage.paths import StoragePath

with acquire_lease(StoragePath.from_uri(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    with (
        run_s3(tmp_path_factory.mktemp("s3")) as environment,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.cluster)])
def root(request, tmp_path):
    if request.param == "disk":
        return StoragePath.from_uri(tmp_path / "a café")
    request.getfixturevalue("s3_server")
    return StoragePath.from_uri(f"s3://sweeps/{uuid.uuid4().hex}/") / "a café"


@pytest.fixture
def short_lease_timeout(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(lease, "_RENEWAL_INTERVAL_SECONDS", 0.2)


def test_list_committed_excludes_a_directory_without_a_commit_marker(root):
    (root / "partial").write_file("a", b"1")
    (root / "complete").commit_files({"old": b"1"})
    (root / "complete").commit_files({"a": b"22", "b": b""})
    assert root.list_names() == ["complete", "partial"]
    assert root.list_committed() == ["complete"]
    assert root.get_size() == 3 + len((root / "complete").read_file("COMMITTED"))


def test_as_local_path_yields_a_directory_or_a_file(root):
    root.commit_files({"a": b"22", "b": b""})
    with root.as_local_path() as directory, (root / "a").as_local_path() as file:
        assert (directory / "a").read_bytes() == file.read_bytes() == b"22"


def test_nested_files_are_committed_verified_and_downloaded(root):
    root.parent.write_file("source", b"22")
    root.commit_files({"a": b"1", "b/c": root.parent / "source"})
    with root.as_local_path() as directory:
        assert read_verified_file(StoragePath.from_path(directory), "b/c", bytes) == b"22"
    (root / "b").write_file("c", b"23")
    with pytest.raises(CorruptFileError, match="b/c is corrupt: its checksum differs"):
        read_verified_file(root, "b/c", bytes)
    (root / "a").remove_tree()
    with pytest.raises(CorruptFileError, match="a is missing"):
        read_verified_file(root, "a", bytes)


def test_move_to_creates_the_parent_directory(root):
    (root / "source").write_file("a", b"1")
    (root / "source/a").move_to(root / "destination/b")
    assert (root / "destination").read_file("b") == b"1"


def test_read_file_raises_storage_error_after_remove_tree(root):
    directory = root / "removed"
    directory.commit_files({"a": b"22"})
    directory.remove_tree()
    assert not directory.exists()
    with pytest.raises(StorageError, match=r"Can't read .*a café/removed/a"):
        directory.read_file("a")


def test_acquire_lease_is_mutually_exclusive(root):
    events = []

    def run_critical_section(task_index):
        with acquire_lease(root):
            events.append(task_index)
            time.sleep(0.02)
            events.append(task_index)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_critical_section, range(8)))
    assert events[::2] == events[1::2]
    assert sorted(events[::2]) == list(range(8))
    assert not list_lease_owners(root)


def test_sweep_lease_rejects_a_second_local_or_remote_driver(root, short_lease_timeout):
    directory, warnings = SweepDirectory(root, "tiny"), []

    def assert_lease_is_rejected():
        with (
            pytest.raises(UserError, match="already running"),
            directory.acquire_lease(warnings.append),
        ):
            pass

    with directory.acquire_lease(warnings.append):
        assert_lease_is_rejected()
        assert not warnings
        [owner] = list_lease_owners(directory.lease_directory)
        owner.lock_file.unlink()  # simulates an owner on another host
        assert_lease_is_rejected()


@pytest.mark.parametrize("is_remote", [False, True])
def test_lease_of_a_killed_owner_expires_immediately_if_local_or_else_after_the_timeout(
    root, short_lease_timeout, is_remote
):
    directory, warnings = SweepDirectory(root, "tiny"), []
    lease_directory = directory.lease_directory
    subprocess.run([sys.executable, "-c", ACQUIRE_LEASE_AND_CRASH_SCRIPT, str(lease_directory)])
    [killed_owner] = list_lease_owners(lease_directory)
    if is_remote:
        killed_owner.lock_file.unlink()
    with directory.acquire_lease(warnings.append):
        [new_owner] = list_lease_owners(lease_directory)
    assert len(warnings) == is_remote
    if is_remote:
        assert new_owner.renewed_at - killed_owner.renewed_at >= lease.LEASE_TIMEOUT_SECONDS
    assert not killed_owner.lock_file.exists()


def test_verify_ownership_raises_after_another_process_acquires_the_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(lease, "_RENEWAL_INTERVAL_SECONDS", 999)  # simulates a suspended process
    directory = StoragePath.from_uri(tmp_path)
    with acquire_lease(directory) as expired_lease:
        list_lease_owners(directory)[0].lock_file.unlink()
        os.utime(expired_lease.path.path, (0, 0))
        with acquire_lease(directory, on_wait=raise_lease_held):
            time.sleep(lease.LEASE_TIMEOUT_SECONDS / 2)
            with pytest.raises(LeaseLostError):
                expired_lease.verify_ownership()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://key:a/b@c@bucket/x", "s3://bucket/x"),
        ("at http://me:pw@host:5000/x, twice", "at http://host:5000/x, twice"),
        ("https://token@host/x", "https://host/x"),
        ("abfs://box@account/x?sv=1&sig=abc&sp=r", "abfs://box@account/x?sv=1&sp=r"),
        ("http://host:5000/me@home", "http://host:5000/me@home"),
        ("s3://bucket/me@home/12:30", "s3://bucket/me@home/12:30"),
    ],
)
def test_redact_credentials_removes_only_passwords_and_tokens(text, expected):
    assert redact_credentials(text) == expected
