"""The `data` section of a spec."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from slutune.core.config import Config
from slutune.data.names import normalize_language_tag
from slutune.storage.uris import redact_credentials


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


def _validate_paths(value: Any) -> str | list[str]:
    paths = [str(path) if type(path) is int else path for path in _to_list(value)]
    if not paths or not all(isinstance(path, str) and path for path in paths):
        raise ValueError("it should be a path, or a list of paths")
    return paths if isinstance(value, list) else paths[0]


Names = Annotated[list[str], BeforeValidator(_to_list)]
LanguageTag = Annotated[str, Field(min_length=1), AfterValidator(normalize_language_tag)]


class ColumnsConfig(Config):
    """The column name for each role. `"none"` disables a role, and None detects its column."""

    text: str | None = None
    asr: Names = Field(default_factory=list)
    """Training uses the first. With only one name, other ASR columns are still detected."""
    intent: Names = Field(default_factory=list)
    """The values of several columns are joined with underscores."""
    scenario: str | None = None
    action: str | None = None
    slots: str | None = None
    tokens: str | None = None
    pos: str | None = None
    split: str | None = None
    id: str | None = None
    language: str | None = None

    is_format_1: ClassVar[bool] = False

    def get_names(self, role: str) -> list[str]:
        return _to_list(getattr(self, role))


class _Format1ColumnsConfig(ColumnsConfig):
    is_format_1: ClassVar[bool] = True


class LanguagesConfig(Config):
    anchor: LanguageTag
    positive: LanguageTag | None = None
    """The second training language. With None, training uses only `anchor`."""
    targets: Annotated[list[LanguageTag], BeforeValidator(_to_list)] = Field(default_factory=list)
    """The languages that are used only for zero-shot evaluation."""

    @property
    def training(self) -> list[str]:
        return [self.anchor, self.positive] if self.positive else [self.anchor]

    @property
    def all_languages(self) -> list[str]:
        return [*self.training, *self.targets]

    @model_validator(mode="after")
    def _validate_no_duplicates(self) -> Self:
        tags = self.all_languages
        if duplicate := next((tag for tag in tags if tags.count(tag) > 1), None):
            raise ValueError(
                f"it names {duplicate} twice; the training languages are always evaluated"
            )
        return self


class DataConfig(Config):
    path: Annotated[str | list[str], BeforeValidator(_validate_paths)]
    """One source or several, each of which may be a glob pattern."""
    columns: ColumnsConfig = ColumnsConfig()
    encoding: str = "utf-8"
    empty_asr: Literal["silence", "missing"] | None = None
    """The meaning of an empty ASR cell. With None it is silence, unless there are too many."""
    out_of_scope_label: Names = Field(default_factory=list)
    """The labels of the rows that belong to no intent. If empty, the usual ones are detected."""
    slots_from: str | None = Field(default=None, min_length=1)
    """A second data set, whose slots are joined to the rows that have no slot annotation."""
    languages: LanguagesConfig | None = None
    labelled_fraction: float = Field(default=1.0, gt=0, le=1)

    @property
    def paths(self) -> list[str]:
        return _to_list(self.path)

    @property
    def location(self) -> str:
        """The paths without credentials, for messages."""
        return ", ".join(map(redact_credentials, self.paths))

    @property
    def is_format_1(self) -> bool:
        """Whether to detect only the formats, columns and labels that a format 1 sweep did."""
        return self.columns.is_format_1

    def to_format_1(self) -> Self:
        """Return a copy that reads a format 1 sweep's data as that sweep did."""
        return self.model_copy(update={"columns": _Format1ColumnsConfig(**dict(self.columns))})

    def resolve_empty_asr(self) -> Self:
        """Return a copy that accepts any number of empty ASR cells, by default as silence."""
        return self.model_copy(update={"empty_asr": self.empty_asr or "silence"})

    @field_validator("columns", mode="before")
    @classmethod
    def _replace_null_columns(cls, columns: Any) -> Any:
        return {} if columns is None else columns

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("it should be an encoding, such as cp1252 or utf-16") from None
        return encoding
