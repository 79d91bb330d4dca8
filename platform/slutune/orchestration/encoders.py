"""Pins the revision of each encoder of a sweep."""

from contextlib import nullcontext

from slutune import hub
from slutune.core.errors import SlutuneError
from slutune.events import SweepCallback
from slutune.execution.cluster import get_cluster_address
from slutune.execution.executor import report_stage
from slutune.inference.manifest import Encoder
from slutune.results.identity import get_encoder_revisions
from slutune.results.sweep_directory import SweepDirectory
from slutune.spec.resolved import ResolvedSpec


def resolve_encoders(
    resolved_spec: ResolvedSpec, directory: SweepDirectory, emit_event: SweepCallback
) -> tuple[list[Encoder], dict[str, str]]:
    """Return `resolved_spec.encoders` with pinned revisions. A resumed sweep keeps its revisions.

    Also return the error of each candidate that has an unavailable encoder, by its key. If that is
    every candidate, raise the first error.
    """
    revisions = iter(get_encoder_revisions(directory, resolved_spec))
    encoders: list[Encoder] = []
    errors: dict[str, SlutuneError] = {}
    # Of several candidates, only those that the budget reaches download their weights.
    downloads_weights = len(resolved_spec.candidates) == 1 and not get_cluster_address()
    for candidate in resolved_spec.candidates:
        for encoder in candidate.encoders:
            encoder = encoder.model_copy(update={"revision": next(revisions)})
            hub_errors = (e for e in errors.values() if isinstance(e, hub.HubUnavailableError))
            try:
                is_cached = hub.get_cached_revision(encoder.model, encoder.revision) is not None
                if not is_cached and (
                    hub_error := next(hub_errors, None)
                ):  # Each request would time out.
                    raise hub_error
                title = f"Downloading {encoder.model}"
                is_reported = not is_cached and len(resolved_spec.candidates) == 1
                with report_stage(emit_event, title) if is_reported else nullcontext():
                    encoders.append(_pin_revision(encoder, downloads_weights))
            except SlutuneError as error:
                errors.setdefault(candidate.key, error)
                encoders.append(encoder)
    if len(errors) == len(resolved_spec.candidates):
        raise next(iter(errors.values()))
    return encoders, {key: str(error) for key, error in errors.items()}


def _pin_revision(encoder: Encoder, downloads_weights: bool) -> Encoder:
    revision = hub.resolve_revision(encoder.model, encoder.revision)
    if downloads_weights:  # Otherwise each worker downloads them when it loads the encoder.
        hub.download_model(encoder.model, revision, allow_pickle=encoder.allow_pickle)
    return encoder.model_copy(update={"revision": revision})
