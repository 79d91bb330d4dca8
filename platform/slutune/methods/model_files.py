"""Reads, verifies and copies a model directory, which consists of JSON and safetensors files."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from slutune import hub
from slutune.core.config import parse_config
from slutune.core.errors import UserError
from slutune.inference.ensemble import ENSEMBLE_METHOD, EnsembleParams
from slutune.inference.manifest import MANIFEST_FILE, MODEL_FORMAT, WEIGHTS_FILE, Encoder, Manifest
from slutune.methods.base import Method, Saved
from slutune.methods.registry import BUILT_IN_METHODS
from slutune.storage.checksums import (
    CorruptFileError,
    read_checksums,
    read_parsed_file,
    read_verified_file,
    verify_checksum,
)
from slutune.storage.paths import COMMIT_MARKER, StoragePath

if TYPE_CHECKING:
    from torch import Tensor

MEMBERS_DIRECTORY = "members"
"""It holds an ensemble's members by index. The ensemble's commit marker has their checksums."""

_ENCODERS_DIRECTORY = "encoders"
_BUNDLED_ENCODER_PREFIX = f"./{_ENCODERS_DIRECTORY}/"
# The weights and JSON files of these methods already contain their encoder.
_SELF_CONTAINED_METHODS = frozenset({"moe-slu"})


@dataclass(frozen=True, eq=False)
class ModelFiles:
    """The contents of a model directory."""

    manifest: Manifest
    weights: Mapping[str, Tensor]
    files: Mapping[str, bytes]
    """The contents of the JSON files, by file name."""
    encoders: Sequence[Encoder]
    """The manifest's encoders. A bundled one has a local path, valid while this object exists."""
    members: Sequence[ModelFiles] = ()
    """The members of an ensemble, which has no weights, files or encoders of its own."""

    def get_ensemble_params(self) -> EnsembleParams:
        return parse_config(EnsembleParams, self.manifest.params, "params")

    def to_saved(self, method: Method[Any]) -> Saved[Any]:
        params = parse_config(method.params, self.manifest.params, "params")
        return Saved(params, self.manifest.intents, self.encoders, self.weights, self.files)


def read_model_files(directory: StoragePath) -> ModelFiles:
    """Read a model, and verify the checksum of each file but `model.json`, which users may edit."""
    if not (directory / MANIFEST_FILE).exists():
        raise UserError(
            f"{directory} contains no {MANIFEST_FILE}. Specify the model/ directory of a sweep."
        )
    try:
        manifest = read_manifest(directory)
        if manifest.method == ENSEMBLE_METHOD:
            _verify_other_files(directory, verified_names=())
            return ModelFiles(manifest, {}, {}, [], _read_members(directory, manifest))
        return _read_single_model(directory, manifest)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"The model in {directory} is corrupt: {str(error).rstrip('.')}. "
            "Copy it again, or run its sweep again to republish it."
        ) from error


def read_manifest(directory: StoragePath) -> Manifest:
    values = json.loads(directory.read_file(MANIFEST_FILE))
    if values["format"] > MODEL_FORMAT:
        raise UserError(f"{directory} was saved by a newer slutune. Upgrade to load it.")
    return parse_config(Manifest, values)


def verify_model_files(directory: StoragePath, *, is_published: bool) -> None:
    """Raise `CorruptFileError` if a file of the model is corrupt. It does not import torch.

    Users may edit the manifest of a published model, so that only has to be JSON.
    """
    checksums = read_checksums(directory)
    if not is_published and not directory.is_committed():
        raise CorruptFileError(f"{directory} is missing or incomplete.")
    for name, checksum in checksums.items():
        if not (is_published and _is_manifest(name)):
            verify_checksum(directory / name, checksum)
    if not checksums:
        read_verified_file(directory, WEIGHTS_FILE, safetensors.deserialize)
        for name in _list_json_files(directory):
            read_verified_file(directory, name, json.loads)
    for name in {MANIFEST_FILE, *filter(_is_manifest, checksums)}:
        read_parsed_file(directory, name, json.loads)


def is_model_intact(directory: StoragePath, *, is_published: bool = False) -> bool:
    try:
        verify_model_files(directory, is_published=is_published)
    except CorruptFileError:
        return False
    return True


def is_manifest_edited(directory: StoragePath) -> bool:
    """Return whether a `model.json` differs from its checksum, if it has one."""
    with suppress(CorruptFileError):  # A corrupt model is republished, and never registered.
        return any(
            (directory / name).compute_checksum() != expected_checksum
            for name, expected_checksum in read_checksums(directory).items()
            if _is_manifest(name) and (directory / name).exists()
        )
    return False


def package_model(source: StoragePath, manifest: Manifest, destination: StoragePath) -> None:
    """Copy the model in `source` with `manifest`, and bundle each encoder that is a directory."""
    destination.commit_files(list_package_files(source, manifest))


