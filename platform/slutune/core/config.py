"""The base class of all configuration models, and the formatting of their validation errors."""

from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from slutune.core.errors import UserError, suggest_name


class Config(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _convert_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Map a boolean, "on" or "off" to the default or None for an optional section.

        Reject a boolean for any other non-boolean field, which pydantic would coerce to a number.
        """
        field = cls.model_fields[str(info.field_name)]
        if isinstance(field.default, Config) and NoneType in get_args(field.annotation):
            if value is False or value == "off":
                return None
            if value is True or value == "on":
                return field.default
        if isinstance(value, bool) and field.annotation is not bool:
            raise ValueError("it does not accept a boolean")
        return value


def get_config_keys(config_class: type[Config]) -> list[str]:
    return [field.alias or name for name, field in config_class.model_fields.items()]


def parse_config[C: Config](config_class: type[C], values: Any, key_prefix: str = "") -> C:
    """Validate `values`, or raise one UserError with a line for each invalid key.

    `key_prefix` is the dotted key of `values` in the enclosing document, for error messages.
    """
    try:
        return config_class.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()
        # A misspelled key also causes a "missing" error, so unknown keys take precedence.
        unknown_key_errors = [error for error in errors if error["type"] == "extra_forbidden"]
        lines = [
            _format_error(config_class, error, key_prefix) for error in unknown_key_errors or errors
        ]
        raise UserError("\n".join(lines)) from None


def _format_error(config_class: type[Config], error: Mapping[str, Any], key_prefix: str) -> str:
    path = error["loc"]
    key = ".".join(str(part) for part in (key_prefix, *path) if part != "")
    if error["type"] == "extra_forbidden":
        valid_keys = get_config_keys(_get_nested_class(config_class, path[:-1]))
        return f"{key} is not a known key. {suggest_name(path[-1], valid_keys)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "model_type":
        valid_keys = get_config_keys(_get_nested_class(config_class, path))
        rule = f"it should be a mapping with keys from: {', '.join(valid_keys)}"
    else:
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key} is {error['input']!r:.80}, but {rule[0].lower()}{rule[1:]}."


def _get_nested_class(config_class: type[Config], path: tuple[str | int, ...]) -> type[Config]:
    """Return the Config subclass of the field at `path`. Integers in `path` are list indices."""
    for part in path:
        if isinstance(part, str):
            annotation = config_class.model_fields[part].annotation
            config_class = next(
                field_type
                for field_type in (annotation, *get_args(annotation))
                if isinstance(field_type, type) and issubclass(field_type, Config)
            )
    return config_class
