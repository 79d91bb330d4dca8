"""Loads a spec whose paths are opened in a pod, with every validation that needs no user data."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from slutune.core.config import parse_config
from slutune.core.errors import UserError
from slutune.data.datasets import download_dataset
from slutune.data.sources import resolve_source
from slutune.k8s.constants import MAX_WORKER_PODS, SHARED_DIRECTORY
from slutune.methods.registry import BUILT_IN_METHODS
from slutune.spec.candidates import load_candidate_drafts
from slutune.spec.document import Overrides, SpecSource, read_spec_document
from slutune.spec.resolved import load_spec
from slutune.spec.schema import Spec
from slutune.storage.uris import redact_credentials

_MIN_GPU_FRACTION = 0.0001  # The precision of Ray's resource quantities.


@dataclass(frozen=True)
class RemoteSpec:
    """A spec that will run in a pod, as a plain document and in its parsed form."""

    document: dict[str, Any]
    spec: Spec

    def iterate_warnings(self) -> Iterator[str]:
        """Yield a warning for each path or module that the pods lack unless their image has it."""
        for key, path in self._iterate_paths():
            if path.is_absolute() and not path.is_relative_to(SHARED_DIRECTORY):
                yield (
                    f"{key} is {path}, but the pods can read only their image and "
                    f"{SHARED_DIRECTORY}, so the sweep will fail unless the image contains it. "
                    "Copy it to the volume and use that path, such as "
                    f"{SHARED_DIRECTORY / path.name}."
                )
        for method in _list_custom_methods(self.spec):
            yield f"method is {method}, so the image must have its module installed."

    def _iterate_paths(self) -> Iterator[tuple[str, PurePosixPath]]:
        data, tagger = self.spec.data, self.spec.tagger
        encoders = [*self.spec.encoders, *(e for c in self.spec.candidates for e in c.encoders)]
        for key, value in [
            *(("data.path", path) for path in data.paths),
            ("data.slots_from", data.slots_from),
            ("tagger.model", tagger.model),
            ("tagger.function_words", tagger.function_words),
            *(("encoders.model", encoder.model) for encoder in encoders),
            ("search.warm_start", self.spec.search.warm_start),
        ]:
            if value:
                yield key, PurePosixPath(value.removeprefix("file://"))


def load_remote_spec(source: SpecSource, overrides: Overrides = ()) -> RemoteSpec:
    document = read_spec_document(source, overrides, is_remote=True)
    _validate_no_credentials(document, ())
    spec = parse_config(Spec, document)
    if spec.peak_resources.workers > MAX_WORKER_PODS:
        raise UserError(f"resources.workers is too large. The limit is {MAX_WORKER_PODS:,}.")
    if spec.resources.gpus and spec.resources.gpus < _MIN_GPU_FRACTION:
        raise UserError(f"resources.gpus is too small. Use 0, or at least {_MIN_GPU_FRACTION}.")
    for path in (*spec.data.paths, spec.data.slots_from):
        if path and path.lower().startswith(("http://", "https://")):
            resolve_source(path)  # Raises the UserError for an HTTP URL.
    load_candidate_drafts(spec)
    if not _list_custom_methods(spec):  # A custom method may need columns that the sample lacks.
        _validate_on_sample_data(spec)
    return RemoteSpec(document, spec)


def _list_custom_methods(spec: Spec) -> list[str]:
    methods = dict.fromkeys(candidate.method for candidate in spec.list_candidates())
    return [method for method in methods if method not in BUILT_IN_METHODS]


def _validate_no_credentials(value: Any, key_path: tuple[str, ...]) -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            _validate_no_credentials(item, (*key_path, str(name)))
    elif isinstance(value, list):
        for item in value:
            _validate_no_credentials(item, key_path)
    elif isinstance(value, str) and redact_credentials(value) != value:
        raise UserError(
            f"{'.'.join(key_path)} is a URI with a password, which anyone with read access to the "
            "RayJob could read. Store it in the Secret slutune-env, under a key such as "
            "AWS_SECRET_ACCESS_KEY."
        )


def _validate_on_sample_data(spec: Spec) -> None:
    """Load `spec` with the bundled sample as its data.

    The sample has references, ASR hypotheses and slots, so a spec that is invalid for it is invalid
    for any data.
    """
    document = spec.model_dump(mode="json", exclude_unset=True, exclude={"name", "tagger"})
    # By its path, because a file named "sample" in the current directory would shadow the name.
    document["data"] = {"path": download_dataset("sample")}
    for section in (document, *document.get("candidates", [])):
        for encoder in section.get("encoders", []):
            encoder["model"] = "placeholder"  # The model's directory may exist only in the pods.
    load_spec(document)
