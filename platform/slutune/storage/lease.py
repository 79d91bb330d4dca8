"""Mutual exclusion between hosts that share only a directory, on a disk or on S3.

A process writes a uniquely named lease file and then lists the directory. Of two concurrent
processes, at least one therefore lists the other's file and backs off. The owner rewrites its file
as a heartbeat. It also locks a file in the /tmp of its host, so that other processes on that host
detect its exit without waiting for the timeout.
"""

import fcntl
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from slutune.core.errors import SlutuneError, StorageError, SweepError
from slutune.core.periodic import run_periodically
from slutune.storage.paths import StoragePath

LEASE_TIMEOUT_SECONDS = 60
"""The time without a renewal after which the lease of an owner on another host expires."""
_RENEWAL_INTERVAL_SECONDS = 5
_MAX_BACKOFF_SECONDS = 1


class LeaseHeldError(SlutuneError):
    """Failure to acquire a lease that has another owner. The message is that owner's host name."""


class LeaseLostError(SweepError):
    """Loss of a lease that expired and was acquired by another process."""


@dataclass(frozen=True)
class LeaseOwner:
    name: str
    """The name of the lease file: UUID@HOST."""
    renewed_at: float
    """The Unix time of the last renewal, by the clock of the storage."""

    @property
    def host(self) -> str:
        return self.name.partition("@")[2]

    @property
    def lock_file(self) -> Path:
        return Path(f"/tmp/.slutune-{self.name}")  # not TMPDIR, which may differ between processes

    def is_alive_locally(self) -> bool | None:
        """Return whether `lock_file` is locked, or None if the owner is on another host."""
        try:
            with self.lock_file.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def is_alive(self, now: float) -> bool:
        """Check the lock file of a local owner, or the lease timeout of a remote one."""
        if (is_locked := self.is_alive_locally()) is not None:
            return is_locked
        return now - self.renewed_at < LEASE_TIMEOUT_SECONDS


class Lease:
    def __init__(self, directory: StoragePath) -> None:
        self._directory = directory
        self._renewal_lock = threading.Lock()
        self._owner = LeaseOwner(f"{uuid.uuid4().hex}@{socket.gethostname()}", time.time())
        self._renewed_at = self._owner.renewed_at
        self.path = directory / self._owner.name

    def verify_ownership(self) -> None:
        """Raise `LeaseLostError` if the lease was lost, for example during a long suspension.

        Call it before each write that the lease protects.
        """
        if time.time() - self._renewed_at > LEASE_TIMEOUT_SECONDS / 2:
            self._renew_lease()

    @contextmanager
    def _attempt_acquisition(self) -> Iterator[LeaseOwner | None]:
        """Yield None and hold the lease until exit, or yield the conflicting owner."""
        with ExitStack() as stack:
            with suppress(OSError):  # without a lock file, other processes apply the timeout
                fcntl.flock(stack.enter_context(self._owner.lock_file.open("w")), fcntl.LOCK_EX)
            stack.callback(self._release_lease)
            self._directory.write_file(self._owner.name, b"")
            owners = {owner.name: owner for owner in list_lease_owners(self._directory)}
            # Use the storage's timestamp, so that clock skew between hosts has no effect.
            now = owners.pop(self._owner.name).renewed_at
            conflicting_owner = next(
                (owner for owner in owners.values() if owner.is_alive(now)), None
            )
            if conflicting_owner is None:
                for expired_owner in owners.values():
                    (self._directory / expired_owner.name).remove_tree()
                    with suppress(OSError):
                        expired_owner.lock_file.unlink()
                stack.enter_context(
                    run_periodically(_RENEWAL_INTERVAL_SECONDS, self._send_heartbeat)
                )
            yield conflicting_owner

    def _renew_lease(self) -> None:
        with self._renewal_lock:
            if not self.path.exists():
                raise LeaseLostError(
                    f"The lease on {self._directory.parent} was lost: another process acquired "
                    "it, or the directory was deleted."
                )
            started_at = time.time()
            self._directory.write_file(self._owner.name, b"")
            self._renewed_at = started_at

    def _send_heartbeat(self) -> None:
        try:
            self._renew_lease()
        except LeaseLostError:
            self._renewed_at = 0  # the next `verify_ownership` call raises the error
        except StorageError:
            pass  # `verify_ownership` raises the error if it persists

    def _release_lease(self) -> None:
        # If the lease file cannot be deleted, the unlocked lock file remains and marks it expired.
        with suppress(StorageError):
            self.path.remove_tree()
            self._owner.lock_file.unlink(missing_ok=True)


def list_lease_owners(directory: StoragePath) -> list[LeaseOwner]:
    """Return the owner of each lease file in `directory`, including expired leases."""
    return [
        LeaseOwner(entry.base_name, entry.mtime_ns / 1e9)
        for entry in directory.list_entries()
        if entry.is_file and not entry.base_name.startswith(".")
    ]


@contextmanager
def acquire_lease(
    directory: StoragePath, on_wait: Callable[[LeaseOwner], None] = lambda _: None
) -> Iterator[Lease]:
    """Block until the lease is acquired, and hold it until the context exits.

    `on_wait` receives the current owner after each failed attempt. It can raise to stop waiting.
    """
    backoff_seconds = _MAX_BACKOFF_SECONDS / 16
    while True:
        lease = Lease(directory)
        with lease._attempt_acquisition() as conflicting_owner:
            if conflicting_owner is None:
                yield lease
                return
        on_wait(conflicting_owner)
        # Jitter prevents two processes from retrying at the same times.
        time.sleep(random.SystemRandom().uniform(backoff_seconds / 2, backoff_seconds))
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)


def raise_lease_held(owner: LeaseOwner) -> None:
    """Raise `LeaseHeldError`. Pass it as `on_wait` to make `acquire_lease` non-blocking."""
    raise LeaseHeldError(owner.host)
