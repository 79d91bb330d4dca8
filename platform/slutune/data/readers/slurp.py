"""Converts the records of SLURP (Bastianelli et al. 2020) and of SpokenCSE.

SpokenCSE adds ASR hypotheses to SLURP's utterances.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from slutune.core.errors import UserError
from slutune.data import columns
from slutune.data.config import DataConfig
from slutune.data.names import SPLIT_ALIASES, detect_split
from slutune.data.raw_table import RawTable
from slutune.data.records import read_text
from slutune.data.sources import Source
from slutune.text.normalization import FORMAT_1_NORMALIZATION, normalize_text

type _Fields = dict[str, Any]

SPOKENCSE_FILE = "slurp.json"
# The key of each recognizer's test set. "wave2vec" is the upstream spelling.
_TEST_SET_KEYS = {"google": "google_test", "wav2vec2": "wave2vec_test"}


def is_slurp_table(table: RawTable) -> bool:
    return {"slurp_id", "sentence", "tokens", "entities"} <= table.columns.keys()


def convert_slurp_table(table: RawTable, file: Source) -> RawTable:
    table.split = detect_split(file.stem)
    return _convert_rows(table, _convert_slurp_row, "SLURP")


def _convert_slurp_row(fields: _Fields) -> _Fields:
    """Omit `intent`, which is incorrect in some records. `scenario` and `action` are the label."""
    words = [token["surface"] for token in fields["tokens"]]
    # SLURP splits "what's" into two tokens. The tagger computes the POS tags of such a sentence.
    # The version is fixed, because `parse_pos_tags` realigns the tags for any later one.
    sentence_words = normalize_text(fields["sentence"], FORMAT_1_NORMALIZATION).split()
    is_aligned = [normalize_text(word, FORMAT_1_NORMALIZATION) for word in words] == sentence_words
    return {
        **{name: fields[name] for name in ("slurp_id", "sentence", "scenario", "action")},
        "slots": [
            {"type": slot["type"], "value": " ".join(words[index] for index in slot["span"])}
            for slot in fields["entities"]
        ],
        "pos": [token.get("pos") for token in fields["tokens"]] if is_aligned else None,
    }


def is_spokencse_document(document: _Fields) -> bool:
    train_records = document.get("train")
    record = train_records[0] if isinstance(train_records, list) and train_records else None
    return isinstance(record, dict) and {"golden", "scenario", "action"} <= record.keys()


def extract_spokencse_splits(
    document: _Fields, file: Source, config: DataConfig
) -> tuple[dict[str, list[Any]], list[str]]:
    """Return the records of each split, and warnings.

    The oracle file has one test set per recognizer. Its test split is the set of the recognizer in
    `data.columns.asr`, or else the union of the sets.
    """
    record_lists = {key: value for key, value in document.items() if isinstance(value, list)}
    splits = {key: records for key, records in record_lists.items() if key in SPLIT_ALIASES}
    selected_key = _TEST_SET_KEYS.get(columns.get_selected_asr_column(config.columns) or "")
    test_keys = [
        key
        for key in _TEST_SET_KEYS.values()
        if key in record_lists and selected_key in (key, None)
    ]
    if not test_keys or "test" in splits:
        return splits, []
    test_records: list[Any] = []
    for key in test_keys:
        existing_reprs = set(map(repr, test_records))
        groups = (item if isinstance(item, list) else [item] for item in record_lists[key])
        test_records += [
            record for group in groups for record in group if repr(record) not in existing_reprs
        ]
    warning = f"{file}: the test split is {' and '.join(test_keys)}, a filtered subset of SLURP's."
    return {**splits, "test": test_records}, [warning]


def convert_spokencse_table(table: RawTable, file: Source) -> RawTable:
    label_names = _read_label_names(file)

    def convert_row(fields: _Fields) -> _Fields:
        asr_results = {recognizer: fields.get(recognizer) for recognizer in _TEST_SET_KEYS}
        return {
            "slurp_id": fields["slurp_id"],
            "golden": fields["golden"],
            **{column: names[fields[column]] for column, names in label_names.items()},
            **{
                recognizer: result["sentence"] if result else None
                for recognizer, result in asr_results.items()
            },
        }

    return _convert_rows(table, convert_row, "SpokenCSE")


def _read_label_names(file: Source) -> dict[str, dict[int, str]]:
    """Return the name of each label index, for the `scenario` and `action` columns."""
    directory = cast(Source, file.parent)  # `zipfile.Path.parent` is annotated as `PathLike`.
    candidate_paths = [directory / "golden" / "meta.json", directory / "meta.json"]
    if (metadata_path := next((path for path in candidate_paths if path.exists()), None)) is None:
        raise UserError(
            f"{file} stores scenarios and actions as indices. "
            f"Save SpokenCSE's label names as {candidate_paths[0]}."
        )
    try:
        metadata = json.loads(read_text(metadata_path))
        return {column: dict(enumerate(metadata[column])) for column in ("scenario", "action")}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{metadata_path} must list 'scenario' and 'action' ({error}).") from error


def _convert_rows(
    table: RawTable, convert_row: Callable[[_Fields], _Fields], format_name: str
) -> RawTable:
    converted_table = replace(table, columns={}, line_numbers=())
    for line_number, *cells in zip(table.line_numbers, *table.columns.values(), strict=True):
        try:
            fields = convert_row(dict(zip(table.columns, cells, strict=True)))
            converted_table.append_row(line_number, fields)
        except (LookupError, TypeError, AttributeError) as error:
            message = f"this is not a valid {format_name} record ({error!r:.80})."
            converted_table.add_error(line_number, message)
    return converted_table
