"""Decodes text files, and defines a record with its file name and line number."""

import codecs
from dataclasses import dataclass
from typing import Any

from slutune.core.errors import UserError
from slutune.data import limits
from slutune.data.sources import Source, read_bytes


@dataclass(frozen=True, slots=True)
class Record:
    """The fields of one line of a file. `line` counts from 1."""

    file: str
    line: int
    fields: dict[str, Any]

    def create_error(self, message: str) -> UserError:
        return UserError(f"{self.file}, line {self.line}: {message}")


def read_text(
    file: Source, encoding: str | None = None, max_bytes: int = limits.MAX_FILE_BYTES
) -> str:
    return read_utf8(file, encoding, max_bytes).decode()


def read_utf8(
    file: Source, encoding: str | None = None, max_bytes: int = limits.MAX_FILE_BYTES
) -> bytes:
    """Return the content of `file` as UTF-8, with `\\n` line endings and no byte-order mark.

    `encoding` is the value of `data.encoding`, or None for a file that must be UTF-8. The result
    is `bytes`, because a single emoji makes a `str` use four bytes for every character.
    """
    try:
        content = read_bytes(file, max_bytes).decode(encoding or "utf-8").encode()
    except UnicodeError as error:
        valid_prefix = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line_number = valid_prefix.count(b"\n") + 1
        hint = ", or set data.encoding, for example to cp1252 or utf-16" if encoding else ""
        raise UserError(
            f"{file}, line {line_number}: the text is not {(encoding or 'utf-8').upper()}. "
            f"Save the file as UTF-8{hint}."
        ) from error
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_lines(file: Source, encoding: str | None = None) -> list[str]:
    """Split at line endings only: `str.splitlines` also splits at characters such as U+2028."""
    text = read_text(file, encoding)
    return text.removesuffix("\n").split("\n") if text else []
