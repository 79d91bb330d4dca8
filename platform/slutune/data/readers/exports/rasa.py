"""Reads Rasa's NLU data in YAML, JSON or Markdown, from a file, a directory or a project."""

import re
from collections.abc import Iterator
from typing import Any

from slutune.core.errors import UserError
from slutune.data import names
from slutune.data.rasa_markup import parse_rasa_markup
from slutune.data.readers.exports.builder import ExportBuilder, Labels, Span
from slutune.data.readers.exports.entry import YAML_SUFFIXES, Entry
from slutune.data.readers.exports.schema import ExportModel, Name
from slutune.data.readers.yaml_documents import Scalar

FORMAT_NAME = "Rasa"
YAML_MARKER_PATTERN = re.compile(r"""^ *["']?nlu["']? *:""", re.MULTILINE)
_MARKDOWN_MARKER_PATTERN = re.compile(r"^## *(intent|synonym|regex|lookup):", re.MULTILINE)
_MARKDOWN_COMMENT_PATTERN = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_PROJECT_FILE_NAMES = ("domain.yml", "domain.yaml", "domain")
_UNUSED_BLOCKS = {"synonym": "synonyms", "regex": "regex features", "lookup": "lookup tables"}
_UNUSED_ATTRIBUTES = {"value": "synonyms", "role": "roles", "group": "groups"}
_UNUSED_LINES = "lines that do not start with '-'"


class _Entity(ExportModel):
    entity: Name
    start: int
    end: int
    value: object = None
    role: object = None
    group: object = None


class _Example(ExportModel):
    text: str
    intent: str | None = None
    entities: tuple[_Entity, ...] = ()


class _JsonData(ExportModel):
    common_examples: tuple[_Example, ...] = ()
    intent_examples: tuple[_Example, ...] = ()
    entity_examples: tuple[_Example, ...] = ()
    entity_synonyms: tuple[object, ...] = ()
    regex_features: tuple[object, ...] = ()
    lookup_tables: tuple[object, ...] = ()


def matches_source(entry: Entry) -> bool:
    is_project = _select_data_entry(entry) is not entry
    return is_project or any(map(_matches_file, entry.probe_documents()))


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    data_entry = _select_data_entry(entry)
    files: list[Entry] = []
    skipped_files: list[Entry] = []
    if data_entry is not entry:
        skipped_files += [
            file
            for file in entry.children.values()
            if file.suffix in names.TABLE_SUFFIXES or _matches_file(file)
        ]
    for file in data_entry.iterate_files():
        if _matches_file(file):
            files.append(file)
        elif file.suffix in (*names.TABLE_SUFFIXES, *YAML_SUFFIXES):
            skipped_files.append(file)
    builder.report_skipped_files([str(file.relative_path) for file in skipped_files])
    partitions = names.detect_partitions([file.relative_path for file in files])
    for file, (split, language) in zip(files, partitions, strict=True):
        read_file = {".json": _read_json, ".md": _read_markdown}.get(file.suffix, _read_yaml)
        read_file(file, Labels(str(file), None, language, split), builder)


def _select_data_entry(entry: Entry) -> Entry:
    """Return a project's `data` directory, which is all that `rasa train` reads, or `entry`."""
    if data_directory := entry.find_child("data"):
        is_project = any(name in entry.children for name in _PROJECT_FILE_NAMES)
        files = data_directory.iterate_files() if is_project else data_directory.probe_documents()
        if any(map(_matches_file, files)):
            return data_directory
    return entry


def _matches_file(file: Entry) -> bool:
    if file.suffix not in (".json", ".md", *YAML_SUFFIXES) or file.is_directory:
        return False
    if file.suffix == ".json":
        return '"rasa_nlu_data"' in file.text and "rasa_nlu_data" in file.json_object
    if file.suffix == ".md":
        is_data = not names.is_documentation(file.name)
        return is_data and bool(_MARKDOWN_MARKER_PATTERN.search(file.text))
    return bool(YAML_MARKER_PATTERN.search(file.text) and _get_nlu_documents(file))


def _get_nlu_documents(file: Entry) -> list[dict[str, Any]]:
    """Omit the `nlu` key of endpoints.yml, whose value is a server's URL."""
    return [
        document
        for document in file.yaml_documents
        if isinstance(document, dict)
        and "nlu" in document
        and not (isinstance(document["nlu"], dict) and "url" in document["nlu"])
    ]


