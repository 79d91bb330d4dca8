"""The schema of `model.json`, the metadata file of a saved model."""

from typing import Any, Literal

import regex
from pydantic import Field

from slutune.core.config import Config
from slutune.inference.nbest import NbestWeights
from slutune.text.normalization import (
    FORMAT_1_NORMALIZATION,
    LATEST_NORMALIZATION,
    Normalization,
    normalize_text,
)
from slutune.text.numbers import spell_numbers

MODEL_FORMAT = 2
MANIFEST_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"

Precision = Literal["auto", "fp32"]

_RANGE_HYPHEN_PATTERN = regex.compile(r"(?<=[\p{L}\d])(?<!\de)-(?=[\p{Sc}\d])|(?<= )[-/] ")


class Encoder(Config):
    """A Hugging Face model, and the pooling that reduces each of its layers to one vector."""

    model: str = Field(min_length=1)
    revision: str | None = None
    layers: int = Field(default=1, ge=1)
    """The number of hidden states to use, counted from the last layer."""
    pooling: Literal["mean", "first", "last", "pooler"] = "mean"
    max_tokens: int = Field(default=128, ge=4)
    allow_pickle: bool = Field(default=False, exclude_if=lambda is_allowed: not is_allowed)
    """Whether to read `pytorch_model.bin` with `weights_only=True`, if there is no safetensors."""


class Manifest(Config):
    format: int = MODEL_FORMAT
    method: str
    params: dict[str, Any]
    intents: list[str]
    languages: list[str]
    """The languages of the train and dev splits. Empty if the data specifies none."""
    normalisation: Normalization = LATEST_NORMALIZATION
    """The version of `normalize_text` that the training data was read with."""
    spells_numbers: bool = False
    """Whether the training texts spell out numbers, so that inference must spell out digits."""
    temperature: float = Field(default=1.0, gt=0)
    """The divisor of the logits when computing the confidence."""
    nbest_weights: NbestWeights | None = Field(default=None, exclude_if=lambda value: value is None)
    """The weights of an N-best list's hypotheses, fitted on dev. None means uniform weights."""
    encoders: list[Encoder]
    precision: Precision
    split_hashes: dict[str, str] = Field(default_factory=dict, exclude_if=lambda hashes: not hashes)
    """The hash of the texts in each split of the sweep's data. Empty in format 1."""

    def preprocess_text(self, text: str) -> str:
        """Return `text` in the form that the model was trained on.

        A `spoken-1` model also gets the latest version, because its own converts `[Music]` to a
        command and `.5` to 5. Without `spells_numbers`, `3-4`, `3 - 4` and `3 / 4` keep the form in
        its training data, `3 4`.
        """
        text = normalize_text(text)
        if self.spells_numbers:
            return spell_numbers(text)
        if self.normalisation == FORMAT_1_NORMALIZATION:
            return " ".join(_RANGE_HYPHEN_PATTERN.sub(" ", text).split())
        return text

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=2).encode()
