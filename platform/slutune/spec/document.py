"""Merges a spec and its overrides into a document: one plain mapping with absolute paths.

The Python API imports this module in the caller's process, so NumPy and the modules that need
pyarrow are imported inside functions.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from slutune.core.errors import UserError, suggest_name
from slutune.core.formatting import GREEK_TO_PARAM_NAME
from slutune.spec.yaml_parser import MAX_DEPTH, MAX_SPEC_BYTES, MAX_VALUE_COUNT, parse_yaml

type SpecSource = str | os.PathLike[str] | Mapping[str, Any]
"""A path, the name of a shipped spec, `env:NAME`, or a mapping with the keys of a spec file."""
type Overrides = Sequence[str] | Mapping[str, Any]
"""`KEY=VALUE` strings whose values are YAML, or a mapping of dotted keys to Python values."""

_DEFAULT_SWEEP_NAME = "sweep"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the specs inside the package, and a clone has them in its root directory.
_SHIPPED_SPEC_DIRECTORIES = (
    _PACKAGE_DIRECTORY / "search_spaces",
    _PACKAGE_DIRECTORY.parents[1] / "search_spaces",
)


def list_shipped_specs() -> dict[str, Path]:
    """Return the path of each shipped spec by its name."""
    directories = _SHIPPED_SPEC_DIRECTORIES
    directory = next(filter(Path.is_dir, directories), directories[0])
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_spec_document(
    source: SpecSource, overrides: Overrides = (), *, is_remote: bool = False
) -> dict[str, Any]:
    """Read `source` and apply `overrides`, without validating the result against the schema.

    Relative paths in a file start from its directory, and all others from the current directory.
    With `is_remote`, another machine opens the paths, so they need not exist locally.
    """
    base_directory, defaults = Path.cwd(), {}
    if isinstance(source, Mapping):
        document, defaults = to_plain_value(source), {"name": _DEFAULT_SWEEP_NAME}
    elif isinstance(source, str) and source.startswith("env:"):
        document = _parse_document(_read_environment_variable(source.removeprefix("env:")), source)
    elif isinstance(source, str | os.PathLike):
        from slutune.data.records import read_text

        path = _find_spec_file(os.fsdecode(source))
        document = _parse_document(read_text(path, max_bytes=MAX_SPEC_BYTES), str(path))
        base_directory, defaults = path.parent, {"name": path.stem}
    else:
        raise UserError(
            f"The spec has type {type(source).__name__}, but it must be a path, the name of a "
            "shipped spec or a mapping."
        )
    document = apply_overrides(document, base_directory, overrides, is_remote=is_remote)
    _split_objective_list(document)
    return defaults | {key: value for key, value in document.items() if value is not None}


def apply_overrides(
    document: dict[str, Any], base_directory: Path, overrides: Overrides, *, is_remote: bool = False
) -> dict[str, Any]:
    """Return a normalized copy of `document` with `overrides` applied in order.

    Relative paths start from `base_directory` in `document`, and from the current directory in
    `overrides`.
    """
    from slutune.spec.normalization import SpecNormalizer

    document = SpecNormalizer(base_directory, is_remote).normalize_value(document)
    normalizer = SpecNormalizer(Path.cwd(), is_remote)
    for override_name, key, value in _parse_overrides(overrides):
        key_path = tuple(GREEK_TO_PARAM_NAME.get(part, part) for part in key.strip().split("."))
        _set_value(document, key_path, normalizer.normalize_value(value, key_path), override_name)
        if key_path == ("method",) and value is not None:
            _replace_candidates_with_method(document)
    return document


def to_plain_value(value: Any, key: str = "") -> Any:
    """Return a deep copy of `value` that has only dict, list, str, int, float, bool and None.

    Mappings become dicts, tuples and NumPy arrays become lists, NumPy scalars become Python scalars
    and path-like objects become absolute paths. Any other type raises a `UserError` that names its
    dotted key, which starts with `key`. The depth and value count have the limits of a spec file.
    """
    import numpy as np

    value_count = 0

    def convert_value(value: Any, key: str, depth: int) -> Any:
        nonlocal value_count
        value_count += 1
        name, prefix = key or "The spec", f"{key}." if key else ""
        if depth > MAX_DEPTH:  # This also ends the recursion on a container that contains itself.
            raise UserError(f"{name} is nested too deeply. The limit is {MAX_DEPTH} levels.")
        if value_count > MAX_VALUE_COUNT:
            raise UserError(f"{name} exceeds the limit of {MAX_VALUE_COUNT:,} values in a spec.")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        match value:
            case None | bool():
                return value
            # YAML serializers reject subclasses such as enums, so these return the base type.
            case int():
                return int(value)
            case float():
                return float(value)
            case str():
                return str.__str__(value)
            case os.PathLike():
                return str(Path.cwd() / os.path.expanduser(os.fsdecode(value)))  # noqa: PTH111
            case list() | tuple():
                return [
                    convert_value(item, f"{prefix}{index}", depth + 1)
                    for index, item in enumerate(value)
                ]
            case Mapping():
                for item_key in value:
                    if not isinstance(item_key, str):
                        raise UserError(f"The key {prefix}{item_key!r:.80} must be a string.")
                return {
                    str.__str__(item_key): convert_value(item, prefix + item_key, depth + 1)
                    for item_key, item in value.items()
                }
        raise UserError(
            f"{name} has type {type(value).__name__}, but it must be a string, number, boolean, "
            "None, path, list or mapping."
        )

    return convert_value(value, key, 0)


def _replace_candidates_with_method(document: dict[str, Any]) -> None:
    """Keep only the encoders and params of the first candidate that has `document`'s method."""
    candidates = document.pop("candidates", None)
    for entry in candidates if isinstance(candidates, list) else ():
        if isinstance(entry, dict) and entry.get("method") == document["method"]:
            document["encoders"] = document.get("encoders") or entry.get("encoders", [])
            params, shared_params = entry.get("params") or {}, document.get("params") or {}
            if isinstance(params, dict) and isinstance(shared_params, dict):
                document["params"] = params | shared_params
            return


