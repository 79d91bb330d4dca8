"""Reads an Amazon Lex V2 export of a bot or of one bot locale."""

import re
from collections.abc import Iterator
from functools import partial

from pydantic import AliasChoices, Field

from slutune.core.errors import UserError
from slutune.data.readers.exports.builder import OUT_OF_SCOPE_INTENT, ExportBuilder, Labels
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.schema import ExportModel, Name
from slutune.data.readers.exports.templates import (
    BRACE_PATTERN,
    Placeholder,
    TemplateFiller,
    deduplicate_values,
    parse_template,
)

FORMAT_NAME = "Lex V2"
_FALLBACK_SIGNATURE = "AMAZON.FallbackIntent"


class _Utterance(ExportModel):
    utterance: str


class _Intent(ExportModel):
    name: Name = Field(validation_alias=AliasChoices("name", "intentName"))
    parent_intent_signature: str | None = None
    sample_utterances: tuple[_Utterance, ...] = ()


class _Elicitation(ExportModel):
    sample_utterances: tuple[object, ...] = ()


class _Slot(ExportModel):
    name: Name = Field(validation_alias=AliasChoices("name", "slotName"))
    slot_type_name: Name | None = None
    value_elicitation_setting: _Elicitation | None = None


class _Value(ExportModel):
    value: str


class _SlotTypeValue(ExportModel):
    sample_value: _Value
    synonyms: tuple[_Value, ...] = ()


class _SlotType(ExportModel):
    name: Name = Field(validation_alias=AliasChoices("name", "slotTypeName"))
    slot_type_values: tuple[_SlotTypeValue, ...] = ()


def matches_source(entry: Entry) -> bool:
    return entry.is_directory and bool(_find_locales(entry))


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    filler = TemplateFiller(builder)
    for locale in _find_locales(entry):
        values_by_type = dict(_read_slot_types(locale, builder))
        for directory, file in _list_resources(locale, "Intents", "Intent.json"):
            intent = _Intent.from_file(file)
            is_fallback = intent.parent_intent_signature == _FALLBACK_SIGNATURE
            label = OUT_OF_SCOPE_INTENT if is_fallback else intent.name
            builder.declare_intent(label)
            placeholders = dict(_read_slots(directory, values_by_type, builder))
            resolve = partial(_resolve_placeholder, placeholders)
            for sample in intent.sample_utterances:
                template = parse_template(sample.utterance, BRACE_PATTERN, resolve)
                filler.add_template(Labels(str(file), label, locale.name), template)
    filler.report()


def _find_locales(directory: Entry) -> list[Entry]:
    """Accept the root of an export, a bot's directory, or a locale's directory."""
    has_manifest = any(name.lower() == "manifest.json" for name in directory.children)
    parents = [directory, *(directory.children.values() if has_manifest else ())]
    locales = [locale for parent in parents for locale in parent.list_children("BotLocales")]
    locales += [parent for parent in parents if "BotLocale.json" in parent.children]
    return [locale for locale in locales if locale.is_directory]


def _list_resources(parent: Entry, kind: str, file_name: str) -> Iterator[tuple[Entry, Entry]]:
    """Yield each directory `kind/NAME` with its file `file_name`."""
    for directory in parent.list_children(kind):
        if file := directory.find_child(file_name):
            yield directory, file
        elif directory.is_directory:
            raise UserError(f"{directory} has no {file_name}. Export the bot again.")


def _read_slot_types(locale: Entry, builder: ExportBuilder) -> Iterator[tuple[str, list[str]]]:
    for _, file in _list_resources(locale, "SlotTypes", "SlotType.json"):
        slot_type = _SlotType.from_file(file)
        entries = slot_type.slot_type_values
        builder.count_unused("synonym mappings", sum(len(entry.synonyms) for entry in entries))
        texts = (item.value for entry in entries for item in (entry.sample_value, *entry.synonyms))
        yield slot_type.name, deduplicate_values(texts)


def _read_slots(
    intent_directory: Entry, values_by_type: dict[str, list[str]], builder: ExportBuilder
) -> Iterator[tuple[str, Placeholder]]:
    for _, file in _list_resources(intent_directory, "Slots", "Slot.json"):
        slot = _Slot.from_file(file)
        if elicitation := slot.value_elicitation_setting:
            builder.count_unused("replies to slot prompts", len(elicitation.sample_utterances))
        entity = slot.slot_type_name or slot.name
        yield slot.name, Placeholder(slot.name, entity, values_by_type.get(entity, ()))


def _resolve_placeholder(placeholders: dict[str, Placeholder], match: re.Match[str]) -> Placeholder:
    name = match[1].strip()
    return placeholders.get(name) or Placeholder(name, name, ())