def list_package_files(source: StoragePath, manifest: Manifest) -> dict[str, bytes | StoragePath]:
    """Map each relative path that `package_model` writes to its content or its source file."""
    files: dict[str, bytes | StoragePath] = {
        path: source / path
        for path in source.list_file_paths()
        if path not in (MANIFEST_FILE, COMMIT_MARKER) and not path.startswith(".")
    }
    encoders = list(manifest.encoders)
    for index, encoder in enumerate(manifest.encoders):
        if Path(encoder.model).is_absolute() and manifest.method not in _SELF_CONTAINED_METHODS:
            for path in hub.list_loaded_files(Path(encoder.model)):
                files[f"{_ENCODERS_DIRECTORY}/{index}/{path.name}"] = StoragePath.from_path(path)
            changes = {"model": f"{_BUNDLED_ENCODER_PREFIX}{index}", "revision": None}
            encoders[index] = encoder.model_copy(update=changes)
    return files | {MANIFEST_FILE: manifest.model_copy(update={"encoders": encoders}).to_json()}


def compute_model_bytes(directory: StoragePath) -> int:
    """Return the size of `directory`, plus that of the frozen encoders that it does not contain."""
    manifest = read_manifest(directory)
    manifests = [manifest]
    if manifest.method == ENSEMBLE_METHOD:
        manifests = list(map(read_manifest, _list_member_directories(directory, manifest)))
    encoder_files = {
        path
        for manifest in manifests
        if manifest.method not in _SELF_CONTAINED_METHODS
        for encoder in manifest.encoders
        if not encoder.model.startswith(_BUNDLED_ENCODER_PREFIX)
        for path in hub.list_loaded_files(
            hub.download_model(encoder.model, encoder.revision, allow_pickle=encoder.allow_pickle)
        )
    }
    return directory.get_size() + sum(path.stat().st_size for path in encoder_files)


def _read_single_model(directory: StoragePath, manifest: Manifest) -> ModelFiles:
    import safetensors.torch

    weights = read_verified_file(directory, WEIGHTS_FILE, safetensors.torch.load)
    if invalid_names := [name for name, tensor in weights.items() if not _is_finite(tensor)]:
        raise ValueError(f"{min(invalid_names)} in {WEIGHTS_FILE} contains NaN or infinity")
    files = {MANIFEST_FILE: directory.read_file(MANIFEST_FILE)}
    for name in _list_json_files(directory):
        files[name] = read_verified_file(directory, name, _validate_json)
    _verify_other_files(directory, verified_names=[WEIGHTS_FILE, *files])
    return _resolve_encoders(directory, ModelFiles(manifest, weights, files, manifest.encoders))


def _read_members(directory: StoragePath, manifest: Manifest) -> list[ModelFiles]:
    members = []
    for index, member_directory in enumerate(_list_member_directories(directory, manifest)):
        member = read_manifest(member_directory)
        if member.method not in BUILT_IN_METHODS:
            raise ValueError(f"the method of member {index}, {member.method}, is not built in")
        # The names may differ, because users may rename intents in the ensemble's manifest.
        if len(member.intents) != len(manifest.intents):
            raise ValueError(f"member {index} and the ensemble have different intent counts")
        members.append(_read_single_model(member_directory, member))
    return members


def _list_member_directories(directory: StoragePath, manifest: Manifest) -> list[StoragePath]:
    member_count = len(parse_config(EnsembleParams, manifest.params, "params").members)
    return [directory / MEMBERS_DIRECTORY / index for index in range(member_count)]


def _verify_other_files(directory: StoragePath, verified_names: Collection[str]) -> None:
    for name, checksum in read_checksums(directory).items():
        if name not in verified_names and not _is_manifest(name):
            verify_checksum(directory / name, checksum)


def _is_manifest(relative_path: str) -> bool:
    return relative_path.rpartition("/")[2] == MANIFEST_FILE


def _resolve_encoders(directory: StoragePath, model_files: ModelFiles) -> ModelFiles:
    """Give each bundled encoder an absolute path. Download it if `directory` is not local."""
    encoders = list(model_files.encoders)
    resolved_files = replace(model_files, encoders=encoders)
    for index, encoder in enumerate(encoders):
        if encoder.model.startswith(_BUNDLED_ENCODER_PREFIX):
            encoder_directory = directory / encoder.model.removeprefix("./")
            local_path = encoder_directory.path
            if directory.scheme:
                local_path = tempfile.mkdtemp()
                weakref.finalize(resolved_files, shutil.rmtree, local_path, ignore_errors=True)
                encoder_directory.copy_to(StoragePath.from_path(Path(local_path)))
            encoders[index] = encoder.model_copy(update={"model": local_path})
    return resolved_files


def _list_json_files(directory: StoragePath) -> list[str]:
    names = directory.list_files()
    return [name for name in names if name.endswith(".json") and name != MANIFEST_FILE]


def _validate_json(content: bytes) -> bytes:
    json.loads(content)
    return content


def _is_finite(tensor: Tensor) -> bool:
    # The sum is faster than the elementwise test, but can overflow.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
