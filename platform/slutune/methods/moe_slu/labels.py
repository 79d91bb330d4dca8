"""Builds the label vocabulary and the slot decoder's target sequences from the training table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from slutune.data.table import get_slot_types, get_slots
from slutune.inference.labels import END_SYMBOL, MAX_TARGET_LENGTH, LabelVocabulary
from slutune.inference.predictions import Slot
from slutune.inference.tokenizer import TextTokenizer
from slutune.methods.moe_slu.params import MoeSluParams


def build_label_vocabulary(
    params: MoeSluParams, train_table: pa.Table, intents: Sequence[str], tokenizer: TextTokenizer
) -> LabelVocabulary:
    labeled_table = train_table.filter(train_table["intent"].is_valid())
    slot_types = get_slot_types(labeled_table) if params.slots else []
    targets = encode_slot_targets(labeled_table, slot_types, tokenizer)
    offset = 1 + len(slot_types)
    token_ids = {symbol - offset for target in targets for symbol in target if symbol >= offset}
    return LabelVocabulary(
        classes=_assign_head_classes(labeled_table, intents),
        slot_types=slot_types,
        pieces=sorted(token_ids),
        longest_target=max(map(len, targets), default=0),
    )


def encode_slot_targets(
    table: pa.Table, slot_types: Sequence[str], tokenizer: TextTokenizer
) -> list[list[int]]:
    """Return the symbols of each row: each slot's type and value tokens, then `END_SYMBOL`.

    The target of a row without slot annotations is empty.
    """
    slots_by_row = get_slots(table) if slot_types else [None] * len(table)
    values = sorted({value for slots in slots_by_row for _, value in slots or ()})
    encoded_values = tokenizer.encode_texts(values, add_special_tokens=False)
    token_ids_by_value = dict(zip(values, encoded_values, strict=True))
    symbol_by_type = {slot_type: symbol for symbol, slot_type in enumerate(slot_types, start=1)}
    offset = 1 + len(slot_types)

    def encode_slots(slots: Sequence[Slot]) -> list[int]:
        symbols = []
        for slot_type, value in slots:
            if slot_type in symbol_by_type:  # Skip a type that occurs only in unlabeled rows.
                symbols.append(symbol_by_type[slot_type])
                symbols.extend(offset + token_id for token_id in token_ids_by_value[value])
        return [*symbols[: MAX_TARGET_LENGTH - 1], END_SYMBOL]

    return [[] if slots is None else encode_slots(slots) for slots in slots_by_row]


def _assign_head_classes(table: pa.Table, intents: Sequence[str]) -> list[list[int]]:
    """Return class indices as [heads, intents].

    There are two heads if intents and (scenario, action) pairs map one-to-one, and otherwise one.
    """
    columns = table.select(["intent", "scenario", "action"]).to_pydict().values()
    triples = set(zip(*columns, strict=True))
    pair_by_intent = {intent: (scenario, action) for intent, scenario, action in triples}
    is_one_to_one = len(triples) == len(pair_by_intent) == len({*pair_by_intent.values()})
    if not is_one_to_one or not all(map(all, pair_by_intent.values())):
        return [list(range(len(intents)))]
    names_by_head = zip(*(pair_by_intent[intent] for intent in intents), strict=True)
    return [np.unique(names, return_inverse=True)[1].tolist() for names in names_by_head]
