"""Parses an N-best list: a list of hypotheses, or the JSON response of an ASR service."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

MAX_HYPOTHESES = 1000

# Keys are compared in lowercase and without underscores. The first key that an object has is used.
_TEXT_KEYS = (
    *("text", "transcript", "hyp", "hypothesis", "transcription", "sentence", "utterance", "asr"),
    *("display", "displaytext", "lexical"),
)
_SCORE_KEYS = (
    *("score", "logprob", "avglogprob", "loglikelihood", "confidence", "conf", "probability"),
    *("prob", "transcriptionconfidence"),
)
_ALTERNATIVES_KEYS = ("nbest", "alternatives", "alternative", "hypotheses", "transcriptions")
_SEGMENTS_KEYS = (
    *("results", "recognizedphrases", "combinedphrases", "segments", "transcripts"),
    *("transcription", "result", "combinedrecognizedphrases"),
)
_ENVELOPE_KEYS = ("response", "transcriptevent", "transcript")
_CHANNEL_KEYS = ("channel", "channeltag", "channelid", "channellabel")
# Google omits `results`, and Azure omits `NBest`, if the audio contains no speech.
_GOOGLE_METADATA_KEYS = {
    "totalbilledtime",
    "requestid",
    "metadata",
    "resultendtime",
    "languagecode",
}
_AZURE_SILENCE_STATUSES = ("Success", "NoMatch", "InitialSilenceTimeout", "BabbleTimeout")
_CHANNELS_MESSAGE = "has several audio channels. Keep the results of the user's channel."
_MAX_DEPTH = 8
_MIN_PROBABILITY = 1e-6


class Hypothesis(NamedTuple):
    text: str
    score: float | None = None
    """A log-domain value; higher is better. Only the differences within one list have a meaning."""


def parse_nbest(value: Any) -> list[Hypothesis]:
    """Return the unnormalized hypotheses of a decoded JSON `value`, best first.

    `value` is a string; a list of strings, [text, score] pairs or objects; or a response of Google,
    Amazon, Azure or Whisper. Either all hypotheses have a score or none does. Silence is one empty
    hypothesis. The message of a ValueError continues a sentence whose subject is the value's name.
    """
    return _parse_value(value, depth=0) or [Hypothesis("")]


def rank_hypotheses(texts: Sequence[str], scores: Sequence[Any]) -> list[Hypothesis]:
    """Convert `scores` to the log domain, and sort by them. Without scores, the order is kept."""
    hypotheses = list(map(Hypothesis, texts, _convert_scores(scores), strict=True))
    return sorted(hypotheses, key=lambda hypothesis: -(hypothesis.score or 0))


def _parse_value(value: Any, depth: int) -> list[Hypothesis]:
    if isinstance(value, str):
        return [Hypothesis(value)]
    if depth < _MAX_DEPTH and isinstance(value, Mapping):
        return _parse_response(_normalize_keys(value), depth + 1)
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"must be a string, a list of hypotheses or ASR output, not {value!r:.60}."
        )
    items = [_normalize_keys(item) if isinstance(item, Mapping) else item for item in value]
    if _are_segments(items):
        return _join_segments(items, depth)
    # Azure's first hypothesis is its result, even if another has a higher confidence.
    is_ranked = any(isinstance(item, dict) and "lexical" in item for item in items)
    return _parse_alternatives(items, is_ranked=is_ranked)


def _parse_response(fields: dict[str, Any], depth: int) -> list[Hypothesis]:
    if isinstance(labels := fields.get("channellabels"), Mapping):
        channels = labels.get("channels")
        if isinstance(channels, list) and len(channels) > 1:
            raise ValueError(_CHANNELS_MESSAGE)
    alternatives = _get_first_value(fields, _ALTERNATIVES_KEYS)
    if isinstance(alternatives, list) and alternatives:
        items = [
            _normalize_keys(item) if isinstance(item, Mapping) else item for item in alternatives
        ]
        return _parse_alternatives(items, is_ranked="hypotheses" not in fields)
    if isinstance(text := _get_first_value(fields, _TEXT_KEYS), str):
        return [Hypothesis(text)]
    if isinstance(segments := _get_first_value(fields, _SEGMENTS_KEYS), list):
        if not all(isinstance(segment, Mapping) for segment in segments):
            return _parse_value(segments, depth)
        return _join_segments(list(map(_normalize_keys, segments)), depth)
    if isinstance(content := segments or _get_first_value(fields, _ENVELOPE_KEYS), Mapping):
        return _parse_value(content, depth)
    status = fields.get("recognitionstatus")
    is_silence = status in _AZURE_SILENCE_STATUSES or fields.keys() <= _GOOGLE_METADATA_KEYS
    if is_silence or alternatives == []:
        return []
    raise ValueError(
        f"contains no transcript: {fields!r:.80}. If the recognition failed, replace it with null."
    )


def _parse_alternatives(items: list[Any], *, is_ranked: bool) -> list[Hypothesis]:
    if len(items) > MAX_HYPOTHESES:
        raise ValueError(f"has {len(items):,} hypotheses, but the limit is {MAX_HYPOTHESES:,}.")
    texts, scores = [], []
    for item in items:
        match item:
            case dict():
                # Protocol buffers omit an empty transcript.
                is_empty = item.keys() <= {
                    "confidence",
                    "words",
                } and not _has_non_diarization_words(item)
                text = "" if is_empty else _get_first_value(item, _TEXT_KEYS)
                score = _get_first_value(item, _SCORE_KEYS)
                if isinstance(score, Mapping):  # Lex
                    score = score.get("score")
                if is_ranked and item.get("confidence") == 0:  # Google's value for "not set"
                    score = None
            case [str() as text, score] | [score, str() as text]:
                pass
            case _:
                text, score = item, None
        if not isinstance(text, str):
            raise ValueError(
                f"contains {item!r:.60}, but a hypothesis must be a string or an object such as "
                '{"text": "...", "score": -1.2}.'
            )
        texts.append(text)
        scores.append(score)
    if is_ranked:
        return list(map(Hypothesis, texts, _convert_scores(scores), strict=True))
    return rank_hypotheses(texts, scores)


def _has_non_diarization_words(alternative: dict[str, Any]) -> bool:
    """With diarization, Google's last result only repeats the others' words with their speakers."""
    match alternative.get("words"):
        case [Mapping() as word, *_]:
            return _normalize_keys(word).keys().isdisjoint(("speakertag", "speakerlabel"))
        case words:
            return bool(words)


def _convert_scores(scores: Sequence[Any]) -> Sequence[float | None]:
    """Convert probabilities and costs to log-domain scores. Drop all scores if one is missing."""
    numbers = [_parse_score(score) for score in scores if score not in (None, "")]
    if not numbers or len(numbers) < len(scores):
        return [None] * len(scores)
    if min(numbers) >= 0 and max(numbers) <= 1:
        return [math.log(max(number, _MIN_PROBABILITY)) for number in numbers]
    # Kaldi's costs are positive, and increase from the best hypothesis to the worst.
    if 0 <= numbers[0] < numbers[-1] and all(low <= high for low, high in pairwise(numbers)):
        return [-number for number in numbers]
    return numbers


def _parse_score(score: Any) -> float:
    try:
        if isinstance(score, str):
            number = float(unicodedata.normalize("NFKC", score).replace(",", ".").replace("−", "-"))
        else:
            number = float(score)
    except ValueError, TypeError, OverflowError:
        number = math.nan
    if isinstance(score, bool) or not math.isfinite(number):
        raise ValueError(f"has the score {score!r:.60}, which is not a finite number.")
    return number


def _are_segments(items: list[Any]) -> bool:
    """Return whether `items` are consecutive parts of the audio, not alternatives."""
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    if not items[0].keys().isdisjoint((*_ALTERNATIVES_KEYS, "recognitionstatus", "results")):
        return True
    # Alternatives may have slightly different times, and segments may overlap slightly.
    match list(map(_get_time_span, items[:2])):
        case [(first_start, first_end), (second_start, second_end)]:
            return second_start > (first_start + first_end) / 2 and second_end > first_end
    return False


def _get_time_span(fields: dict[str, Any]) -> tuple[float, float] | None:
    """Return the start and the end of a segment, in the service's unit."""
    try:
        match fields:
            case {"offset": start, "duration": duration}:
                return float(start), float(start) + float(duration)
            case {"timestamp": [start, None]}:  # Transformers, if the audio ends inside a word
                return float(start), math.inf
            case (
                {"start": start, "end": end}
                | {"starttime": start, "endtime": end}
                | {"timestamp": [start, end]}
                | {"offsets": {"from": start, "to": end}}
            ):
                return float(start), float(end)
    except ValueError, TypeError, OverflowError:
        pass
    return None