def _split_objective_list(document: dict[str, Any]) -> None:
    """Keep the first dev metric of a list as `search.objective`. The others are secondary."""
    from slutune.spec.schema import COST_NAMES

    search = document.get("search")
    if not isinstance(search, dict) or not isinstance(names := search.get("objective"), list):
        return
    objective = next((name for name in names if name not in COST_NAMES), None)
    if objective is None:
        raise UserError(
            f"search.objective is {names}, but it must include a dev metric, such as accuracy."
        )
    secondary_objectives = [name for name in names if name != objective]
    search |= {"objective": objective, "secondary_objectives": secondary_objectives}


def _find_spec_file(source: str) -> Path:
    """Return the file at the path `source`, or else the shipped spec of that name."""
    path, shipped_specs = Path(source), list_shipped_specs()
    if path.is_file():
        return path
    if path.parent in (Path(), Path("search_spaces")) and path.stem in shipped_specs:
        return shipped_specs[path.stem]
    raise UserError(
        f"{source} is neither a file nor the name of a shipped spec. "
        f"{suggest_name(path.stem, shipped_specs)}"
    )


def _read_environment_variable(name: str) -> str:
    """Return the text of the spec `env:NAME`, the form in which a RayJob passes it to its pod."""
    if not (content := os.fsencode(os.environ.get(name, ""))):
        raise UserError(f"env:{name}: that environment variable is not set. Set it to a spec.")
    if len(content) > MAX_SPEC_BYTES:
        raise UserError(
            f"env:{name} has {len(content):,} bytes, but the limit is {MAX_SPEC_BYTES:,}."
        )
    try:
        return content.decode()
    except UnicodeError:
        raise UserError(f"env:{name} is not UTF-8.") from None


def _parse_document(text: str, source_name: str) -> dict[str, Any]:
    document = parse_yaml(text, source_name)
    if not isinstance(document, dict):
        raise UserError(f"{source_name} must be a mapping with keys such as 'method:' and 'data:'.")
    return document


def _parse_overrides(overrides: Overrides) -> Iterator[tuple[str, str, Any]]:
    """Yield each override's name for error messages, its dotted key and its value."""
    if isinstance(overrides, Mapping):
        for key, value in to_plain_value(overrides).items():
            if not key.strip() or key.count(".") >= MAX_DEPTH:
                raise UserError(
                    f"The override key {key!r:.60} must have 1 to {MAX_DEPTH} levels, "
                    "as in 'search.trials'."
                )
            yield f"Override {key}", key, value
        return
    is_sequence = isinstance(overrides, Sequence) and not isinstance(overrides, str)
    if not is_sequence or not all(isinstance(override, str) for override in overrides):
        raise UserError(
            "overrides must be a mapping, such as {'search.trials': 8}, or a list of strings, "
            "such as ['search.trials=8']."
        )
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not key.strip():
            raise UserError(f"--set {override}: write KEY=VALUE, such as search.trials=8.")
        if key.count(".") >= MAX_DEPTH or len(override) > MAX_SPEC_BYTES:
            raise UserError(
                f"--set {key:.60}: the limits are {MAX_DEPTH} levels and {MAX_SPEC_BYTES:,} bytes."
            )
        is_glob = text.startswith("*")  # YAML would parse it as an alias.
        yield f"--set {key}", key, text if is_glob else parse_yaml(text, f"--set {key}")


def _set_value(
    document: dict[str, Any], key_path: tuple[str, ...], value: Any, override_name: str
) -> None:
    if key_path[0] == "candidates" and len(key_path) > 2:
        section = _find_candidate(document.get("candidates"), key_path[1], override_name)
        first_depth = 2
    else:
        section, first_depth = document, 0
    for depth, key in enumerate(key_path[first_depth:-1], start=first_depth + 1):
        if section.get(key) is None:
            section[key] = {}
        if not isinstance(section[key], dict):
            parent_key = ".".join(key_path[:depth])
            raise UserError(
                f"{override_name}: {parent_key} is not a mapping. Set {parent_key} as a whole."
            )
        section = section[key]
    section[key_path[-1]] = value


def _find_candidate(candidates: Any, key: str, override_name: str) -> dict[str, Any]:
    """Return the entry of `candidates` whose name or index is `key`."""
    entries = candidates if isinstance(candidates, list) else []
    names = []
    for index, entry in enumerate(entries):
        if isinstance(entry, dict):
            names.append(str(entry.get("name") or entry.get("method")))
            if key in (names[-1], str(index)):
                return entry
    hint = suggest_name(key, names) if names else "The spec lists no candidates."
    raise UserError(f"{override_name}: there is no candidate {key}. {hint}")
