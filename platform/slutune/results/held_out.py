"""Selects the rows that `slutune evaluate` scores, and verifies that they are still held out."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from slutune.core.errors import StorageError, UserError
from slutune.core.formatting import format_count
from slutune.data import arrays
from slutune.data.config import DataConfig
from slutune.data.dataset import (
    build_splits,
    prepare_dataset,
    read_dataset,
    validate_asr_selection,
)
from slutune.data.intents import prefix_scenarios
from slutune.data.leakage import select_test_rows
from slutune.data.table import (
    count_rows,
    get_intents,
    get_metadata,
    get_references,
    hash_split_texts,
    hash_table,
    select_splits,
)
from slutune.data.training_checksums import contains_training_data, get_trained_mask
from slutune.inference.manifest import Manifest
from slutune.results.identity import SPEC_FILE
from slutune.results.sweep_directory import SWEEP_MANIFEST_FILE, SweepDirectory
from slutune.spec.resolved import load_training_table, read_spec
from slutune.spec.schema import Spec
from slutune.storage.paths import StoragePath
from slutune.text.normalization import FORMAT_1_NORMALIZATION

type SweepFinder = Callable[[], SweepDirectory | None]
"""It is called for a format 1 model, whose manifest has no hashes."""

_NEW_DATA_HINT = "To score new rows, pass a file that contains only those rows."


class EvaluationRows(NamedTuple):
    table: pa.Table
    warnings: list[str]
    is_test_split: bool = True


def read_held_out_rows(spec: Spec, manifest: Manifest, find_sweep: SweepFinder) -> EvaluationRows:
    """Return the test rows of `spec`. Raise UserError if they may include training rows."""
    table = prepare_dataset(spec.data, manifest.normalisation)
    test_rows = select_test_rows(table, spells_numbers=manifest.spells_numbers)
    data_path = spec.data.location
    if manifest.split_hashes:
        stored_hashes = manifest.split_hashes
    elif directory := find_sweep():
        # The stored spec is tried too, because `spec` may select another ASR column or language.
        stored_hashes = _recover_split_hashes(directory, [spec, _read_stored_spec(directory)])
    else:
        message = f"This format 1 model has no {SWEEP_MANIFEST_FILE} to verify {data_path} with."
        if "test" in get_metadata(table).drawn_splits:
            raise UserError(
                f"{message} The test split is sampled, so it may contain training rows. "
                f"Pass the {SPEC_FILE} in the sweep's directory. {_NEW_DATA_HINT}"
            )
        return EvaluationRows(test_rows, [message])

    hashes = hash_split_texts(table)
    if any(hashes[split] != stored_hashes.get(split) for split in ("train", "dev")):
        if not contains_training_data(table, stored_hashes):
            raise _create_changed_data_error(data_path)
        is_trained = get_trained_mask(test_rows, stored_hashes)
    elif hashes["test"] != stored_hashes.get("test"):
        training_texts = get_references(select_splits(table, "train", "dev")).combine_chunks()
        is_trained = arrays.to_mask(pc.is_in(get_references(test_rows), training_texts))
    else:
        return EvaluationRows(test_rows, [])
    return _skip_trained_rows(test_rows, is_trained, data_path)


def read_evaluation_rows(
    config: DataConfig, manifest: Manifest, find_sweep: SweepFinder
) -> EvaluationRows:
    """Return the test split of a data set without a spec, or all of its rows if it has none.

    If the model was trained on the data, the test split is sampled as in its sweep.
    """
    stored_hashes, stored_spec = manifest.split_hashes, None
    is_format_1 = manifest.normalisation == FORMAT_1_NORMALIZATION
    if is_format_1 and not stored_hashes and (directory := find_sweep()):
        if stored_spec := _read_stored_spec(directory):
            moved_data = stored_spec.data.model_copy(update={"path": config.path})
            moved_spec = stored_spec.model_copy(update={"data": moved_data})
            if stored_hashes := _recover_split_hashes(directory, [moved_spec]):
                config = config.resolve_empty_asr()
        stored_hashes = stored_hashes or _recover_split_hashes(directory, [stored_spec])
    table = _read_with_model_labels(config, manifest)
    validate_asr_selection(table, config)
    if count_rows(table)["test"]:
        return EvaluationRows(select_test_rows(table, spells_numbers=manifest.spells_numbers), [])
    if is_format_1 and not stored_hashes:
        if stored_spec and stored_spec.data.location == config.location:
            raise _create_changed_data_error(config.location)
        warning = (
            "This format 1 model does not record its training rows, and its sweep's data was not "
            f"found. If it was trained on {config.location}, the scores include those rows."
        )
        return EvaluationRows(table, [warning], is_test_split=False)

    try:
        split_table = build_splits(table, config)
    except UserError:  # Rows that `data.languages` cannot pair are not the sweep's data.
        return EvaluationRows(table, [], is_test_split=False)
    test_rows = select_test_rows(split_table, spells_numbers=manifest.spells_numbers)
    note = "The model was trained on this data, so only its sampled test split is scored."
    if hash_split_texts(split_table)["train"] == stored_hashes.get("train"):
        return EvaluationRows(test_rows, [note])
    if len(test_rows) and contains_training_data(split_table, stored_hashes):
        rows = _skip_trained_rows(
            test_rows, get_trained_mask(test_rows, stored_hashes), config.location
        )
        return rows._replace(warnings=[note, *rows.warnings])
    warnings = []
    if trained_count := get_trained_mask(table, stored_hashes).sum():
        warnings.append(f"The model's train or dev split has {trained_count:,} of these rows.")
    return EvaluationRows(table, warnings, is_test_split=False)


def _read_with_model_labels(config: DataConfig, manifest: Manifest) -> pa.Table:
    """Read the data so that its intents are named as in the model's training data."""
    if manifest.normalisation == FORMAT_1_NORMALIZATION:
        with suppress(UserError):  # Only the current rules read newer formats.
            if get_intents(table := read_dataset(config.to_format_1(), manifest.normalisation)):
                return table
    table = read_dataset(config, manifest.normalisation)
    # The intents that made the model's names ambiguous may be missing from this data.
    return max(
        (table, prefix_scenarios(table)),
        key=lambda candidate: int(arrays.is_in(candidate["intent"], manifest.intents).sum()),
    )


