"""A sweep's identity, which prevents two different sweeps from sharing one directory."""

import io
import json
import os
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML

from slutune.core.errors import UserError
from slutune.core.formatting import format_names
from slutune.data.table import get_metadata, hash_table
from slutune.inference.manifest import Encoder
from slutune.results.sweep_directory import (
    DATABASE_URL_VARIABLE,
    NAME_CONFLICT_HINT,
    SEARCH_STUDY,
    SWEEP_MANIFEST_FILE,
    SweepDirectory,
    SweepManifest,
)
from slutune.spec.resolved import ResolvedSpec
from slutune.storage.uris import redact_credentials

SPEC_FILE = "spec.yaml"


def compute_identity(resolved_spec: ResolvedSpec) -> dict[str, Any]:
    """Return everything that determines a trial's value. Budgets and resources do not."""
    spec = resolved_spec.spec
    identity = {
        "data_hash": hash_table(resolved_spec.table),
        "data.labelled_fraction": spec.data.labelled_fraction,
        "tagger": spec.tagger.identity(),
        "search.objective": spec.search.objective,
        "search.seed": spec.search.seed,
    }
    if spec.candidates:
        identity["candidates"] = [candidate.name for candidate in resolved_spec.candidates]
    for candidate in resolved_spec.candidates:
        prefix, space = get_identity_prefix(candidate.key), candidate.space
        searched = {name: dimension.to_spec_entry() for name, dimension in space.searched.items()}
        identity |= {
            f"{prefix}method": candidate.method_name,
            f"{prefix}encoders": [e.model_dump(exclude_defaults=True) for e in candidate.encoders],
            **{f"{prefix}params.{name}": value for name, value in (space.fixed | searched).items()},
        }
    return identity


def get_identity_prefix(candidate_key: str) -> str:
    # A custom method's name has a colon, which MLflow rejects in the name of a parameter.
    return f"candidates.{candidate_key.replace(':', '.')}." if candidate_key else ""


def get_encoder_revisions(
    directory: SweepDirectory, resolved_spec: ResolvedSpec
) -> list[str | None]:
    """Return the revisions that a resumed sweep started with, or else the spec's."""
    manifest = directory.read_manifest()
    if manifest:
        return manifest.revisions
    return [encoder.revision for encoder in resolved_spec.encoders]


def validate_resumable(directory: SweepDirectory, resolved_spec: ResolvedSpec) -> None:
    """Raise UserError if `directory` holds a sweep that `resolved_spec` cannot resume."""
    manifest = directory.read_manifest()
    if manifest is None:
        return
    if manifest.database and not os.environ.get(DATABASE_URL_VARIABLE):
        raise UserError(
            f"{directory} stores its trials in PostgreSQL. "
            f"Set {DATABASE_URL_VARIABLE} to the database that it started with."
        )
    if not manifest.database and not (directory / f"{SEARCH_STUDY}.db").exists():
        raise UserError(f"{directory} has no {SEARCH_STUDY}.db. Restore it, or start a new sweep.")
    # A parameter that a later release added had its default value when the sweep started.
    defaults = {
        f"{get_identity_prefix(candidate.key)}params.{name}": value
        for candidate in resolved_spec.candidates
        for name, value in candidate.space.defaults.items()
    }
    stored, current = defaults | manifest.identity, compute_identity(resolved_spec)
    # These keys determine which others exist, so a change of one is shown alone.
    structural_keys = [
        key for key in ("method", "candidates") if stored.get(key) != current.get(key)
    ]
    changes = [
        f"  {key} was {_format_value(stored.get(key))} and is now {_format_value(current.get(key))}"
        for key in structural_keys or current | stored
        if stored.get(key) != current.get(key)
    ]
    is_data_changed = stored["data_hash"] != current["data_hash"]
    if changes:
        raise UserError(
            "\n".join([f"{directory} holds a different sweep:", *changes])
            + (_describe_columns(resolved_spec) if is_data_changed else "")
            + "\nTo resume it, restore the earlier values. If the change is intended, its trials "
            f"are not comparable with new ones. {NAME_CONFLICT_HINT} Its results stay unchanged."
        )


def initialize_sweep(
    directory: SweepDirectory, resolved_spec: ResolvedSpec, encoders: Sequence[Encoder]
) -> None:
    """Write `sweep.json` once, and `spec.yaml` with the latest overrides and absolute paths."""
    if not directory.read_manifest():
        manifest = SweepManifest(
            id=directory.id,
            name=resolved_spec.spec.name,
            database=directory.uses_database,
            identity=compute_identity(resolved_spec),
            revisions=[encoder.revision for encoder in encoders],
            normalisation=get_metadata(resolved_spec.table).normalization,
        )
        directory.write_record(SWEEP_MANIFEST_FILE, manifest)
    document = resolved_spec.spec.model_dump(mode="json", exclude_unset=True)
    for key in document["data"].keys() & {"path", "slots_from"}:
        document["data"][key] = _redact_paths(document["data"][key])
    stream = io.BytesIO()
    YAML().dump(document, stream)
    directory.root.write_file(SPEC_FILE, stream.getvalue())


def _redact_paths(value: str | list[str] | None) -> str | list[str] | None:
    if isinstance(value, list):
        return list(map(redact_credentials, value))
    return value and redact_credentials(value)


def _describe_columns(resolved_spec: ResolvedSpec) -> str:
    metadata = get_metadata(resolved_spec.table)
    roles = [f"{role}={'/'.join(names)}" for role, names in metadata.columns.items()]
    return (
        "\nCheck data.path, data.columns and the file's header for a mistyped name. Columns read: "
        f"{format_names(roles)}. Not read: {format_names(metadata.ignored_columns)}."
    )


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
