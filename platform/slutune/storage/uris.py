"""Detects and opens URIs, and removes their credentials from messages."""

import re
import string
from pathlib import Path
from urllib.parse import quote

from pyarrow import ArrowException, fs

from slutune.core.errors import UserError

_CREDENTIALS_PATTERN = re.compile(
    r"(?<=://)[^/\s:@]*:(?!\d+/)\S*@"  # user:password@, but not host:port/
    r"|(?:(?<=http://)|(?<=https://))[^/\s@]+@"
    r"|(?<=[?&])[\w-]*(?:password|secret|token|key|sig|signature)=[^&\s]*&?",
    re.IGNORECASE,
)


def is_uri(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def open_uri(uri: str) -> tuple[fs.FileSystem, str, str]:
    """Return the file system of `uri`, the path within that file system, and the scheme."""
    scheme = uri.partition("://")[0]
    encoded_uri = quote(uri, safe=string.punctuation)  # encodes spaces and non-ASCII characters
    try:
        filesystem, path = fs.FileSystem.from_uri(encoded_uri)
    except (ArrowException, OSError, ValueError, ImportError) as error:
        reason = str(error).replace(encoded_uri, f"{scheme}://…")
        raise UserError(f"pyarrow can't open the {scheme}:// URI: {reason}") from error
    return filesystem, path, scheme


def redact_credentials(text: str) -> str:
    """Remove passwords and tokens from every URI in `text`."""
    return _CREDENTIALS_PATTERN.sub("", text) if "://" in text else text


def build_sqlite_url(path: str | Path) -> str:
    return f"sqlite:///{quote(str(Path(path).absolute()))}"
