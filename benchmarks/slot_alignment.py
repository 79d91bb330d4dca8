"""Compares a model's slots before and after `align_slots`, on dev and test.

Usage: slot_alignment.py MODEL_DIRECTORY DATA_PATH, for English data with SLURP's slot types.

It prints SLU-F1, and then replaces every name and place with one that no training text contains.
A predicted name or place is "not in text" if any of its words is absent from the input, and
"another entity" if such a word occurs in a name or place of the training data.
"""

import argparse
import random
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import pyarrow as pa

from harness.reporting import StreamingTable
from slutune.core.process import configure_process
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset
from slutune.data.table import get_hypotheses, get_references, get_slots, select_splits
from slutune.inference.predictions import Slot
from slutune.inference.slot_alignment import align_slots
from slutune.metrics.slots import compute_slot_counts
from slutune.model import Model

# Model-written lists of real names, some of which differ from a frequent name by a letter or two.
_NAMES = """
    aaliyah abdul agnieszka alina anders annika arjun beatrix bertrand bogdan bronwyn callum carmen
    chidi cormac dagny darius deepak dmitri elke emeka esther fatima fergus florian gareth giulia
    gunnar hamid hana hiroshi ingrid irina isolde jamal janek joan jonas joris kamala karin kenji
    kwame lars leila lorna magnus maren marta mateo mikael naomi niamh nikos olga omar oskar paolo
    petra priya quentin rafael rohan rosalind samir sanna sergei siobhan soren tamsin tariq tomas
    ursula vera vikram wanda xavier yara yusuf zainab zoltan
"""
_PLACES = """
    aarhus accra almaty antwerp arequipa bergen bilbao bolton bruges cardiff cusco dakar derby
    dundee durban exeter faro galway gdansk ghent graz haifa hobart izmir jaipur kaunas kigali kobe
    leeds leiden lille lublin lusaka malmo mombasa nantes newry odense oulu padua perth porto quito
    rabat riga salta sapporo split tampere tartu toledo trieste tromso turin utrecht varna verona
    vilnius windhoek yerevan zagreb
"""
_REPLACEMENTS_BY_TYPE = {
    "person": _NAMES.split(),
    "artist_name": _NAMES.split(),
    "business_name": _NAMES.split(),
    "place_name": _PLACES.split(),
}

type SlotLists = Sequence[Sequence[Slot]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("data_path", type=Path)
    arguments = parser.parse_args()
    configure_process()
    model = Model.load(arguments.model_directory)
    table = prepare_dataset(DataConfig(path=str(arguments.data_path)))
    train_table = select_splits(table, "train")
    train_texts = get_references(train_table).to_pylist() + get_hypotheses(train_table).to_pylist()
    train_words = set(" ".join(train_texts).split())
    entity_words = set(" ".join(_select_entities(_get_gold_slots(train_table))).split())
    columns = ["SLU-F1", "entities", "not in text", "another entity"]
    output = StreamingTable({"split": -5, "input": -24, "slots": -9} | dict.fromkeys(columns, 14))
    for split in ("dev", "test"):
        rows = select_splits(table, split)
        gold_slots = _get_gold_slots(rows)
        hypotheses, references = get_hypotheses(rows).to_pylist(), get_references(rows).to_pylist()
        inputs = {
            "hypotheses": (hypotheses, gold_slots),
            "references, unseen names": _replace_entities(references, gold_slots, train_words),
            "hypotheses, unseen names": _replace_entities(hypotheses, gold_slots, train_words),
        }
        for input_name, (texts, expected_slots) in inputs.items():
            unaligned = model.predictor.predict(texts).slots or []
            aligned = [
                [(slot.type, slot.value) for slot in align_slots(text, slots)]
                for text, slots in zip(texts, unaligned, strict=True)
            ]
            for name, slots in {"unaligned": unaligned, "aligned": aligned}.items():
                cells = _format_metrics(texts, expected_slots, slots, entity_words)
                output.print_row(split, input_name, name, *cells)


def _get_gold_slots(table: pa.Table) -> SlotLists:
    return [slots or [] for slots in get_slots(table)]


def _select_entities(slot_lists: SlotLists) -> list[str]:
    return [
        value
        for slots in slot_lists
        for slot_type, value in slots
        if slot_type in _REPLACEMENTS_BY_TYPE
    ]


def _replace_entities(
    texts: Sequence[str], gold_slots: SlotLists, train_words: Collection[str]
) -> tuple[list[str], SlotLists]:
    """Replace each word of each name and place. Omit a text that lacks any of its entities."""
    rng = random.Random(0)
    new_texts, new_slot_lists = [], []
    for text, slots in zip(texts, gold_slots, strict=True):
        new_text, new_slots, match_counts = text, list(slots), []
        for index, (slot_type, value) in enumerate(slots):
            if words := _REPLACEMENTS_BY_TYPE.get(slot_type):
                unseen_words = [word for word in words if word not in train_words]
                new_value = " ".join(rng.sample(unseen_words, len(value.split())))
                new_text, count = re.subn(rf"\b{re.escape(value)}\b", new_value, new_text, count=1)
                new_slots[index] = (slot_type, new_value)
                match_counts.append(count)
        if match_counts and all(match_counts):
            new_texts.append(new_text)
            new_slot_lists.append(new_slots)
    return new_texts, new_slot_lists


def _format_metrics(
    texts: Sequence[str], gold_slots: SlotLists, slots: SlotLists, entity_words: set[str]
) -> list[str]:
    counts = compute_slot_counts(dict(enumerate(zip(gold_slots, slots, strict=True))))
    absent_words = [
        set(re.findall(r"\w+", value)) - set(re.findall(r"\w+", text))
        for text, text_slots in zip(texts, slots, strict=True)
        for value in _select_entities([text_slots])
    ]
    absent_count = sum(map(bool, absent_words))
    other_entity_count = sum(bool(words & entity_words) for words in absent_words)
    return [
        f"{100 * counts['slu_f1'].value:.2f}",
        str(len(absent_words)),
        *(
            f"{count} ({count / max(1, len(absent_words)):.1%})"
            for count in (absent_count, other_entity_count)
        ),
    ]


if __name__ == "__main__":
    main()
