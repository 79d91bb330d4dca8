"""The output vocabulary of MoE-SLU, stored as `labels.json`: intent classes and decoder symbols.

A symbol is an integer. 0 is `END_SYMBOL`, the slot types follow from 1, and a token's symbol is its
ID plus the number of these special symbols.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray

from slutune.inference.predictions import Slot
from slutune.inference.tokenizer import TextTokenizer
from slutune.text.normalization import normalize_text

LABELS_FILE = "labels.json"

END_SYMBOL = 0
"""The last symbol of every target sequence, and the decoder's first input."""

MAX_TARGET_LENGTH = 96
"""The maximum number of symbols in a target sequence, including `END_SYMBOL`."""

# WordPiece splits "o'clock" and "7:30" at the punctuation, and decoding inserts spaces there.
_SPACED_PUNCTUATION_PATTERN = regex.compile(r" ?(') ?|(?<=\d) ([.,:/]) (?=\d)")


@dataclass(frozen=True)
class LabelVocabulary:
    """The classes of the intent heads and the symbols of the decoder. Fields are stored by name."""

    classes: list[list[int]]
    """Class indices as [heads, intents]. There is one head, or a scenario and an action head."""
    slot_types: list[str]
    """Empty for a model without a slot decoder."""
    pieces: list[int]
    """The sorted token IDs of the training slot values. The decoder can generate these tokens, and
    can output any other token only by copying it from the input."""
    longest_target: int
    """The number of symbols in the longest training target, which limits the decoding steps."""

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        return cls(**json.loads(content))

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def special_symbol_count(self) -> int:
        return 1 + len(self.slot_types)

    @cached_property
    def output_symbols(self) -> NDArray[np.int64]:
        """The symbols that the decoder's output layer scores, in ascending order."""
        offset = self.special_symbol_count
        return np.array([*range(offset), *(offset + token_id for token_id in self.pieces)])

    def build_output_columns(
        self, token_ids: NDArray[np.int64], tokenizer: TextTokenizer
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the symbol of each output column, and the column of each of `token_ids`.

        The columns are `output_symbols`, followed by the other input tokens, which can only be
        copied. Special tokens map to `END_SYMBOL`, so copying one ends the sequence.
        """
        is_special = np.isin(token_ids, tokenizer.get_special_ids())
        input_symbols = np.where(is_special, END_SYMBOL, token_ids + self.special_symbol_count)
        copy_only_symbols = np.setdiff1d(input_symbols, self.output_symbols)
        column_symbols = np.concatenate([self.output_symbols, copy_only_symbols])
        order = np.argsort(column_symbols)
        return column_symbols, order[np.searchsorted(column_symbols, input_symbols, sorter=order)]

    def decode_slots(
        self, symbols: Sequence[int], text: str, tokenizer: TextTokenizer
    ) -> list[Slot]:
        """Convert the decoder's `symbols` for the input `text` to slots. Omit empty values."""
        offset = self.special_symbol_count
        tokenized_slots: list[tuple[str, list[int]]] = []
        for symbol in symbols:
            if symbol == END_SYMBOL:
                break
            if symbol < offset:
                tokenized_slots.append((self.slot_types[symbol - 1], []))
            else:
                tokenized_slots[-1][1].append(symbol - offset)
        return [
            (slot_type, value)
            for slot_type, token_ids in tokenized_slots
            if token_ids and (value := _decode_value(token_ids, text, tokenizer))
        ]


def _decode_value(token_ids: list[int], text: str, tokenizer: TextTokenizer) -> str:
    """Return the span of `text` that `token_ids` match, or the decoded tokens if there is none.

    The span is preferred because a tokenizer can strip accents or output its unknown token.
    """
    prefixed_text = f" {text}"
    encoding = tokenizer.backend.encode(prefixed_text, add_special_tokens=False)
    text_ids, offsets = encoding.ids, encoding.offsets
    for start in range(len(text_ids) - len(token_ids) + 1):
        stop = start + len(token_ids)
        if text_ids[start:stop] == token_ids:
            return prefixed_text[offsets[start][0] : offsets[stop - 1][1]].strip()
    decoded = tokenizer.backend.decode(token_ids).removeprefix("##")
    joined = _SPACED_PUNCTUATION_PATTERN.sub(lambda match: match[1] or match[2], decoded)
    return normalize_text(joined)
