"""Serializes specs and manifests as YAML that Kubernetes reads back unchanged."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from slutune.core.errors import UserError
from slutune.spec.yaml_parser import MAX_SPEC_BYTES

# kubectl reads YAML 1.1, which parses these unquoted strings as numbers, dates or booleans.
_AMBIGUOUS_STRING_PATTERN = re.compile(r"[0-9].*|y|n|yes|no|on|off", re.IGNORECASE)


def serialize_spec(document: dict[str, Any]) -> str:
    """Return the spec as the value of a container's environment variable.

    Kubernetes expands `$(NAME)` and `$$` in such a value, so each `$` is escaped.
    """
    yaml = YAML(typ="safe", pure=True)
    # Escape invisible characters, which an editor or `parse_yaml` could otherwise replace.
    yaml.allow_unicode = False
    text = _dump_yaml(yaml, document)
    if len(text) > MAX_SPEC_BYTES:
        raise UserError(
            f"The serialized spec has {len(text):,} bytes, but the limit is {MAX_SPEC_BYTES:,}."
        )
    return text.replace("$", "$$")


def serialize_manifest(resource: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style = _KubectlRepresenter, False
    return _dump_yaml(yaml, resource)


def _dump_yaml(yaml: YAML, value: dict[str, Any]) -> str:
    yaml.width = MAX_SPEC_BYTES  # Disables line wrapping.
    yaml.representer.sort_base_mapping_type_on_output = False
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


class _KubectlRepresenter(SafeRepresenter):
    """A representer that emits no aliases and quotes the strings that YAML 1.1 would convert."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        node = super().represent_data(data)
        if isinstance(data, str):
            quote_style = '"' if _AMBIGUOUS_STRING_PATTERN.fullmatch(data) else None
            node.style = "|" if "\n" in data else quote_style
        return node
