"""Measures the latency and size of a sweep's models, and applies `search.constraints`."""

import math
from collections.abc import Callable, Mapping

from slutune.core.errors import DeviceError, StorageError, SweepError, UserError
from slutune.execution.executor import RayExecutor
from slutune.execution.worker_tasks import measure_cost, measure_untrained_cost
from slutune.inference.manifest import MANIFEST_FILE
from slutune.metrics.cost import ModelCost
from slutune.results.artifacts import read_recomputable_record
from slutune.results.records import Record
from slutune.results.sweep_directory import SweepDirectory
from slutune.search.search_scheduler import SearchScheduler
from slutune.spec.candidates import Candidate
from slutune.spec.space import Range
from slutune.storage.paths import StoragePath

_COSTS_FILE = "costs.json"


class _StoredCosts(Record):
    costs: dict[str, ModelCost]


class CostMeter:
    """Measures each architecture once and stores the result, so that decisions are repeatable."""

    def __init__(
        self, search: SearchScheduler, executor: RayExecutor, directory: SweepDirectory
    ) -> None:
        self._search, self._executor, self._directory = search, executor, directory
        self._limits = search.resolved_spec.spec.search.limits
        self.limits = ModelCost(*(self._limits.get(name, math.inf) for name in ModelCost._fields))
        stored = read_recomputable_record(directory, _COSTS_FILE, _StoredCosts)
        self._costs = dict(stored.costs) if stored else {}

    def measure_model(self, candidate_key: str, model_directory: StoragePath) -> ModelCost:
        """Return the cost of a trained model. Those of equal size share one measurement."""
        entries = model_directory.list_entries()
        byte_count = sum(entry.size or 0 for entry in entries if entry.base_name != MANIFEST_FILE)
        return self._get_or_measure(
            f"{candidate_key} of {byte_count} bytes",
            lambda: self.measure_package(candidate_key, model_directory),
        )

    def measure_package(self, candidate_key: str, model_directory: StoragePath) -> ModelCost:
        context = self._search.contexts[candidate_key]
        return self._executor.run_task(context, measure_cost, model_directory)

    def is_within_limits(self, cost: ModelCost) -> bool:
        return all(value <= limit for value, limit in zip(cost, self.limits, strict=True))

    def exclude_candidates(self) -> None:
        """Exclude each candidate whose smallest model exceeds a limit, before it is trained.

        Raise `UserError` if that excludes all of them.
        """
        if not self._limits:
            return
        search, excessive_costs = self._search, {}
        for candidate in search.resolved_spec.candidates:
            if candidate.key in search.excluded_candidates:
                continue
            cost = self._measure_lower_bound(candidate)
            if cost and not self.is_within_limits(cost):
                excessive_costs[candidate.name] = cost
                search.excluded_candidates[candidate.key] = (
                    f"Its smallest model has {self.describe_excess(cost)}."
                )
        if len(search.excluded_candidates) == len(search.contexts) and excessive_costs:
            raise self.create_error("No candidate can meet", excessive_costs)

    def describe_excess(self, cost: ModelCost) -> str:
        return " and ".join(
            f"{name} {value:.3g}, above the limit of {self._limits[name]:g}"
            for name, value in cost._asdict().items()
            if value > self._limits.get(name, math.inf)
        )

    def create_error(self, subject: str, costs: Mapping[str, ModelCost]) -> UserError:
        """Return the error that lists `costs`, by candidate name, nearest to the limits first."""
        limits = ", ".join(f"{name} {limit:g}" for name, limit in self._limits.items())
        lines = [
            f"  {name}: latency_ms {cost.latency_ms:.3g}, size_mb {cost.size_mb:.3g}"
            for name, cost in sorted(
                costs.items(), key=lambda item: self.compute_max_limit_ratio(item[1])
            )
        ]
        header = f"{subject} search.constraints ({limits}). The nearest values are:"
        return UserError("\n".join([header, *lines, "Raise a limit, or add a smaller candidate."]))

    def compute_max_limit_ratio(self, cost: ModelCost) -> float:
        """Return the largest ratio of a value to its limit."""
        return max(value / limit for value, limit in zip(cost, self.limits, strict=True))

    def _measure_lower_bound(self, candidate: Candidate) -> ModelCost | None:
        """Return None if the candidate fails. Its trials will then fail too, with the reason."""
        space, baseline = candidate.space, candidate.method.baseline
        smallest_values = {
            name: dimension.low if isinstance(dimension, Range) else min(dimension.values)
            for name, dimension in space.searched.items()
            if isinstance(dimension, Range) or all(type(v) is int for v in dimension.values)
        }
        # The baseline's values skip pre-training, which does not change the architecture.
        values = space.resolve_params(smallest_values) | dict(baseline.changes if baseline else {})
        context, params = self._search.contexts[candidate.key], candidate.method.params(**values)
        try:
            return self._get_or_measure(
                f"{candidate.key} untrained",
                lambda: self._executor.run_task(context, measure_untrained_cost, params),
            )
        except StorageError, DeviceError:
            raise
        except SweepError, UserError:
            return None

    def _get_or_measure(self, key: str, measure_cost: Callable[[], ModelCost]) -> ModelCost:
        key = key.strip()
        if key not in self._costs:
            self._costs[key] = measure_cost()
            if self._directory.read_manifest():  # Otherwise a later measurement stores it.
                self._directory.write_record(_COSTS_FILE, _StoredCosts(costs=self._costs))
        return self._costs[key]
