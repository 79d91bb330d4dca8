"""Validates and describes a sweep before it trains. It writes no file and does not start Ray."""

import math
from collections import defaultdict
from collections.abc import Iterator

from slutune import hub
from slutune.core.formatting import format_count
from slutune.data.leakage import validate_no_leakage
from slutune.data.summary import summarize_table
from slutune.execution.cluster import get_cluster_address, validate_persistent_paths
from slutune.execution.cpu_count import count_available_cpus
from slutune.execution.resources import allocate_resources
from slutune.orchestration.warm_start import apply_warm_start
from slutune.results.identity import SPEC_FILE, get_encoder_revisions, validate_resumable
from slutune.results.overview import DryRunPlan, SweepOverview
from slutune.results.records import qualify_param_name
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.cohort_sizing import compute_search_cohort_size
from slutune.spec.candidates import Candidate
from slutune.spec.document import Overrides, SpecSource
from slutune.spec.resolved import ResolvedSpec, read_spec, resolve_spec
from slutune.spec.schema import Spec
from slutune.spec.space import Dimension
from slutune.storage.paths import StoragePath


def resolve_sweep(
    source: SpecSource, overrides: Overrides, output_uri: str
) -> tuple[ResolvedSpec, SweepDirectory]:
    """Load the spec and its data, and check that the sweep can start or resume in `output_uri`."""
    spec = read_spec(source, overrides)
    directory = SweepDirectory(StoragePath.from_uri(output_uri), spec.name)
    spec = _restore_candidates(spec, directory, overrides)
    resolved_spec = resolve_spec(spec, directory.read_normalization())
    encoder_names = (encoder.model for encoder in resolved_spec.encoders)
    validate_persistent_paths(directory.output_directory, encoder_names)
    validate_resumable(directory, resolved_spec)
    if directory.read_manifest() is None:
        validate_no_leakage(resolved_spec.table, spec.data)
    return apply_warm_start(resolved_spec, directory), directory


def _restore_candidates(spec: Spec, directory: SweepDirectory, overrides: Overrides) -> Spec:
    """Keep the candidates that an automatic sweep started with, on any hardware or release.

    A format 1 sweep of the shipped `quickstart`, which had one method, also resumes as it was.
    """
    is_format_1_quickstart = spec.name == "quickstart" and spec.candidates and directory.format == 1
    if not (spec.is_automatic or is_format_1_quickstart) or not (directory / SPEC_FILE).exists():
        return spec
    with (directory / SPEC_FILE).as_local_path() as spec_path:
        if is_format_1_quickstart:
            return read_spec(spec_path, overrides)
        stored_spec = read_spec(spec_path)
    if stored_spec.search.folds and "folds" not in spec.search.model_fields_set:
        spec = spec.update_search(folds=stored_spec.search.folds)
    return spec.model_copy(update={"candidates": stored_spec.candidates})


def build_overview(resolved_spec: ResolvedSpec, directory: SweepDirectory) -> SweepOverview:
    spec, space, budget = resolved_spec.spec, resolved_spec.space, resolved_spec.trial_budget
    default_params = space.resolve_params(resolved_spec.candidates[0].get_first_sample())
    return SweepOverview(
        name=spec.name,
        method=spec.method or format_count(len(spec.candidates), "candidate"),
        candidates={c.key: _describe_candidate(c) for c in resolved_spec.candidates if c.key},
        notes=list(_describe_unsearched_params(resolved_spec)),
        is_resumed=directory.read_manifest() is not None,
        data_path=spec.data.location,
        data=summarize_table(resolved_spec.table, resolved_spec.max_tokens),
        search=spec.search,
        trial_budget=int(budget) if budget < math.inf else None,
        is_exhaustive=budget == resolved_spec.space_size < math.inf,
        searched_params=list(_get_dimensions(resolved_spec)),
        default_trial_changes={
            name: default_params[name]
            for name in [*space.searched, *resolved_spec.method.departures]
            if spec.method and default_params[name] != space.defaults[name]
        },
    )


def build_dry_run_plan(resolved_spec: ResolvedSpec, directory: SweepDirectory) -> DryRunPlan:
    baseline = resolved_spec.method.baseline
    return DryRunPlan(
        overview=build_overview(resolved_spec, directory),
        search_space={
            name: str(dimension) for name, dimension in _get_dimensions(resolved_spec).items()
        },
        # With several candidates, the defaults would be too many to read.
        fixed_params={
            qualify_param_name(candidate.key, name): value
            for candidate in resolved_spec.candidates
            for name, value in candidate.space.fixed.items()
            if not candidate.key or value != candidate.space.defaults[name]
        },
        baseline_title=baseline.title if baseline else None,
        resources=_describe_resources(resolved_spec),
        cache_entries=list(dict.fromkeys(_describe_cache_entries(resolved_spec, directory))),
        directory=str(directory),
    )


def _get_dimensions(resolved_spec: ResolvedSpec) -> dict[str, Dimension]:
    return {
        qualify_param_name(candidate.key, name): dimension
        for candidate in resolved_spec.candidates
        for name, dimension in candidate.space.searched.items()
    }


def _describe_candidate(candidate: Candidate) -> str:
    encoder_names = ", ".join(encoder.model for encoder in candidate.encoders)
    return candidate.method_name + (f" on {encoder_names}" if encoder_names else "")


def _describe_unsearched_params(resolved_spec: ResolvedSpec) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for candidate in resolved_spec.candidates:
        for name, reason in candidate.unsearched_params.items():
            names_by_reason[reason].append(qualify_param_name(candidate.key, name))
    for reason, names in names_by_reason.items():
        yield f"Not searched, because {reason}: {', '.join(names)}."


def _describe_resources(resolved_spec: ResolvedSpec) -> str:
    config = resolved_spec.spec.peak_resources
    if address := get_cluster_address():
        return f"the Ray cluster at {address}; workers for each trial: {config.workers}"

    import torch

    node = {"CPU": count_available_cpus(), "GPU": torch.cuda.device_count()}
    allocation = allocate_resources(config, [node])
    cohort_size = max(
        compute_search_cohort_size(resolved_spec, candidate, allocation.concurrency)
        for candidate in resolved_spec.candidates
    )
    return f"this machine: cohorts of up to {cohort_size}; {allocation}"


def _describe_cache_entries(
    resolved_spec: ResolvedSpec, directory: SweepDirectory
) -> Iterator[str]:
    encoders = []
    revisions = get_encoder_revisions(directory, resolved_spec)
    for encoder, revision in zip(resolved_spec.encoders, revisions, strict=True):
        revision = hub.get_cached_revision(encoder.model, revision)
        encoders.append(encoder.model_copy(update={"revision": revision}))
        yield f"{encoder.model}: {f'revision {revision[:8]}' if revision else 'not downloaded yet'}"
    task = resolved_spec.create_task(encoders, directory.stage_directory)
    for stage in resolved_spec.get_stages(task):
        yield f"{stage.title}: {stage.size - stage.missing():,} of {stage.size:,} stored"
