"""Streaming input and output of `slutune predict`: text or JSON lines in, JSON Lines out."""

import codecs
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import cast

from slutune.core.errors import UserError
from slutune.core.formatting import CONTROL_CHARACTER_PATTERN
from slutune.inference.pipeline import parse_utterance
from slutune.text.nbest import Hypothesis

_CHUNK_BYTES = 2**17


def read_line_batches(path: Path | None) -> Iterator[list[str]]:
    """Open `path`, or standard input if it is None, and iterate over batches of its lines.

    A batch holds the lines that are available, so a client that waits for each prediction before
    it sends the next line does not deadlock.
    """
    try:
        stream = path.open("rb") if path else cast(io.BufferedReader, sys.stdin.buffer)
    except OSError as error:
        raise UserError(f"Can't read {path}: {error.strerror}.") from error
    return _iterate_batches(stream, str(path or "Standard input"))


def parse_json_batches(batches: Iterable[list[str]]) -> Iterator[list[list[Hypothesis]]]:
    """Parse each line as an utterance. Yield all lines before an invalid one, then raise."""
    line_numbers = count(1)
    for lines in batches:
        lists = []
        try:
            for line in lines:
                lists.append(_parse_json_line(line, f"Line {next(line_numbers)}"))
        except UserError:
            yield lists
            raise
        yield lists


def print_json_lines(records: Iterable[Mapping[str, object]]) -> None:
    """Print `records`. `json` escapes only C0 controls, so the other controls are escaped here."""
    lines = (
        CONTROL_CHARACTER_PATTERN.sub(
            lambda match: f"\\u{ord(match[0]):04x}", json.dumps(record, ensure_ascii=False)
        )
        for record in records
    )
    print("".join(line + "\n" for line in lines), end="", flush=True)


def _parse_json_line(line: str, name: str) -> list[Hypothesis]:
    """A blank line is an empty text, so that the output has one line per input line."""
    try:
        value = json.loads(line) if line.strip() else ""
        json.dumps(value, ensure_ascii=False).encode()  # Rejects an unpaired surrogate escape.
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{name} is not valid JSON: {error}. Write one JSON value per line, such as "
            '{"text": "wake me at six"}.'
        ) from error
    return parse_utterance(value, name)


def _iterate_batches(stream: io.BufferedReader, source_name: str) -> Iterator[list[str]]:
    utf8_decoder = codecs.getincrementaldecoder("utf-8-sig")()
    decoder = io.IncrementalNewlineDecoder(utf8_decoder, translate=True)
    partial_line_chunks: list[str] = []
    try:
        with stream:
            while chunk := stream.read1(_CHUNK_BYTES):
                *lines, remainder = decoder.decode(chunk).split("\n")
                if lines:
                    yield ["".join([*partial_line_chunks, lines[0]]), *lines[1:]]
                    partial_line_chunks = []
                partial_line_chunks.append(remainder)
        if last_line := "".join(partial_line_chunks) + decoder.decode(b"", final=True):
            yield [last_line.removesuffix("\n")]
    except UnicodeDecodeError as error:
        raise UserError(f"{source_name} is not UTF-8. Save it as UTF-8.") from error
