"""Reads the JSON export of a Watson Assistant workspace, dialog skill or action skill.

Watson's CSV export is a table without a header, which `delimited` reads.
"""

import re
from functools import partial
from typing import Any

from slutune.data.readers.exports.builder import OUT_OF_SCOPE_INTENT, ExportBuilder, Labels, Span
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.schema import ExportModel, Name
from slutune.data.readers.exports.templates import (
    Placeholder,
    TemplateFiller,
    deduplicate_values,
    parse_template,
)

FORMAT_NAME = "Watson"
# `@entity`, `@entity:value` or `@entity:(two words)`.
_REFERENCE_PATTERN = re.compile(r"(?<!\w)@([\w-]+)(?::(?:\(([^()]+)\)|([\w-]+)))?")


class _Mention(ExportModel):
    entity: Name
    location: tuple[int, int]


class _Example(ExportModel):
    text: str
    mentions: tuple[_Mention, ...] = ()


class _Intent(ExportModel):
    intent: Name
    examples: tuple[_Example, ...] = ()


class _Value(ExportModel):
    value: str
    type: str = "synonyms"
    synonyms: tuple[str, ...] = ()


class _Entity(ExportModel):
    entity: Name
    values: tuple[_Value, ...] = ()


class _Condition(ExportModel):
    intent: str | None = None


class _Action(ExportModel):
    title: str | None = None
    condition: _Condition | None = None


class _Workspace(ExportModel):
    language: str | None = None
    intents: list[_Intent]
    entities: tuple[_Entity, ...] = ()
    counterexamples: tuple[_Example, ...] = ()
    actions: tuple[_Action, ...] = ()
    dialog_nodes: tuple[object, ...] = ()


def matches_source(entry: Entry) -> bool:
    intents = _get_workspace(entry).get("intents")
    return isinstance(intents, list) and any(
        isinstance(item, dict) and {"intent", "examples"} <= item.keys() for item in intents
    )


def read_examples(entry: Entry, builder: ExportBuilder) -> None:
    workspace = _Workspace.from_value(_get_workspace(entry), entry)
    builder.count_unused("dialog nodes", len(workspace.dialog_nodes))
    builder.count_unused("entity dictionaries", len(workspace.entities))
    values_by_entity = {entity.entity: _list_values(entity) for entity in workspace.entities}
    resolve = partial(_resolve_reference, values_by_entity)
    # An action skill generates intent names such as `action_1234_intent_567`.
    titles = {
        action.condition.intent: action.title for action in workspace.actions if action.condition
    }
    groups = [(titles.get(item.intent) or item.intent, item.examples) for item in workspace.intents]
    groups.append((OUT_OF_SCOPE_INTENT, workspace.counterexamples))
    # Without any mention, Watson finds entities by dictionary, so the examples are not annotated.
    is_annotated = any(example.mentions for _, examples in groups for example in examples)
    filler = TemplateFiller(builder)
    for intent, examples in groups:
        builder.declare_intent(intent)
        labels = Labels(f"{entry}, intent {intent!r:.60}", intent, workspace.language)
        for example in examples:
            template = parse_template(example.text, _REFERENCE_PATTERN, resolve)
            if len(template) > 1:
                builder.count_unused("mentions in templates", len(example.mentions))
                filler.add_template(labels, template)
            elif is_annotated:
                spans = [Span(*item.location, item.entity) for item in example.mentions]
                builder.add_spans(labels, example.text, spans)
            else:
                builder.add_example(labels, example.text, None)
    filler.report()


def _get_workspace(entry: Entry) -> dict[str, Any]:
    """Version 2 of the API nests the workspace, and keeps the language outside it."""
    workspace = entry.json_object.get("workspace")
    return entry.json_object | workspace if isinstance(workspace, dict) else entry.json_object


def _list_values(entity: _Entity) -> list[str]:
    """Omit the values of type `patterns`, which are the names of regular expressions."""
    values = (value for value in entity.values if value.type != "patterns")
    return deduplicate_values(text for value in values for text in (value.value, *value.synonyms))


def _resolve_reference(
    values_by_entity: dict[str, list[str]], match: re.Match[str]
) -> Placeholder | None:
    entity, value = match[1], match[2] or match[3]
    if entity not in values_by_entity and not entity.startswith("sys-"):
        return None
    return Placeholder(entity, entity, [value] if value else values_by_entity.get(entity, ()))
