"""Reads the JSON export of an Azure conversational language understanding (CLU) project."""

from typing import Literal

from slutune.data.readers.exports.builder import OUT_OF_SCOPE_INTENT, ExportBuilder, Labels, Span
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.schema import ExportModel, Name

FORMAT_NAME = "Azure CLU"


class _EntityLabel(ExportModel):
    category: Name
    offset: int
    length: int


class _Utterance(ExportModel):
    text: str
    intent: Name
    language: str | None = None
    dataset: str | None = None
    entities: tuple[_EntityLabel, ...] = ()


class _Intent(ExportModel):
    category: Name


class _Assets(ExportModel):
    intents: tuple[_Intent, ...] = ()
    entities: tuple[dict[str, object], ...] = ()
    utterances: tuple[_Utterance, ...] = ()


class _Metadata(ExportModel):
    language: str | None = None


class _Project(ExportModel):
    string_index_type: Literal["Utf16CodeUnit", "UnicodeCodePoint"] = "Utf16CodeUnit"
    metadata: _Metadata | None = None
    assets: _Assets


def matches_source(entry: Entry) -> bool:
    assets = entry.json_object.get("assets")
    return isinstance(assets, dict) and not assets.keys().isdisjoint(("utterances", "intents"))


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    project = _Project.from_value(entry.json_object, entry)
    for intent in project.assets.intents:
        builder.declare_intent(_get_label(intent.category))
    for component in ("list", "prebuilts", "regex"):
        count = sum(bool(entity.get(component)) for entity in project.assets.entities)
        builder.count_unused(f"{component.removesuffix('s')} components", count)
    default_language = project.metadata.language if project.metadata else None
    is_utf16 = project.string_index_type == "Utf16CodeUnit"
    for index, utterance in enumerate(project.assets.utterances):
        labels = Labels(
            f"{entry}, assets.utterances[{index}]",
            _get_label(utterance.intent),
            utterance.language or default_language,
            utterance.dataset,
        )
        spans = [
            Span(entity.offset, entity.offset + entity.length, entity.category)
            for entity in utterance.entities
        ]
        builder.add_spans(labels, utterance.text, spans, is_utf16=is_utf16)


def _get_label(intent: str) -> str:
    return OUT_OF_SCOPE_INTENT if intent == "None" else intent
