"""Expands the glob patterns in `data.path`, on a disk or at a URI."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import cast

from slutune.data import limits
from slutune.data.sources import Source, list_entries

_WILDCARD_PATTERN = re.compile(r"[*?\[]")


def expand_pattern(source: Source) -> list[Source]:
    """Return the existing paths that match `source`, in name order. `**` matches directories.

    A file or directory whose name equals a component is matched literally, so `[old] calls.csv`
    needs no escaping.
    """
    components: list[str] = []
    while not source.exists():
        if not source.name:
            return []
        components.insert(0, source.name)
        source = get_parent(source)
    if components and not _WILDCARD_PATTERN.search(components[0]):
        return []
    return list(_match_components(source, components, depth=0))


def get_parent(source: Source) -> Source:
    return cast("Source", source.parent)  # The stubs of `zipfile.Path.parent` say `PathLike`.


def _match_components(source: Source, components: Sequence[str], depth: int) -> Iterator[Source]:
    if not components:
        yield source
        return
    if not source.is_dir():
        return
    component, *remainder = components
    entries = list_entries(source)
    if component == "**":
        yield from _match_components(source, remainder or ["*"], depth)
        for entry in entries if remainder and depth < limits.MAX_DIRECTORY_DEPTH else ():
            yield from _match_components(entry, components, depth + 1)
        return
    matches = [entry for entry in entries if entry.name == component] or [
        entry for entry in entries if fnmatchcase(entry.name, component)
    ]
    for entry in matches:
        yield from _match_components(entry, remainder, depth)
