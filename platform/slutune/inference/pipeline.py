"""Normalizes raw texts for a `Predictor`, and decodes its output to intents and slots."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from slutune.core.errors import UserError
from slutune.inference.nbest import NbestLists, NbestWeights
from slutune.inference.offsets import OffsetMap
from slutune.inference.predictions import Predictor, Slot
from slutune.inference.slot_alignment import align_slots
from slutune.text.nbest import Hypothesis, parse_nbest

_MAX_TEXT_CHARACTERS = 20_000  # far more than fit in an encoder's token limit


class SlotPrediction(TypedDict):
    type: str
    value: str
    """Always `text[start:end]`, where the offsets count Unicode code points."""
    start: int
    end: int
    normalized_value: str
    """The normalized `value`, with the ASR errors repaired that the span supports."""


class UtterancePrediction(TypedDict):
    text: str
    intent: str
    confidence: float
    slots: list[SlotPrediction]


@dataclass(frozen=True, kw_only=True)
class InferencePipeline:
    """A `Predictor` with its pre- and post-processing. See `Manifest` for the other fields."""

    predictor: Predictor
    intents: Sequence[str]
    preprocess_text: Callable[[str], str]
    temperature: float
    nbest_weights: NbestWeights | None = None

    def predict(self, texts: Sequence[Any]) -> list[UtterancePrediction]:
        """Return a dict with `text`, `intent`, `confidence` and `slots` for each item, in order.

        An item is a text or an N-best list, in any form that `parse_nbest` accepts.
        """
        if isinstance(texts, str | Mapping):
            kind = "string" if isinstance(texts, str) else "dict"
            raise TypeError(f"texts must be a list of utterances, not a single {kind}")
        return self.predict_nbest(
            [parse_utterance(item, f"texts[{index}]") for index, item in enumerate(texts)]
        )

    def predict_nbest(self, lists: Sequence[Sequence[Hypothesis]]) -> list[UtterancePrediction]:
        """Return a prediction for each non-empty list of unnormalized hypotheses, best first.

        Its `text` and `slots` are those of the best hypothesis that supports its intent.
        """
        if not lists:
            return []
        normalized_by_text = {
            text: self.preprocess_text(text[:_MAX_TEXT_CHARACTERS])
            for text in {text for nbest in lists for text, _ in nbest}
        }
        # Of the hypotheses that differ only in case or punctuation, the best is kept.
        distinct_lists: list[dict[str, Hypothesis]] = [{} for _ in lists]
        for distinct, nbest in zip(distinct_lists, lists, strict=True):
            for hypothesis in nbest:
                distinct.setdefault(normalized_by_text[hypothesis.text], hypothesis)
        normalized_lists = [
            [Hypothesis(text, score) for text, (_, score) in distinct.items()]
            for distinct in distinct_lists
        ]
        texts = sorted(set(normalized_by_text.values()))
        predictions = self.predictor.predict(texts)
        predictions.validate_logits()
        combined = NbestLists(normalized_lists, texts).combine_predictions(
            predictions.logits, self.temperature, self.nbest_weights or NbestWeights()
        )
        results: list[UtterancePrediction] = []
        for distinct, intent_index, confidence, text_index in zip(
            distinct_lists,
            combined.intent_indices.tolist(),
            combined.confidences.tolist(),
            combined.text_indices.tolist(),
            strict=True,
        ):
            text = distinct[texts[text_index]].text
            slots = predictions.slots[text_index] if predictions.slots else ()
            results.append(
                {
                    "text": text,
                    "intent": self.intents[intent_index],
                    "confidence": confidence,
                    "slots": build_slot_predictions(
                        text, texts[text_index], slots, self.preprocess_text
                    ),
                }
            )
        return results


def parse_utterance(value: Any, name: str) -> list[Hypothesis]:
    """Return the hypotheses of `value`. If it is invalid, raise a `UserError` about `name`."""
    try:
        return parse_nbest(value)
    except ValueError as error:
        raise UserError(f"{name} {error}") from error


def build_slot_predictions(
    text: str, normalized_text: str, slots: Sequence[Slot], preprocess_text: Callable[[str], str]
) -> list[SlotPrediction]:
    """Align the `slots` that were predicted from `normalized_text` to spans of the raw `text`."""
    if not slots:
        return []
    offset_map = OffsetMap(text[:_MAX_TEXT_CHARACTERS], normalized_text, preprocess_text)
    aligned_slots = align_slots(normalized_text, slots)
    slot_predictions: list[SlotPrediction] = []
    for slot in aligned_slots:
        start, end = offset_map.get_raw_span(slot.span)
        # Part of a written number, such as "twenty" in "25", would be a different quantity.
        first, last = offset_map.extend_span(slot.span)
        whole_value, value = normalized_text[first:last].strip(), slot.value
        slot_count = sum(first < other.span[1] and other.span[0] < last for other in aligned_slots)
        if slot_count == 1 and whole_value != normalized_text[slice(*slot.span)]:
            value = whole_value
        slot_predictions.append(
            {
                "type": slot.type,
                "value": text[start:end],
                "start": start,
                "end": end,
                "normalized_value": value,
            }
        )
    return slot_predictions
