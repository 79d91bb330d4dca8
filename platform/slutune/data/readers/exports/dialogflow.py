"""Reads an exported Dialogflow ES agent.

The training phrases are in `intents/NAME_usersays_LANGUAGE.json`, or, in older exports, under
`userSays` in `intents/NAME.json`. Entities have the same two layouts.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from slutune.core.errors import UserError
from slutune.data.readers.exports.builder import OUT_OF_SCOPE_INTENT, ExportBuilder, Labels
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.schema import ExportModel
from slutune.data.readers.exports.templates import (
    Placeholder,
    TemplateFiller,
    deduplicate_values,
    parse_template,
)

FORMAT_NAME = "Dialogflow"
_PHRASES_FILE_PATTERN = re.compile(r"(.*)_usersays_([A-Za-z\d-]+)\.json")
_ENTRIES_FILE_PATTERN = re.compile(r"(.*)_entries_([A-Za-z\d-]+)\.json")
# `@entity` or `@entity:alias`.
_REFERENCE_PATTERN = re.compile(r"(?<!\w)@((?:sys\.)?[\w-]+)(?::([\w-]+))?")
_IGNORED_ENTITY = "@sys.ignore"


class _Segment(ExportModel):
    text: str = ""
    alias: str | None = None
    meta: str = _IGNORED_ENTITY

    @property
    def slot_type(self) -> str | None:
        entity = None if self.meta == _IGNORED_ENTITY else self.meta.removeprefix("@")
        return self.alias or entity


class _Phrase(ExportModel):
    data: list[_Segment]
    is_template: bool = False


class _Intent(ExportModel):
    name: str | None = None
    fallback_intent: bool = False
    contexts: tuple[object, ...] = ()
    user_says: tuple[_Phrase, ...] = ()


class _EntityEntry(ExportModel):
    value: str = ""
    synonyms: tuple[str, ...] = ()


class _Entity(ExportModel):
    is_regexp: bool = False
    entries: tuple[_EntityEntry, ...] = ()


class _Agent(ExportModel):
    language: str | None = None


def matches_source(entry: Entry) -> bool:
    if "intents" not in entry.children:
        return _has_phrase_files(entry)
    return "agent.json" in entry.children or _has_phrase_files(entry.children["intents"])


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    agent_file = entry.find_child("agent.json")
    default_language = _Agent.from_file(agent_file).language if agent_file else None
    values_by_language = _read_entities(entry, default_language, builder)
    filler = TemplateFiller(builder)
    intents_directory = entry.find_child("intents") or entry
    for labels, phrases in _read_phrases(intents_directory, default_language, builder):
        resolve = partial(_resolve_reference, values_by_language[labels.language])
        for phrase in phrases:
            if phrase.is_template:
                text = "".join(segment.text for segment in phrase.data)
                filler.add_template(labels, parse_template(text, _REFERENCE_PATTERN, resolve))
            else:
                builder.add_segments(labels, [(part.text, part.slot_type) for part in phrase.data])
    filler.report()


def _has_phrase_files(directory: Entry) -> bool:
    return any(map(_PHRASES_FILE_PATTERN.fullmatch, directory.children))


def _read_phrases(
    directory: Entry, default_language: str | None, builder: ExportBuilder
) -> Iterator[tuple[Labels, tuple[_Phrase, ...]]]:
    labels_by_stem, phrase_files = {}, []
    for file in directory.children.values():
        if match := _PHRASES_FILE_PATTERN.fullmatch(file.name):
            phrase_files.append((file, match[1], match[2]))
        elif file.suffix == ".json":
            intent, stem = _Intent.from_file(file), file.source.stem
            label = OUT_OF_SCOPE_INTENT if intent.fallback_intent else intent.name or stem
            labels_by_stem[stem] = label
            builder.declare_intent(label)
            builder.count_unused("input contexts", len(intent.contexts))
            yield Labels(str(file), label, default_language), intent.user_says
        elif "trainingPhrases" in file.children:
            raise UserError(
                f"{file} is an intent of Dialogflow CX, but only Dialogflow ES is supported. "
                "Save the training phrases as a CSV file with the columns text and intent."
            )
    for file, stem, language in phrase_files:
        labels = Labels(str(file), labels_by_stem.get(stem, stem), language)
        yield labels, _Intent.from_file(file, "userSays").user_says


def _read_entities(
    agent: Entry, default_language: str | None, builder: ExportBuilder
) -> dict[str | None, dict[str, list[str]]]:
    """Return the values of each entity by language, without regexes and composite entries."""
    files = [file for file in agent.list_children("entities") if file.suffix == ".json"]
    matches = [(file, _ENTRIES_FILE_PATTERN.fullmatch(file.name)) for file in files]
    entities = {file.source.stem: _Entity.from_file(file) for file, match in matches if not match}
    builder.count_unused("entity dictionaries", len(entities))
    regex_names = {name for name, entity in entities.items() if entity.is_regexp}
    definitions = [(name, default_language, entity) for name, entity in entities.items()]
    definitions += [
        (match[1], match[2], _Entity.from_file(file, "entries")) for file, match in matches if match
    ]
    values_by_language: dict[str | None, dict[str, list[str]]] = defaultdict(dict)
    for name, language, entity in definitions:
        if name not in regex_names:
            texts = (text for item in entity.entries for text in item.synonyms or [item.value])
            values_by_language[language][name] = deduplicate_values(
                text for text in texts if not _REFERENCE_PATTERN.search(text)
            )
    return values_by_language


def _resolve_reference(values_by_entity: dict[str, list[str]], match: re.Match[str]) -> Placeholder:
    entity, alias = match.groups()
    return Placeholder(alias or entity, entity, values_by_entity.get(entity, ()))
