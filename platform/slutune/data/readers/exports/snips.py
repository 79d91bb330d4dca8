"""Reads Snips NLU's JSON and YAML data sets, and the file per intent of the Snips benchmark."""

import re
from collections import defaultdict
from functools import partial
from typing import Any, Literal

from slutune.data import names
from slutune.data.readers.exports.builder import ExportBuilder, Labels
from slutune.data.readers.exports.entry import YAML_SUFFIXES, Entry
from slutune.data.readers.exports.schema import ExportModel, Name
from slutune.data.readers.exports.templates import (
    Placeholder,
    TemplateFiller,
    deduplicate_values,
    parse_template,
)

FORMAT_NAME = "Snips"
YAML_MARKER_PATTERN = re.compile(r"""^ *["']?type["']? *: +["']?(intent|entity)\b""", re.MULTILINE)
_JSON_MARKER_PATTERN = re.compile(r'"data"\s*:\s*\[\s*\{')
# `[slot]`, with an optional `:entity` inside the brackets and an optional `(value)` after them.
_SLOT_PATTERN = re.compile(r"\[([^\[\]:]+)(?::([^\[\]]+))?\](?:\(([^()]+)\))?")


class _Segment(ExportModel):
    text: str
    entity: str | None = None
    slot_name: str | None = None


class _Utterance(ExportModel):
    data: list[_Segment]


class _Intent(ExportModel):
    utterances: tuple[_Utterance, ...] = ()


class _Dataset(ExportModel):
    language: str | None = None
    intents: dict[str, _Intent]
    entities: dict[str, object] | None = None


class _YamlSlot(ExportModel):
    name: Name
    entity: Name


class _YamlDocument(ExportModel):
    type: Literal["intent", "entity"]
    name: Name
    slots: tuple[_YamlSlot, ...] = ()
    utterances: tuple[str, ...] = ()
    values: tuple[str | list[str], ...] = ()


def matches_source(entry: Entry) -> bool:
    return any(map(_matches_file, entry.probe_documents()))


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    all_files = list(entry.iterate_files())
    # The benchmark's train_NAME.json is a subset of its train_NAME_full.json.
    subset_paths = {
        file.relative_path.with_name(file.name.removesuffix("_full.json") + ".json")
        for file in all_files
        if entry.is_directory and file.name.endswith("_full.json")
    }
    files, skipped_names = [], []
    for file in all_files:
        if file.relative_path not in subset_paths and _matches_file(file):
            files.append(file)
        elif file.suffix in (*names.TABLE_SUFFIXES, *YAML_SUFFIXES):
            skipped_names.append(str(file.relative_path))
    builder.report_skipped_files(skipped_names)
    yaml_documents = []
    partitions = names.detect_partitions([file.relative_path for file in files])
    for file, (split, language) in zip(files, partitions, strict=True):
        labels = Labels(str(file), None, language, split)
        if file.suffix == ".json":
            _read_json(file, labels, builder)
        else:
            yaml_documents += [
                (labels, _YamlDocument.from_value(document, f"{file}, document {number}"))
                for number, document in enumerate(file.yaml_documents, start=1)
            ]
    _read_yaml(yaml_documents, builder)


def _matches_file(file: Entry) -> bool:
    if file.suffix in YAML_SUFFIXES:
        return bool(YAML_MARKER_PATTERN.search(file.text)) and any(
            isinstance(document, dict) and document.get("type") in ("intent", "entity")
            for document in file.yaml_documents
        )
    if file.suffix != ".json" or not _JSON_MARKER_PATTERN.search(file.text):
        return False
    return any(
        isinstance(intent, dict) and _is_utterance_list(intent.get("utterances"))
        for intent in _get_dataset(file)["intents"].values()
    )


def _is_utterance_list(value: Any) -> bool:
    match value:
        case [{"data": [dict(), *_]} as utterance, *_]:
            return utterance.keys() <= {"data", "id"}
    return False


def _get_dataset(file: Entry) -> dict[str, Any]:
    """Convert the benchmark's `{intent: utterances}` to the structure of a data set."""
    if isinstance(file.json_object.get("intents"), dict):
        return file.json_object
    return {"intents": {name: {"utterances": items} for name, items in file.json_object.items()}}


def _read_json(file: Entry, file_labels: Labels, builder: ExportBuilder) -> None:
    dataset = _Dataset.from_value(_get_dataset(file), file)
    builder.count_unused("entity dictionaries", sum(map(bool, (dataset.entities or {}).values())))
    for name, intent in dataset.intents.items():
        builder.declare_intent(name)
        labels = file_labels._replace(
            intent=name, language=dataset.language or file_labels.language
        )
        for utterance in intent.utterances:
            segments = [(part.text, part.slot_name or part.entity) for part in utterance.data]
            builder.add_segments(labels, segments)


def _read_yaml(documents: list[tuple[Labels, _YamlDocument]], builder: ExportBuilder) -> None:
    """A slot without a value is filled from its entity's values, and from the other utterances."""
    values: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    intents = []
    for labels, document in documents:
        if document.type == "entity":
            builder.count_unused("entity dictionaries")
            for value in document.values:
                texts = [value] if isinstance(value, str) else value
                values[labels.language, document.name] += texts
            continue
        matches = [match for text in document.utterances for match in _SLOT_PATTERN.finditer(text)]
        entities = {match[1]: match[2] for match in matches if match[2]}
        entities |= {slot.name: slot.entity for slot in document.slots}
        for match in matches:
            # A value that occurs only in a held-out file must not be copied to a training row.
            if match[3] and labels.split in (None, "train"):
                values[labels.language, entities.get(match[1], match[1])].append(match[3])
        intents.append((labels._replace(intent=document.name), document, entities))
    values = {key: deduplicate_values(texts) for key, texts in values.items()}
    filler = TemplateFiller(builder)
    for labels, document, entities in intents:
        builder.declare_intent(document.name)
        resolve = partial(_resolve_slot, entities, values, labels.language)
        for text in document.utterances:
            template = parse_template(text, _SLOT_PATTERN, resolve)
            if all(match[3] for match in _SLOT_PATTERN.finditer(text)):
                segments = [
                    (part, None) if isinstance(part, str) else (part.values[0], part.slot_type)
                    for part in template
                ]
                builder.add_segments(labels, segments)
            else:
                filler.add_template(labels, template)
    filler.report()


def _resolve_slot(
    entities: dict[str, str],
    values: dict[tuple[str | None, str], list[str]],
    language: str | None,
    match: re.Match[str],
) -> Placeholder:
    slot_name, _, value = match.groups()
    entity = entities.get(slot_name, slot_name)
    return Placeholder(slot_name, entity, [value] if value else values.get((language, entity), ()))
