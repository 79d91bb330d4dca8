"""Collects the examples of an export into a raw table, and reports the parts that are not used."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import regex

from slutune.core.errors import UserError
from slutune.core.formatting import format_count, format_names
from slutune.data import limits
from slutune.data.raw_table import RawTable

OUT_OF_SCOPE_INTENT = "out_of_scope"
"""The label of the examples that an export gives for its fallback intent."""
# Scripts without case often have no space at the edge of a slot, so they are not checked.
_INSIDE_WORD_PATTERN = regex.compile(r"\p{Cased}[\p{Cased}\p{M}]")


class Span(NamedTuple):
    start: int
    end: int
    """Exclusive."""
    slot_type: str
    value: object = None
    """The text at the offsets, if the export records it."""


class Labels(NamedTuple):
    """What an example shares with the other examples of its intent or its file."""

    location: str
    """The file, and the position in it if that is known, as they appear in an error message."""
    intent: str | None
    language: str | None = None
    split: str | None = None


class ExportBuilder:
    def __init__(self, source_name: str, format_name: str) -> None:
        self._table = RawTable(source_name, unit="example", has_canonical_columns=True)
        self._format_name = format_name
        self._unused_counts: Counter[str] = Counter()
        self._misaligned_texts: list[str] = []
        self._declared_intents: dict[str, None] = {}  # An ordered set.

    def add_example(
        self,
        labels: Labels,
        text: str,
        slots: Iterable[tuple[str, str]] | None,
        template_id: str | None = None,
    ) -> None:
        """Add a row. `slots` has (type, value) pairs, or is None if the text is not annotated."""
        if not text.strip():
            self.count_unused("empty examples")
            return
        if len(text) > limits.MAX_UTTERANCE_CHARACTERS:
            raise UserError(
                f"{labels.location}: the example {text!r:.60} has {len(text):,} characters, but "
                f"the limit is {limits.MAX_UTTERANCE_CHARACTERS:,}."
            )
        fields: dict[str, Any] = {
            "text": text,
            "intent": labels.intent,
            "slots": None if slots is None else [{"type": t, "value": v} for t, v in slots],
            "id": template_id,
            "split": labels.split,
            "language": labels.language,
        }
        self._table.append_row(len(self._table) + 1, fields)

    def add_segments(self, labels: Labels, segments: Sequence[tuple[str, str | None]]) -> None:
        """Add an example from its consecutive (text, slot type or None) segments."""
        slots = [(slot_type, text) for text, slot_type in segments if slot_type]
        self.add_example(labels, "".join(text for text, _ in segments), slots)

    def add_spans(
        self, labels: Labels, text: str, spans: Iterable[Span], *, is_utf16: bool = False
    ) -> None:
        """Add an example whose slots are offsets, in characters or in UTF-16 code units.

        Slots cannot overlap, so of overlapping spans only the innermost, or the first, is used.
        An offset inside a word usually means that the text was edited after it was annotated, so
        such an example is not annotated, unless the span's value confirms the offsets.
        """
        encoding, unit_bytes = ("utf-16-le", 2) if is_utf16 else ("utf-32-le", 4)
        code_units = text.encode(encoding, "replace")

        def slice_text(start: int, end: int) -> str:
            return code_units[start * unit_bytes : end * unit_bytes].decode(encoding, "replace")

        slots, previous_end, is_aligned = [], 0, True
        for start, end, slot_type, expected_value in sorted(spans, key=lambda s: (s.end, -s.start)):
            if not 0 <= start < end <= len(code_units) // unit_bytes:
                raise UserError(
                    f"{labels.location}: the entity {slot_type!r:.60} has the offsets {start} to "
                    f"{end}, which are not a part of {text!r:.80}. Correct the offsets."
                )
            if start < previous_end:
                self.count_unused("entities that contain or overlap another")
                continue
            slots.append((slot_type, value := slice_text(start, end)))
            previous_end = end
            boundaries = (slice_text(offset - 1, offset + 1) for offset in (start, end) if offset)
            if value != expected_value and any(map(_INSIDE_WORD_PATTERN.fullmatch, boundaries)):
                is_aligned = False
        if not is_aligned:
            self._misaligned_texts.append(text)
        self.add_example(labels, text, slots if is_aligned else None)

    def declare_intent(self, intent: str) -> None:
        """Record an intent that the export defines, so that it is reported if it has no example."""
        self._declared_intents[intent] = None

    def count_unused(self, plural_noun: str, count: int = 1) -> None:
        self._unused_counts[plural_noun] += count

    def add_warning(self, message: str) -> None:
        self._table.warnings.append(f"{self._table.file}: {message}")

    def report_skipped_files(self, file_names: Sequence[str]) -> None:
        if file_names:
            self.add_warning(f"not read: {format_names(file_names)}.")

    def build_table(self) -> RawTable:
        table = self._table
        if not len(table):
            raise UserError(f"The {self._format_name} export {table.file} has no examples.")
        if counts := [f"{noun} ({count:,})" for noun, count in (+self._unused_counts).items()]:
            self.add_warning(f"not used from this {self._format_name} export: {', '.join(counts)}.")
        if texts := self._misaligned_texts:
            self.add_warning(
                f"the slots of {format_count(len(texts), 'example')} are not used, because an "
                f"entity's offset is inside a word, as in {texts[0]!r:.80}. Correct the offsets."
            )
        used_intents = {OUT_OF_SCOPE_INTENT, *table.get_cells("intent")}
        if empty_intents := [name for name in self._declared_intents if name not in used_intents]:
            self.add_warning(f"intents without examples: {format_names(empty_intents)}.")
        table.columns = {name: cells for name, cells in table.columns.items() if any(cells)}
        if "split" in table.columns:
            table.columns["split"] = [split or "train" for split in table.get_cells("split")]
        return table
