"""The base class of the models that validate an export's documents."""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from slutune.core.errors import UserError
from slutune.data.readers import json_reader
from slutune.data.readers.exports.entry import Entry

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
"""The name of an intent, a slot or an entity."""


class ExportModel(BaseModel):
    """Accepts each key in camel case or snake case, and ignores unknown keys."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, value: Any) -> Any:
        """Exports write an empty list or an unset option as null, so null selects the default."""
        if isinstance(value, dict) and None in value.values():
            return {key: item for key, item in value.items() if item is not None}
        return value

    @classmethod
    def from_value(cls, value: Any, location: object) -> Self:
        """Validate `value`, or raise a UserError that names `location` and the invalid key."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first_error = error.errors(include_url=False, include_input=False)[0]
            path = "".join(
                f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in first_error["loc"]
            )
            reason = first_error["msg"].partition(" or instance of")[0].lower()
            raise UserError(
                f"{location}: {path.lstrip('.') or 'the document'} is invalid: {reason}."
            ) from None

    @classmethod
    def from_file(cls, file: Entry, list_key: str | None = None) -> Self:
        """Validate a JSON file. With `list_key`, the file is the list that belongs at that key."""
        document = json_reader.decode_document(file.text, file.source, json.JSONDecoder())
        if document is None:
            raise UserError(f"{file} must contain exactly one JSON value.")
        return cls.from_value({list_key: document} if list_key else document, file)