def _skip_trained_rows(test_rows: pa.Table, is_trained: arrays.Mask, path: str) -> EvaluationRows:
    if is_trained.all():
        raise UserError(f"Every test row of {path} is in train or dev. {_NEW_DATA_HINT}")
    warning = "The data has changed since the sweep."
    if is_trained.any():
        row_count = format_count(int(is_trained.sum()), "row")
        warning += f" Skipped {row_count} whose text is in train or dev."
    return EvaluationRows(test_rows.filter(~is_trained), [warning])


def _create_changed_data_error(data_path: str) -> UserError:
    return UserError(
        f"data.path is {data_path}, which is not the data that the model was trained on, so "
        "its test split may contain training rows. Restore the sweep's data, or specify a "
        f"copy with --set data.path=PATH. {_NEW_DATA_HINT}"
    )


def find_format_1_sweep(
    model_location: str, data_argument: str, output_uri: str, sweep_name: str | None
) -> SweepDirectory | None:
    """Return the format 1 sweep that contains the model, or else that a spec is in or names.

    `sweep_name` is None unless `data_argument` is a spec. A registered model has its sweep's name.
    """
    output_directory = StoragePath.from_uri(output_uri)
    registered_name = re.match(r"models:/([^/@]*)", model_location)
    candidates = [] if registered_name else [StoragePath.from_uri(model_location).parent]
    if sweep_name:
        spec_directory = StoragePath.from_path(Path(data_argument).resolve().parent)
        candidates += [spec_directory, output_directory / sweep_name]
    if registered_name:
        candidates.append(output_directory / registered_name[1])
    for path in candidates:
        directory = SweepDirectory(path.parent, path.name)
        with suppress(StorageError):
            if directory.format == 1:
                return directory
    return None


def _read_stored_spec(directory: SweepDirectory) -> Spec | None:
    with suppress(UserError, StorageError), (directory / SPEC_FILE).as_local_path() as spec_path:
        return read_spec(spec_path)
    return None


def _recover_split_hashes(
    directory: SweepDirectory, specs: Iterable[Spec | None]
) -> dict[str, str]:
    """Return the split hashes of a format 1 sweep, or {} if no spec reproduces its `data_hash`."""
    sweep_manifest = directory.read_manifest()
    assert sweep_manifest is not None
    for spec in filter(None, specs):
        with suppress(UserError, StorageError):
            table = load_training_table(spec, FORMAT_1_NORMALIZATION)
            if hash_table(table) == sweep_manifest.identity["data_hash"]:
                return get_metadata(table).split_hashes
    return {}
