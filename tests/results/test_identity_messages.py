"""The error for a sweep whose data has changed."""

import pytest

import tiny
from slutune.core.errors import UserError
from slutune.results.identity import validate_resumable
from slutune.spec.resolved import load_spec


def test_error_after_a_mistyped_header_names_the_unread_column(create_harness, tiny_spec, tmp_path):
    rows = [{"anotation": row.pop("annotation"), **row} for row in tiny.generate_utterances()]
    path = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    with pytest.raises(UserError, match=r"mistyped name.*Not read: anotation.\nTo resume it"):
        validate_resumable(create_harness().directory, load_spec(tiny_spec, [f"data.path={path}"]))
