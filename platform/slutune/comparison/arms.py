"""Builds the arms of a verdict or an ablation: the parameter sets to retrain on fresh seeds."""

from collections.abc import Mapping
from dataclasses import dataclass

from slutune.core.errors import UserError
from slutune.methods.dri_gan.method import DriGan
from slutune.methods.moe_slu.method import MoeSlu
from slutune.results.summary import ArmGroup
from slutune.spec.candidates import Candidate
from slutune.spec.resolved import ResolvedSpec
from slutune.spec.schema import VerdictConfig
from slutune.spec.space import ParamValues

_LEARNING_RATE_FACTOR = 3


@dataclass(frozen=True)
class Arm:
    name: str
    """Stored with each run and hashed into `summary.basis`, so its format must not change."""
    params: ParamValues
    trial_number: int | None = None
    """The search trial that has these parameters."""
    candidate: str = ""
    """The key of the candidate that it belongs to."""


def get_fresh_seeds(resolved_spec: ResolvedSpec) -> list[int]:
    search = resolved_spec.spec.search
    seed_count = (search.verdict or VerdictConfig()).seeds
    return list(range(search.seed + 1, search.seed + 1 + seed_count))


def build_verdict_arms(
    candidate: Candidate, config: VerdictConfig, top_trials: Mapping[int, ParamValues]
) -> dict[ArmGroup, list[Arm]]:
    """Return each group's arms. `top_trials` maps trial numbers to parameters, best first."""
    space, method, key = candidate.space, candidate.method, candidate.key
    tuned_names = [*(method.space or space.searched), *method.departures]
    paper_params = {name: space.defaults[name] for name in tuned_names}
    default_params = space.resolve_params(space.get_default_sample())
    # A spec may fix these extensions, which the papers do not have.
    if isinstance(method, DriGan):
        paper_params["noise_copies"] = 0
    if isinstance(method, MoeSlu) and default_params["fine_tuning"] == "consistency":
        paper_params["fine_tuning"] = space.defaults["fine_tuning"]
    groups: dict[ArmGroup, list[Arm]] = {
        "tuned": [Arm(f"trial {n}", params, n, key) for n, params in top_trials.items()],
        "paper": [Arm("paper's settings", default_params | paper_params, candidate=key)],
    }
    if baseline := method.baseline:
        # The baseline inherits the best trial's other parameters, such as `epochs`.
        params = groups["tuned"][0].params | dict(baseline.changes)
        inert = method.inert(params, candidate.encoders, candidate.train_table)
        params |= {name: value for name, value in paper_params.items() if name in inert}
        rate_count = config.rates
        exponents = (index - (rate_count - 1) / 2 for index in range(rate_count))
        rates = (params[baseline.rate] * _LEARNING_RATE_FACTOR**exponent for exponent in exponents)
        groups["baseline"] = [
            Arm(f"{baseline.title} at rate {rate:g}", params | {baseline.rate: rate}, None, key)
            for rate in (float(f"{rate:.3g}") for rate in rates)
        ]
    return groups


def build_ablation_arms(candidate: Candidate, best_params: ParamValues) -> list[Arm]:
    """Return the method's ablations, except those without effect or invalid for this data."""
    method, encoders, train_table = candidate.method, candidate.encoders, candidate.train_table
    inert = method.inert(best_params, encoders, train_table)
    arms = []
    for name, changes in method.ablations(best_params).items():
        params = best_params | dict(changes)
        try:
            method.check(params, encoders, train_table)
        except UserError:
            continue
        if any(best_params[key] != value and key not in inert for key, value in changes.items()):
            arms.append(Arm(name, params, candidate=candidate.key))
    return arms
