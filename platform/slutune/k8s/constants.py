"""Constants that the command line can import without loading the rest of the package."""

from pathlib import PurePosixPath

SHARED_DIRECTORY = PurePosixPath("/shared")
"""The mount path of the shared volume in every Ray pod."""
MAX_WORKER_PODS = 10_000
