"""Scores a predictions file against SLURP's gold file, for `slutune score`."""

from dataclasses import dataclass
from pathlib import Path

from slutune.core.errors import UserError
from slutune.data.jsonl import read_records
from slutune.data.records import Record
from slutune.inference.predictions import Slot
from slutune.metrics.slots import compute_slot_counts


@dataclass(frozen=True)
class _Annotation:
    scenario: str | None = None
    action: str | None = None
    slots: tuple[Slot, ...] = ()


def score_slurp_predictions(
    gold_file: Path, predictions_file: Path, *, official: bool
) -> dict[str, float]:
    """Return the metrics, and the numbers of scored and missing predictions.

    A missing prediction counts as incorrect. If `official` is true, it is skipped instead, as in
    the official scorer.
    """
    records = list(read_records(predictions_file))
    if not records:
        raise UserError(f"{predictions_file} contains no predictions.")
    id_field = "file" if "file" in records[0].fields else "slurp_id"
    # A later record overrides an earlier one with the same ID.
    predicted_by_id = dict(_parse_prediction(record, id_field) for record in records)
    gold_by_id = dict(
        item for record in read_records(gold_file) for item in _parse_gold(record, id_field)
    )
    common_ids = gold_by_id.keys() & predicted_by_id.keys()
    if not common_ids:
        raise UserError(
            f"No {id_field} value in {predictions_file} occurs in {gold_file}. "
            "Check that both files are from the same split."
        )
    pairs = [
        (gold, predicted_by_id.get(utterance_id, _Annotation()))
        for utterance_id, gold in gold_by_id.items()
        if utterance_id in common_ids or not official
    ]
    is_scenario_correct = [gold.scenario == predicted.scenario for gold, predicted in pairs]
    is_action_correct = [gold.action == predicted.action for gold, predicted in pairs]
    is_intent_correct = map(min, is_scenario_correct, is_action_correct, strict=True)
    slot_counts = compute_slot_counts(
        {row: (gold.slots, predicted.slots) for row, (gold, predicted) in enumerate(pairs)}
    )
    return {
        "accuracy": sum(is_intent_correct) / len(pairs),
        "scenario_accuracy": sum(is_scenario_correct) / len(pairs),
        "action_accuracy": sum(is_action_correct) / len(pairs),
        **{name: counts.value for name, counts in slot_counts.items()},
        "scored": len(pairs),
        "missing": len(gold_by_id) - len(common_ids),
    }


def _parse_prediction(record: Record, id_field: str) -> tuple[str, _Annotation]:
    fields = record.fields
    try:
        slots = tuple((str(slot["type"]), str(slot["filler"])) for slot in fields["entities"])
        return str(fields[id_field]), _Annotation(fields["scenario"], fields["action"], slots)
    except (KeyError, TypeError) as error:
        raise record.create_error(
            f"a prediction needs {id_field}, scenario, action, and entities that each have a type "
            f"and a filler ({error})."
        ) from error


def _parse_gold(record: Record, id_field: str) -> list[tuple[str, _Annotation]]:
    """Return an (ID, annotation) pair per recording if `id_field` is "file", or else one pair."""
    fields = record.fields
    try:
        words = [token["surface"].lower() for token in fields["tokens"]]
        slots = tuple(
            (entity["type"], " ".join(words[index] for index in entity["span"]))
            for entity in fields["entities"]
        )
        annotation = _Annotation(str(fields["scenario"]), str(fields["action"]), slots)
        utterances = fields["recordings"] if id_field == "file" else [fields]
        return [(str(utterance[id_field]), annotation) for utterance in utterances]
    except (LookupError, TypeError, AttributeError) as error:
        raise record.create_error(f"this is not a line of SLURP's gold file ({error}).") from error
