"""Reads Stanza's checkpoints, which are in torch's serialization format from before version 1.6.

Stanza loads them with `weights_only=True`, which torch 2.16 supports only for the zip format, and
`weights_only=False` would run code from the file. This reader constructs nothing but tensors and
containers. The format is five pickles (magic number, version, platform, checkpoint, storage keys),
and then each storage's element count and bytes.
"""

import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

_HEADER_PICKLE_COUNT = 3
_ELEMENT_COUNT_BYTES = 8
_ALLOWED_GLOBALS: dict[str, Any] = {
    "__builtin__.set": set,
    "collections.Counter": lambda *counts: Counter(*counts),
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch.BoolStorage": torch.bool,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, shape, strides, *_: (
        storage.as_strided(shape, strides, offset)
    ),
}


class _CheckpointUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storages: dict[str, Tensor] = {}
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module_name: str, name: str) -> Any:
        if (qualified_name := f"{module_name}.{name}") not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{qualified_name} is not a tensor or a container")
        return _ALLOWED_GLOBALS[qualified_name]

    def persistent_load(self, persistent_id: Any) -> Tensor:
        """Allocate a storage. Its bytes follow the pickles, so `read_checkpoint` fills it later."""
        _, dtype, key, _, element_count, _ = persistent_id
        if key not in self.storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError("the checkpoint is truncated")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]


def read_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        for _ in range(_HEADER_PICKLE_COUNT):
            _CheckpointUnpickler(file).load()
        unpickler = _CheckpointUnpickler(file)
        checkpoint = unpickler.load()
        for key in _CheckpointUnpickler(file).load():
            file.seek(_ELEMENT_COUNT_BYTES, os.SEEK_CUR)
            storage = unpickler.storages[key].numpy()
            if file.readinto(storage.data) != storage.nbytes:
                raise pickle.UnpicklingError("the checkpoint is truncated")
    return checkpoint


@contextmanager
def patch_torch_load() -> Iterator[None]:
    """Make `torch.load` use `read_checkpoint` for the old format. Stanza has no hook for this."""
    torch_load = torch.load

    def load_checkpoint(path: str, *args: Any, **kwargs: Any) -> Any:
        if zipfile.is_zipfile(path):
            return torch_load(path, *args, **kwargs)
        return read_checkpoint(Path(path))

    torch.load = load_checkpoint  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.load = torch_load