def _is_interim(segment: dict[str, Any]) -> bool:
    """Google omits `isFinal` if it is false, and sets `stability` only on an interim result."""
    is_final = segment.get("isfinal", segment.get("final", not segment.get("stability")))
    return is_final is False or segment.get("ispartial") is True


def _join_segments(segments: list[dict[str, Any]], depth: int) -> list[Hypothesis]:
    """Join the segments' hypotheses of each rank. A segment that has too few adds its best one."""
    if depth < _MAX_DEPTH and all(isinstance(item.get("results"), list) for item in segments):
        # A stream is a list of responses, whose interim results a later response replaces.
        results = [result for response in segments for result in response["results"]]
        if results:
            return _parse_value(results, depth + 1)
    final_segments = [segment for segment in segments if not _is_interim(segment)]
    channels = {str(_get_first_value(item, _CHANNEL_KEYS)) for item in segments}
    if len(channels - {"None"}) > 1:
        raise ValueError(_CHANNELS_MESSAGE)
    lists = [
        items for item in final_segments or segments[-1:] if (items := _parse_value(item, depth))
    ]
    if len(lists) == 1:
        return lists[0]
    has_scores = all(items[0].score is not None or len(items) == 1 for items in lists)
    joined = []
    for rank in range(max(map(len, lists), default=0)):
        parts = [items[rank if rank < len(items) else 0] for items in lists]
        text = " ".join(filter(None, (part.text.strip() for part in parts)))
        joined.append(
            Hypothesis(text, sum(part.score or 0 for part in parts) if has_scores else None)
        )
    return joined if len(joined) > 1 else [Hypothesis(item.text) for item in joined]


def _normalize_keys(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Normalize the keys, and drop the nulls with which Parquet fills absent keys."""
    return {_normalize_key(key): value for key, value in fields.items() if value is not None}


@lru_cache(1024)
def _normalize_key(key: object) -> str:
    return str(key).lower().replace("_", "").replace("-", "")


def _get_first_value(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None
