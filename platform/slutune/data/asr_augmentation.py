"""Implements `slutune data speak`: copies a data set, adding ASR hypotheses of synthetic speech."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from slutune.core.errors import UserError
from slutune.core.formatting import format_count
from slutune.data import cells, slots, speech_synthesis
from slutune.data.build import build_table
from slutune.data.column_detection import detect_columns
from slutune.data.columns import drop_absent_columns
from slutune.data.config import DataConfig
from slutune.data.dataset import read_raw_tables, resolve_sources
from slutune.data.rasa_markup import parse_rasa_markup
from slutune.data.raw_table import RawTable
from slutune.data.readers.conll import has_token_lines
from slutune.data.records import read_text
from slutune.data.sources import Source
from slutune.data.summary import compute_error_rates
from slutune.storage.paths import StoragePath
from slutune.text.normalization import normalize_text


def add_asr_hypotheses(
    config: DataConfig,
    output_path: Path,
    *,
    voices: Sequence[str],
    recognizer: str,
    snr: tuple[float, float],
    seed: int,
    on_progress: Callable[[int, int], None],
) -> str:
    """Write all rows to `output_path` with an `asr` field, and return a summary message.

    `on_progress(completed_count, total_count)` is called when the models are loaded, and after each
    utterance. The other keyword arguments are those of `synthesize_hypotheses`.
    """
    if output_path.exists():
        raise UserError(f"{output_path} exists already. Specify a new output file.")
    if output_path.suffix.lower() != ".jsonl" or not output_path.parent.is_dir():
        raise UserError(
            f"Can't write {output_path}: the output must be a .jsonl file in an existing directory."
        )
    sources = resolve_sources(config)
    # Validate the rows before the slow synthesis, which fills the empty ASR cells.
    build_table(
        _read_input(sources, config),
        config.resolve_empty_asr(),
        has_several_sources=len(sources) > 1,
    )
    rows = [
        row
        for table in _read_input(sources, config)
        if len(table)
        for row in _get_rows(table, config)
    ]
    if not (text_rows := [(text, fields) for text, fields in rows if text]):
        raise UserError(f"{config.location} has no row with a 'text' value to synthesize.")

    hypotheses = speech_synthesis.synthesize_hypotheses(
        [text for text, _ in text_rows], voices=voices, recognizer=recognizer, snr=snr, seed=seed
    )
    on_progress(0, len(text_rows))
    for index, ((_, fields), hypothesis) in enumerate(zip(text_rows, hypotheses, strict=True)):
        fields["asr"] = normalize_text(hypothesis)
        on_progress(index + 1, len(text_rows))

    lines = (json.dumps(fields, ensure_ascii=False, default=str) + "\n" for _, fields in rows)
    content = "".join(lines).encode(errors="backslashreplace")
    StoragePath.from_path(output_path.parent).write_file(output_path.name, content)
    pairs = [{"text": normalize_text(text), "asr": fields["asr"]} for text, fields in text_rows]
    error_rates = str(compute_error_rates(pa.Table.from_pylist(pairs))) or "no words"
    utterances = format_count(len(text_rows), "utterance")
    return f"Wrote {output_path}: {utterances} synthesized and transcribed, {error_rates}"


def _read_input(sources: list[Source], config: DataConfig) -> Iterator[RawTable]:
    """Read any supported format, or a .txt file with one utterance per line."""
    if len(sources) > 1 or sources[0].suffix.lower() != ".txt":
        return read_raw_tables(config, sources)
    text = read_text(sources[0], config.encoding)
    lines = text.split("\n")
    if has_token_lines(text) or all("\t" in line.strip() for line in lines if line.strip()):
        return read_raw_tables(config, sources)
    table = RawTable(str(sources[0]))
    for line_number, line in enumerate(lines, start=1):
        if line.strip():
            table.append_row(line_number, {"text": line})
    return iter([table])


def _get_rows(table: RawTable, config: DataConfig) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield each row's unnormalized text and its non-null fields.

    A row without a split or a language gets the one from the file name.
    """
    mapping = detect_columns(table, drop_absent_columns(config.columns, list(table.columns)))
    role = "text" if "text" in mapping.names_by_role else "tokens"
    texts = None
    if role in mapping.names_by_role:
        column = cells.read_string_column(table, mapping.names_by_role[role], role)
        texts = column.to_pylist()
        if role == "text" and slots.has_rasa_markup(column):
            texts = [text and parse_rasa_markup(text).text for text in texts]
    for index, values in enumerate(zip(*map(table.get_cells, table.columns), strict=True)):
        fields = dict(zip(table.columns, values, strict=True))
        for name, default in [("split", table.split), ("language", table.language)]:
            column_name = mapping.names_by_role.get(name, name)
            fields[column_name] = fields.get(column_name) or default
        non_null_fields = {name: value for name, value in fields.items() if value is not None}
        yield texts[index] if texts else None, non_null_fields
