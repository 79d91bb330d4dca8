"""The tokenizer of a fine-tuned encoder, stored as `tokenizer.json` and `reader.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tokenizers import Tokenizer

_BACKEND_FILE = "tokenizer.json"
_SETTINGS_FILE = "reader.json"


@dataclass(frozen=True)
class TextTokenizer:
    """A thread-safe tokenizer for one encoder. The fields after `backend` are stored by name."""

    backend: Tokenizer
    pad: int
    """The ID of the padding token."""
    mask: int | None
    """The ID of the mask token, or None if the vocabulary has none."""
    first_position: int | None
    """The position ID of a sequence's first token: 0 for BERT, 2 for RoBERTa. None for an encoder
    that does not support sequence packing, and requires one padded row per sequence."""

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        backend = Tokenizer.from_str(files[_BACKEND_FILE].decode())
        backend.encode_special_tokens = True  # Tokenize a literal "<s>" in the input as plain text.
        return cls(backend, **json.loads(files[_SETTINGS_FILE]))

    def to_files(self) -> dict[str, bytes]:
        settings = {"pad": self.pad, "mask": self.mask, "first_position": self.first_position}
        return {
            _BACKEND_FILE: self.backend.to_str().encode(),
            _SETTINGS_FILE: json.dumps(settings).encode(),
        }

    def encode_texts(
        self, texts: Sequence[str], *, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Return the token IDs of each text. With `add_special_tokens`, no sequence is empty."""
        # With a leading space, a byte-level tokenizer gives the first word the same tokens as in
        # any other position. Copying a slot value from the input requires this.
        prefixed_texts = [f" {text}" if text else "" for text in texts]
        encodings = self.backend.encode_batch_fast(
            prefixed_texts, add_special_tokens=add_special_tokens
        )
        return [
            encoding.ids or ([self.pad] if add_special_tokens else []) for encoding in encodings
        ]

    def get_special_ids(self) -> list[int]:
        """Return the IDs of the tokens that delimit a sequence, and of the padding token."""
        return [*self.backend.encode("").ids, self.pad]
