"""Parses Rasa's inline entities: `[six](time)` and `[six]{"entity": "time"}`."""

import json
import re
from typing import NamedTuple

RASA_ENTITY_START_PATTERN = r"\[[^\[\]]+\](?:\((?:[^():\[]+(?:$|[()\[]|:[^/]))|\{|\[\s*\{)"
"""Matches the start of an entity, but not a Markdown link. It is valid in `re` and in RE2."""

_ENTITY_START_REGEX = re.compile(RASA_ENTITY_START_PATTERN)
_ENTITY_REGEX = re.compile(
    r"\[(?P<text>[^\[\]]+)\]"
    r"(?:\((?P<type>[^():\[\]]+)(?::(?!/)(?P<synonym>[^()]*))?\)"
    r"|(?P<json>\{[^{}]*\}|\[\s*\{[^\[\]]*\]))"
)
_FORMAT_HINT = 'write each entity as [value](type) or [value]{"entity": "type"}'


class RasaExample(NamedTuple):
    text: str
    """The utterance without the markup."""
    slots: list[tuple[str, str]]
    """(type, value) pairs. A value is the text in the brackets, not its synonym."""
    unused_attributes: set[str]
    """The entities' other attributes: `value` (a synonym), `role` and `group`."""


def parse_rasa_markup(example: str) -> RasaExample:
    """Raise ValueError, with a message for the user, if an entity is malformed."""
    slots: list[tuple[str, str]] = []
    unused_attributes: set[str] = set()

    def record_entity(match: re.Match[str]) -> str:
        if match["json"]:
            entities = _decode_entities(match["json"])
        else:
            entities = [{"entity": match["type"], "value": match["synonym"]}]
        for entity in entities:
            slots.append((str(entity.pop("entity")).strip(), match["text"].strip()))
            unused_attributes.update(name for name, value in entity.items() if value is not None)
        return match["text"]

    text = _ENTITY_REGEX.sub(record_entity, example)
    if "]" in text and (malformed := _ENTITY_START_REGEX.search(text)):
        raise ValueError(f"{_FORMAT_HINT}; found {text[malformed.start() :]!r:.80}.")
    return RasaExample(text, slots, unused_attributes)


def _decode_entities(document: str) -> list[dict[str, object]]:
    try:
        value = json.loads(document)
        entities = value if isinstance(value, list) else [value]
        # Encoding raises for a type that is not a string, or has a lone surrogate.
        if all(entity["entity"].strip().encode() for entity in entities):
            return entities
    except ValueError, LookupError, TypeError, AttributeError:
        pass
    raise ValueError(f"{_FORMAT_HINT}; found {document!r:.80}.")
