"""An ASR error model for noise injection, estimated from (reference, hypothesis) pairs.

Each reference word is aligned to a segment of the hypothesis. A segment includes its trailing
space, so it can be several words, part of a word, or empty.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from rapidfuzz.distance import Levenshtein

_MAX_PAIRS = 50_000  # Aligning this many takes a few seconds.
# A word or trigram with n observations is sampled from them with probability n / (n + this).
# A word with at most this many observations is rare.
_BACKOFF_COUNT = 2
# The character model uses only this many observations of each word. Otherwise "the" would dominate
# the statistics of "th".
_MAX_CHARACTER_OBSERVATIONS_PER_WORD = 5


class WordErrorModel:
    """A word-level confusion model that backs off to character trigrams, then to characters."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Estimate the model from (reference, hypothesis) `pairs`."""
        self._segments_by_word: dict[str, list[str]] = defaultdict(list)
        self._segments_by_context: dict[str, list[str]] = defaultdict(list)
        """From misrecognized words only. The keys are trigrams and their middle characters."""
        pairs = [pair for pair in pairs if all(pair)]  # An empty text may be a missing transcript.
        if len(pairs) > _MAX_PAIRS:
            pairs = random.Random(0).sample(pairs, _MAX_PAIRS)
        for reference, hypothesis in pairs:
            for word, character_segments in align_words(reference, hypothesis):
                self._add_observation(word, character_segments)
        rare_word_errors = [
            segment.strip() != word
            for word, segments in self._segments_by_word.items()
            if len(segments) <= _BACKOFF_COUNT
            for segment in segments
        ]
        self._rare_word_error_rate = sum(rare_word_errors) / max(1, len(rare_word_errors))

    def inject_asr_errors(self, words: Iterable[str], rng: random.Random) -> list[str]:
        return "".join(self._sample_word_segment(word, rng) for word in words).split()

    def _add_observation(self, word: str, character_segments: Sequence[str]) -> None:
        word_segment, observations = "".join(character_segments), self._segments_by_word[word]
        observations.append(word_segment)
        is_error = word_segment.strip() != word
        if is_error and len(observations) <= _MAX_CHARACTER_OBSERVATIONS_PER_WORD:
            for trigram, segment in zip(_get_trigrams(word), character_segments, strict=True):
                self._segments_by_context[trigram].append(segment)
                self._segments_by_context[trigram[1]].append(segment)

    def _sample_word_segment(self, word: str, rng: random.Random) -> str:
        observations = self._segments_by_word.get(word, [])
        if _should_use_observations(len(observations), rng):
            return rng.choice(observations)
        # The network would memorize the few observed errors of a rare word, so sample new ones.
        if rng.random() >= self._rare_word_error_rate:
            return f"{word} "
        trigrams = _get_trigrams(word)
        return "".join(self._sample_character_segment(trigram, rng) for trigram in trigrams)

    def _sample_character_segment(self, trigram: str, rng: random.Random) -> str:
        observations, character = self._segments_by_context.get(trigram, []), trigram[1]
        if not _should_use_observations(len(observations), rng):
            observations = self._segments_by_context.get(character, [character])
        return rng.choice(observations)


def align_words(reference: str, hypothesis: str) -> list[tuple[str, list[str]]]:
    """Return each reference word with one hypothesis segment per character and trailing space."""
    segments = list(f"{reference} ")
    for edit in reversed(list(Levenshtein.editops(reference, hypothesis))):
        character = "" if edit.tag == "delete" else hypothesis[edit.dest_pos]
        suffix = segments[edit.src_pos] if edit.tag == "insert" else ""
        segments[edit.src_pos] = character + suffix

    alignment, start = [], 0
    for word in reference.split():
        stop = start + len(word) + 1
        alignment.append((word, segments[start:stop]))
        start = stop
    for (_, word_segments), (_, previous_segments) in pairwise(reversed(alignment)):
        if "".join(word_segments) == " ":  # The word was deleted: assign its space to the previous.
            word_segments[:] = [""] * len(word_segments)
            previous_segments[-1] += " "
    return alignment


def _get_trigrams(word: str) -> list[str]:
    """Return the trigram centered on each character of `word`, and on its trailing space."""
    padded_word = f" {word}  "
    return [padded_word[start : start + 3] for start in range(len(word) + 1)]


def _should_use_observations(observation_count: int, rng: random.Random) -> bool:
    return rng.random() * (observation_count + _BACKOFF_COUNT) < observation_count
