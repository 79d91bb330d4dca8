"""Builds small data files in the formats of the published data sets."""

import json


def write_files(directory, files):
    """Write `files`, a dict from relative paths to `str` or `bytes`, and return `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def build_slurp_row(slurp_id):
    pos_tags = {"wake": "VB", "at": "IN", str(slurp_id): "CD"}
    return {
        "slurp_id": slurp_id,
        "sentence": " ".join(pos_tags),
        "intent": "set",
        "scenario": "alarm",
        "action": "set",
        "tokens": [{"surface": word, "pos": tag} for word, tag in pos_tags.items()],
        "entities": [{"span": [1, 2], "type": "time"}],
    }


def _build_spokencse_record(slurp_id):
    record = {
        "id": 100 + slurp_id,
        "file": f"{slurp_id}.flac",
        "slurp_id": slurp_id,
        "golden": f"wake at {slurp_id}",
        "scenario": 1,
        "action": 0,
        "google": {"sentence": f"wait {slurp_id}"},
    }
    if slurp_id != 2:  # One record has no wav2vec2 hypothesis.
        record["wav2vec2"] = {"sentence": f"woke {slurp_id}"}
    return record


def build_spokencse_files():
    records = {slurp_id: _build_spokencse_record(slurp_id) for slurp_id in range(1, 6)}
    common_splits = {"train": [records[1]], "devel": [records[2]]}
    oracle_splits = {
        "oracle_eval": [records[2]],
        "google_test": [[records[3]], [records[4]]],
        "wave2vec_test": [[records[4], records[5]], []],
    }
    return {
        "slurp.json": json.dumps(common_splits | {"test": [records[3]]}),
        "slurp_with_oracle_test.json": json.dumps(common_splits | oracle_splits),
        "golden/meta.json": json.dumps({"scenario": ["music", "alarm"], "action": ["set"]}),
    }
