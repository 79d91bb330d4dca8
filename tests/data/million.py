"""Writes a large CSV file for timing `slutune data check`.

Usage: python tests/data/million.py ROW_COUNT OUTPUT_PATH

Every text is distinct, cased and punctuated, and has an ASR hypothesis and a slot annotation.
"""

import csv
import json
import random
import sys
from pathlib import Path

SAMPLE_PATH = Path(__file__).parents[2] / "platform" / "slutune" / "data" / "sample" / "train.jsonl"


def write_csv(row_count: int, output_path: Path) -> None:
    rows = [json.loads(line) for line in SAMPLE_PATH.read_text("utf-8").splitlines()]
    rng = random.Random(0)
    with output_path.open("w", encoding="utf-8", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["id", "split", "text", "asr", "intent", "annotation"])
        for index in range(row_count):
            row, split = rng.choice(rows), rng.choice(["train"] * 8 + ["dev", "test"])
            text = f"{row['text'].capitalize()}, number {index}!"
            hypothesis, annotation = (f"{row[key]} number {index}" for key in ("asr", "annotation"))
            writer.writerow([index, split, text, hypothesis, row["intent"], annotation])


if __name__ == "__main__":
    write_csv(int(sys.argv[1]), Path(sys.argv[2]))
