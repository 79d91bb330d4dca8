"""No control character of the data reaches the terminal."""

import io
import json

from rich.console import Console

import tiny
from cli_runner import invoke_cli
from slutune import events
from slutune.cli.lines import print_json_lines
from slutune.cli.output.progress import ConsoleCallback
from slutune.cli.output.rows import align_columns, print_rows
from slutune.results.formatting import format_scores

RAW_LABEL = "\x1b]0;a\x07\x9b2J\r\x7f\u202eb"
ESCAPED_LABEL = r"\x1b]0;a\x07\x9b2J\r\x7f\u202eb"


def test_check_escapes_labels_in_statistics_and_errors(tmp_path):
    rows = [{"text": "a", "intent": "x"}, {"text": "b", "intent": RAW_LABEL, "split": "test"}]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    assert f"1 row ({ESCAPED_LABEL})" in invoke_cli("data", "check", path).stdout
    tiny.write_jsonl(path, [{"text": "a", "split": RAW_LABEL}])
    assert ESCAPED_LABEL in invoke_cli("data", "check", path, expected_status=2).stderr


def test_rows_cells_scores_and_events_are_escaped():
    console = Console(file=io.StringIO())
    print_rows([("", RAW_LABEL)], console)
    ConsoleCallback(console)(events.Message(f"first line\n{RAW_LABEL}", "warning"))
    lines = [line.strip() for line in console.file.getvalue().splitlines()]
    assert lines == [ESCAPED_LABEL, "first line", ESCAPED_LABEL]
    assert align_columns([[RAW_LABEL + "\n"]]) == [ESCAPED_LABEL + r"\n"]
    assert format_scores({RAW_LABEL: 1}) == f"{ESCAPED_LABEL} 1"


def test_json_lines_escape_every_control_and_keep_the_values(capsys):
    record = {"intent": RAW_LABEL + "\x85\u2028é"}
    print_json_lines([record])
    line = capsys.readouterr().out.removesuffix("\n")
    assert (line.isprintable(), "é" in line, json.loads(line)) == (True, True, record)
