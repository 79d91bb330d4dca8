"""A candidate: a method with its encoders and its own search space."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from slutune.core.config import get_config_keys
from slutune.core.errors import UserError, suggest_name
from slutune.inference.manifest import Encoder
from slutune.methods.base import Method, Params, Stage, Task
from slutune.methods.registry import load_method
from slutune.spec.schema import CandidateConfig, ResourcesConfig, Spec
from slutune.spec.space import ParamValues, SearchSpace, build_search_space

_MAX_GRID_VALUES = 1000
_DATA_REASON_PREFIXES = ("the data", "no row")


@dataclass(frozen=True, eq=False)
class Candidate:
    key: str
    """The value of `TrialRecord.candidate`: its name, or "" in a spec that has `method`."""
    method_name: str
    method: Method[Any]
    encoders: Sequence[Encoder]
    """As in the spec. A task has the same encoders with their revisions resolved."""
    space: SearchSpace
    resources: ResourcesConfig
    train_table: pa.Table = field(repr=False)
    unsearched_params: Mapping[str, str]
    """The reason why each of these parameters has no effect on this data, and is not searched."""
    initial_samples: Sequence[ParamValues] = ()
    """The samples of a warm start, which run before any other."""
    has_priority: bool = False
    """Whether it was part of the warm start's model, and so starts before cheaper candidates."""

    @property
    def name(self) -> str:
        return self.key or self.method_name

    def get_first_sample(self) -> ParamValues:
        """A sweep of one method starts at the paper's values, and a candidate at the best known."""
        if self.initial_samples:
            return self.initial_samples[0]
        departures = self.method.departures if self.key else {}
        return self.space.get_default_sample() | {
            name: self.space.searched[name].find_nearest(value)
            for name, value in departures.items()
            if name in self.space.searched
        }

    def find_inactive_params(self, sample: ParamValues) -> Collection[str]:
        """Return the parameters that have no effect with the other values of `sample`."""
        return self.method.inert(self.space.resolve_params(sample), self.encoders, self.train_table)

    def get_stages(self, task: Task) -> Sequence[Stage]:
        """Return the stages that any trial needs. A title identifies a stage across trials."""
        stages: list[Stage] = []
        for params in self.get_peak_params():
            titles = {stage.title for stage in stages}
            stages += [
                item for item in self.method.stages(params, task) if item.title not in titles
            ]
        return stages

    def get_peak_params(self) -> list[Params]:
        """Return the parameters among which are those that need the most memory or stages."""
        samples = map(self.space.resolve_params, self.space.get_peak_samples())
        return [self.method.params.model_validate(sample) for sample in samples]


@dataclass(frozen=True)
class CandidateDraft:
    """A candidate after the checks that need no data."""

    key: str
    config: CandidateConfig
    method: Method[Any]


def load_candidate_drafts(spec: Spec) -> list[CandidateDraft]:
    """Load each candidate's method, and apply its default encoders and the spec's shared keys."""
    drafts = []
    for config in spec.list_candidates():
        key = "" if spec.method else config.name or config.method
        with name_candidate_in_errors(key):
            method = load_method(config.method)
            known_names = set(get_config_keys(method.params))
            if key and config.method == "linear":  # Its solver has no epochs or minibatches.
                known_names -= set(get_config_keys(Params))
            params = config.params | {k: v for k, v in spec.params.items() if k in known_names}
            encoders = config.encoders or list(method.encoders)
            field_updates = {"params": params, "encoders": (encoders and spec.encoders) or encoders}
            build_search_space(method.params, params)
        drafts.append(CandidateDraft(key, config.model_copy(update=field_updates), method))
    for name, count in Counter(draft.key for draft in drafts).items():
        if count > 1:
            raise UserError(f"{count} candidates are named {name}. Give each its own name.")
    all_names = dict.fromkeys(name for d in drafts for name in get_config_keys(d.method.params))
    for name in spec.params if drafts else ():
        if name not in all_names:
            suggestion = suggest_name(name, all_names)
            raise UserError(f"params.{name} is not a parameter of any candidate. {suggestion}")
    return drafts


def resolve_candidate(draft: CandidateDraft, spec: Spec, train_table: pa.Table) -> Candidate:
    config, method = draft.config, draft.method
    with name_candidate_in_errors(draft.key):
        user_space = build_search_space(method.params, config.params)
        method.check(user_space.fixed, config.encoders, train_table)
        space = _add_method_defaults(user_space, draft, train_table)
        space, unsearched_params = _remove_inert_params(space, draft, train_table)
        _validate_grid(space, spec)
    resources = spec.get_resources(config)
    return Candidate(
        draft.key,
        config.method,
        method,
        config.encoders,
        space,
        resources,
        train_table,
        unsearched_params,
    )


@contextmanager
def name_candidate_in_errors(key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if key:
            error.args = (f"In the candidate {key}: {error}",)
        raise


def _add_method_defaults(
    user_space: SearchSpace, draft: CandidateDraft, train_table: pa.Table
) -> SearchSpace:
    """Add `method.departures` and, if `user_space` searches no parameter, `method.space`.

    The spec's entries take precedence, and a default that would have no effect is omitted.
    """
    config, method = draft.config, draft.method
    default_entries = {**method.departures, **({} if user_space.searched else method.space)}
    full_space = build_search_space(method.params, {**default_entries, **config.params})
    inert_params = method.inert(full_space.fixed, config.encoders, train_table)
    entries = {name: entry for name, entry in default_entries.items() if name not in inert_params}
    return build_search_space(method.params, {**entries, **config.params})


def _remove_inert_params(
    space: SearchSpace, draft: CandidateDraft, train_table: pa.Table
) -> tuple[SearchSpace, dict[str, str]]:
    """Fix each searched parameter that has no effect on this data. Also return the reasons.

    Raise `UserError` if the spec's own values leave a searched parameter without an effect.
    """
    default_values = space.defaults | dict(draft.method.departures)
    all_reasons: dict[str, str] = {}
    while True:
        inert_params = draft.method.inert(space.fixed, draft.config.encoders, train_table)
        reasons = {name: inert_params[name] for name in space.searched if name in inert_params}
        if not reasons:
            return space, all_reasons
        for name, reason in reasons.items():
            if not all_reasons and not reason.startswith(_DATA_REASON_PREFIXES):
                raise UserError(
                    f"params.{name} is searched, but it has no effect, because {reason}. "
                    "Set it to one value, or omit it."
                )
        all_reasons |= reasons
        space = replace(
            space,
            fixed=space.fixed | {name: default_values[name] for name in reasons},
            searched={name: item for name, item in space.searched.items() if name not in reasons},
        )


def _validate_grid(space: SearchSpace, spec: Spec) -> None:
    if spec.search.sampler == "grid":
        for name, dimension in space.searched.items():
            if dimension.size > _MAX_GRID_VALUES:
                raise UserError(
                    f"A grid takes at most {_MAX_GRID_VALUES:,} values per parameter, but "
                    f"params.{name} is {dimension}. Set its step, or list its choices."
                )
