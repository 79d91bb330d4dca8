"""An ASR error model for any language and script, which needs no ASR output."""

import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

import regex

_EDIT_RATE = 0.08  # The CER of the bundled sample's ASR output.
# A grapheme cluster, so that an edit never separates a combining mark from its base.
_GRAPHEME_PATTERN = regex.compile(r"\X")


class CharacterErrorModel:
    """Deletes, substitutes and inserts characters, equiprobably.

    A new character is one that follows the preceding character in the references, so it is in the
    same script and is plausible there. A space is a character, so words also merge and split.
    """

    def __init__(self, references: Iterable[str]) -> None:
        self._successors: dict[str, list[str]] = defaultdict(list)
        for reference in references:
            for previous, character in pairwise(_GRAPHEME_PATTERN.findall(f" {reference}")):
                self._successors[previous].append(character)

    def inject_asr_errors(self, words: Iterable[str], rng: random.Random) -> list[str]:
        segments = []
        for previous, character in pairwise([" ", *_GRAPHEME_PATTERN.findall(" ".join(words))]):
            if rng.random() < _EDIT_RATE:
                new_character = rng.choice(self._successors.get(previous, [character]))
                character = rng.choice(["", new_character, new_character + character])
            segments.append(character)
        return "".join(segments).split()
