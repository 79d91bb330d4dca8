"""A least-recently-used cache of stage outputs, keyed by a hash of all their inputs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from slutune.core.hashing import hash_json
from slutune.storage.lease import Lease, LeaseHeldError, acquire_lease, raise_lease_held
from slutune.storage.paths import StoragePath

_ACCESS_MARKER_SUFFIX = ".used"


@dataclass(frozen=True)
class StageStore:
    root: StoragePath
    capacity_bytes: float = float("inf")
    """The size limit that `evict_entries` enforces."""

    def get_entry(self, stage_type: str, key: Any) -> StoragePath:
        """Return the directory for `key`, a JSON value that holds every input of the stage."""
        return self.root / stage_type / hash_json(key)

    @contextmanager
    def lock_entry(self, entry: StoragePath, *, wait: bool = True) -> Iterator[None]:
        """Prevent other processes from computing or evicting `entry`, and record the access.

        Raise `LeaseHeldError` if `entry` is already locked and `wait` is false.
        """
        with _acquire_entry_lease(entry, wait=wait):
            entry.parent.write_file(f".{entry.name}{_ACCESS_MARKER_SUFFIX}", b"")
            yield

    def evict_entries(self) -> None:
        """Delete the least recently used unlocked entries until the rest fit `capacity_bytes`."""
        # Only entries with an access marker are evicted, so a user's files are never deleted.
        accesses = sorted(
            (marker.mtime_ns, stage_type, marker.base_name[1 : -len(_ACCESS_MARKER_SUFFIX)])
            for stage_type in self.root.list_names()
            for marker in (self.root / stage_type).list_entries()
            if marker.base_name.endswith(_ACCESS_MARKER_SUFFIX)
        )
        entries = [self.root / stage_type / name for _, stage_type, name in accesses]
        entry_sizes = {entry.path: entry.get_size() for entry in entries}
        excess_bytes = sum(entry_sizes.values()) - self.capacity_bytes
        for entry in entries:
            if excess_bytes <= 0:
                return
            with suppress(LeaseHeldError), _acquire_entry_lease(entry, wait=False):
                entry.remove_children()  # deletes each subdirectory's commit marker first
                entry.remove_tree()
                (entry.parent / f".{entry.name}{_ACCESS_MARKER_SUFFIX}").remove_tree()
                excess_bytes -= entry_sizes[entry.path]


def _acquire_entry_lease(entry: StoragePath, *, wait: bool) -> AbstractContextManager[Lease]:
    directory = entry.parent / f".{entry.name}.claims"
    return acquire_lease(directory) if wait else acquire_lease(directory, on_wait=raise_lease_held)
