"""Read-only access to a `pyarrow.fs` file system through the interface of `pathlib.Path`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from pyarrow import fs


@dataclass(frozen=True)
class RemotePath:
    """The subset of `pathlib.Path` that the data readers use."""

    filesystem: fs.FileSystem
    path: PurePosixPath
    scheme: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"  # not the original URI, which may contain a password

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.filesystem, self.path / name, self.scheme)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.filesystem, self.path.parent, self.scheme)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def get_info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(str(self.path))

    def exists(self) -> bool:
        return self.get_info().type != fs.FileType.NotFound

    def is_dir(self) -> bool:
        return self.get_info().type == fs.FileType.Directory

    def iterdir(self) -> Iterator[RemotePath]:
        entries = self.filesystem.get_file_info(fs.FileSelector(str(self.path)))
        return (self / entry.base_name for entry in entries)

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_stream(str(self.path), compression=None) as file:
            return file.read()
