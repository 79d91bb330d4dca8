"""Writes an ensemble as a model directory that contains its members."""

from collections.abc import Sequence

from slutune.inference.ensemble import ENSEMBLE_METHOD
from slutune.inference.manifest import MANIFEST_FILE, Manifest
from slutune.methods.ensemble.selection import EnsembleSelection
from slutune.methods.model_files import (
    MEMBERS_DIRECTORY,
    list_package_files,
    read_manifest,
    verify_model_files,
)
from slutune.storage.paths import StoragePath

_DATA_FIELDS = {
    "intents",
    "languages",
    "normalisation",
    "spells_numbers",
    "precision",
    "split_hashes",
}


def package_ensemble(
    selection: EnsembleSelection, model_directories: Sequence[StoragePath], destination: StoragePath
) -> None:
    """Copy the members from `model_directories`, which has the order of `select_ensemble`'s models.

    They must come from one sweep, so that they have the same intents and preprocessing.
    """
    files: dict[str, bytes | StoragePath] = {}
    for member_index, (model_index, member) in enumerate(selection.members.items()):
        directory = model_directories[model_index]
        verify_model_files(directory, is_published=False)  # The copy gets new checksums.
        manifest = read_manifest(directory).model_copy(update={"temperature": member.temperature})
        member_files = list_package_files(directory, manifest).items()
        files |= {f"{MEMBERS_DIRECTORY}/{member_index}/{name}": file for name, file in member_files}
    ensemble_manifest = Manifest(
        method=ENSEMBLE_METHOD,
        params=selection.to_params().model_dump(),
        temperature=selection.temperature,
        encoders=[],
        **manifest.model_dump(include=_DATA_FIELDS),
    )
    destination.commit_files({**files, MANIFEST_FILE: ensemble_manifest.to_json()})