def _read_yaml(file: Entry, file_labels: Labels, builder: ExportBuilder) -> None:
    for document in _get_nlu_documents(file):
        for key in ("stories", "rules", "responses"):
            builder.count_unused(key, len(document.get(key) or ()))
        blocks = document["nlu"] or []
        if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
            raise UserError(f"{file}: nlu must be a list of items such as '- intent: greet'.")
        for block in blocks:
            if "intent" not in block and (kinds := block.keys() & _UNUSED_BLOCKS.keys()):
                builder.count_unused(_UNUSED_BLOCKS[min(kinds)])
            else:
                _read_intent_block(block, file_labels, builder)


def _read_intent_block(block: dict[Any, Any], file_labels: Labels, builder: ExportBuilder) -> None:
    file, intent = file_labels.location, block.get("intent")
    if not (isinstance(intent, str) and intent.strip()):
        position = f", line {next(iter(block)).line_number}" if block else ""
        raise UserError(
            f"{file}{position}: an item of nlu must name an intent, a synonym, a regex or a "
            "lookup, as in '- intent: greet'."
        )
    if unknown_key := next((k for k in block if k not in ("intent", "examples", "metadata")), None):
        if "examples" not in block:
            raise UserError(
                f"{file}, line {unknown_key.line_number}: the key {unknown_key!r:.60} is not "
                "known. List the intent's utterances under 'examples'."
            )
        builder.count_unused("unknown keys of intents")
    builder.declare_intent(intent)
    for line_number, example in _iterate_examples(block, file, builder):
        labels = file_labels._replace(location=f"{file}, line {line_number}", intent=str(intent))
        _add_example(example, labels, builder)


def _iterate_examples(
    block: dict[Any, Any], file: str, builder: ExportBuilder
) -> Iterator[tuple[int, str]]:
    """Yield the line number and the text of each example in a `|` block or in a list."""
    examples = block.get("examples") or []
    error = UserError(
        f"{file}, line {block['intent'].line_number}: write this intent's examples as "
        "'examples: |', followed by one line '- text' for each."
    )
    if isinstance(examples, list):
        for item in filter(None, examples):
            if not isinstance(text := item.get("text") if isinstance(item, dict) else item, Scalar):
                raise error
            yield text.line_number, text.strip()
        return
    if not isinstance(examples, Scalar):
        raise error
    # Without `|`, YAML folds the lines into one.
    if not examples.is_literal_block and " - " in examples and "\n" not in examples.strip():
        raise error
    for index, line in enumerate(map(str.strip, examples.split("\n"))):
        if line.startswith("-"):
            yield examples.line_number + index * examples.is_literal_block, line[1:].strip()
        elif line and not line.startswith("#"):
            builder.count_unused(_UNUSED_LINES)


def _read_markdown(file: Entry, file_labels: Labels, builder: ExportBuilder) -> None:
    text = _MARKDOWN_COMMENT_PATTERN.sub(lambda match: "\n" * match[0].count("\n"), file.text)
    intent = None
    for line_number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line.startswith("##"):
            kind, _, name = map(str.strip, line.lstrip("#").partition(":"))
            if intent := name if kind == "intent" else None:
                builder.declare_intent(intent)
            else:
                builder.count_unused(_UNUSED_BLOCKS.get(kind, "other sections"))
        elif intent and line.startswith(("-", "*", "+")):
            labels = file_labels._replace(location=f"{file}, line {line_number}", intent=intent)
            _add_example(line[1:].strip(), labels, builder)
        elif intent and line:
            builder.count_unused(_UNUSED_LINES)


def _add_example(markup: str, labels: Labels, builder: ExportBuilder) -> None:
    try:
        example = parse_rasa_markup(markup)
    except ValueError as error:
        raise UserError(f"{labels.location}: {error}") from None
    for attribute in sorted(example.unused_attributes):
        builder.count_unused(_UNUSED_ATTRIBUTES.get(attribute, "other entity attributes"))
    builder.add_example(labels, example.text, example.slots)


def _read_json(file: Entry, file_labels: Labels, builder: ExportBuilder) -> None:
    data = _JsonData.from_value(file.json_object["rasa_nlu_data"], file)
    builder.count_unused("synonyms", len(data.entity_synonyms))
    builder.count_unused("regex features", len(data.regex_features))
    builder.count_unused("lookup tables", len(data.lookup_tables))
    for example in (*data.common_examples, *data.intent_examples, *data.entity_examples):
        for entity in example.entities:
            value = str(entity.value)
            is_synonym = entity.value is not None and not (
                len(value) == entity.end - entity.start
                and example.text.startswith(value, entity.start)
            )
            builder.count_unused("synonyms", is_synonym)
            builder.count_unused("roles", bool(entity.role))
            builder.count_unused("groups", bool(entity.group))
        spans = [Span(item.start, item.end, item.entity, item.value) for item in example.entities]
        builder.add_spans(file_labels._replace(intent=example.intent), example.text, spans)
