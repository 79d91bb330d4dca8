"""Reads the JSON export of a LUIS application."""

from collections.abc import Iterable, Iterator

from slutune.data.readers.exports.builder import OUT_OF_SCOPE_INTENT, ExportBuilder, Labels, Span
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.schema import ExportModel, Name

FORMAT_NAME = "LUIS"
_UNUSED_KEYS = {
    "patterns": "patterns",
    "closedLists": "list entities",
    "regex_entities": "regex entities",
    "prebuiltEntities": "prebuilt entities",
    "bing_entities": "prebuilt entities",
    "phraselists": "phrase lists",
    "model_features": "phrase lists",
    "regex_features": "regex features",
}


class _Entity(ExportModel):
    entity: Name
    start_pos: int
    end_pos: int
    """Inclusive."""
    role: str | None = None
    children: tuple[_Entity, ...] = ()


class _Utterance(ExportModel):
    text: str
    intent: Name
    entities: tuple[_Entity, ...] = ()


class _Intent(ExportModel):
    name: Name


class _Application(ExportModel):
    luis_schema_version: str = ""
    culture: str | None = None
    intents: tuple[_Intent, ...] = ()
    utterances: list[_Utterance]


def matches_source(entry: Entry) -> bool:
    keys = entry.json_object.keys()
    return "luis_schema_version" in keys or {"culture", "intents", "utterances"} <= keys


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    application = _Application.from_value(entry.json_object, entry)
    for key, plural_noun in _UNUSED_KEYS.items():
        if isinstance(items := entry.json_object.get(key), list):
            builder.count_unused(plural_noun, len(items))
    for intent in application.intents:
        builder.declare_intent(_get_label(intent.name))
    # Version 1 counts the tokens of an unpublished tokenizer instead of characters.
    has_token_offsets = application.luis_schema_version.startswith("1.")
    for index, utterance in enumerate(application.utterances):
        location = f"{entry}, utterances[{index}]"
        labels = Labels(location, _get_label(utterance.intent), application.culture)
        if has_token_offsets:
            builder.count_unused("entities of schema version 1", len(utterance.entities))
            builder.add_example(labels, utterance.text, None)
        else:
            spans = _iterate_spans(utterance.entities, builder)
            builder.add_spans(labels, utterance.text, spans, is_utf16=True)


def _get_label(intent: str) -> str:
    return OUT_OF_SCOPE_INTENT if intent == "None" else intent


def _iterate_spans(entities: Iterable[_Entity], builder: ExportBuilder) -> Iterator[Span]:
    """Yield children before their parent, so that a child has priority at equal offsets."""
    for entity in entities:
        builder.count_unused("roles", bool(entity.role))
        yield from _iterate_spans(entity.children, builder)
        yield Span(entity.start_pos, entity.end_pos + 1, entity.entity)
