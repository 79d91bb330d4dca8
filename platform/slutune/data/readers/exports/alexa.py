"""Reads an Alexa interaction model, or the models of all locales in a skill's directory."""

import re
from functools import partial

from slutune.data import names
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

FORMAT_NAME = "Alexa"
_FALLBACK_INTENT = "AMAZON.FallbackIntent"
_LOCALE_PATTERN = re.compile(r"(?<![A-Za-z])[a-z]{2}[-_][A-Z]{2}(?![A-Za-z])")


class _Slot(ExportModel):
    name: Name
    type: Name
    samples: tuple[str, ...] = ()


class _Intent(ExportModel):
    name: Name
    samples: tuple[str, ...] = ()
    slots: tuple[_Slot, ...] = ()


class _ValueName(ExportModel):
    value: str
    synonyms: tuple[str, ...] = ()


class _Value(ExportModel):
    name: _ValueName


class _SlotType(ExportModel):
    name: Name
    values: tuple[_Value, ...] = ()


class _LanguageModel(ExportModel):
    intents: list[_Intent]
    types: tuple[_SlotType, ...] = ()


class _InteractionModel(ExportModel):
    language_model: _LanguageModel
    prompts: tuple[object, ...] = ()


def matches_source(entry: Entry) -> bool:
    if entry.is_directory:
        return bool(_find_model_files(entry))
    keys = entry.json_object.keys()
    return not keys.isdisjoint(("interactionModel", "languageModel")) or _is_language_model(entry)


def _is_language_model(file: Entry) -> bool:
    """Return whether `file` is an export of the Skill Builder beta, which has no wrapper object."""
    intents = file.json_object.get("intents")
    return isinstance(intents, list) and any(
        isinstance(item, dict) and {"name", "samples"} <= item.keys() for item in intents
    )


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    filler = TemplateFiller(builder)
    for file in _find_model_files(entry) if entry.is_directory else [entry]:
        document = file.json_object.get("interactionModel", file.json_object)
        if _is_language_model(file):
            document = document | {"languageModel": document}
        model = _InteractionModel.from_value(document, file)
        builder.count_unused("prompts", len(model.prompts))
        _read_language_model(model.language_model, file, builder, filler)
    filler.report()


def _find_model_files(directory: Entry) -> list[Entry]:
    """Return the files of a skill project of ASK CLI version 1 or 2, or of its skill package."""
    package = directory.find_child("skill-package") or directory
    models = package.find_child("interactionModels", "custom")
    if not models and "skill.json" in package.children:
        models = package.find_child("models")
    return [file for file in models.children.values() if file.suffix == ".json"] if models else []


def _read_language_model(
    model: _LanguageModel, file: Entry, builder: ExportBuilder, filler: TemplateFiller
) -> None:
    locale = _LOCALE_PATTERN.search(file.name)
    language = names.normalize_language_tag(locale[0]) if locale else None
    values_by_type = {}
    for slot_type in model.types:
        value_names = [value.name for value in slot_type.values]
        builder.count_unused("synonym mappings", sum(len(name.synonyms) for name in value_names))
        values_by_type[slot_type.name] = deduplicate_values(
            text for name in value_names for text in (name.value, *name.synonyms)
        )
    for intent in model.intents:
        label = OUT_OF_SCOPE_INTENT if intent.name == _FALLBACK_INTENT else intent.name
        builder.declare_intent(label)
        builder.count_unused("replies to slot prompts", sum(len(s.samples) for s in intent.slots))
        placeholders = {
            slot.name: Placeholder(slot.name, slot.type, values_by_type.get(slot.type, ()))
            for slot in intent.slots
        }
        resolve = partial(_resolve_placeholder, placeholders)
        for sample in intent.samples:
            template = parse_template(sample, BRACE_PATTERN, resolve)
            filler.add_template(Labels(str(file), label, language), template)


def _resolve_placeholder(placeholders: dict[str, Placeholder], match: re.Match[str]) -> Placeholder:
    """Resolve `{Slot}`, or `{value|Slot}` of the type AMAZON.LITERAL."""
    literal, _, name = map(str.strip, match[1].rpartition("|"))
    if literal:
        return Placeholder(name, name, [literal])
    return placeholders.get(name) or Placeholder(name, name, ())
