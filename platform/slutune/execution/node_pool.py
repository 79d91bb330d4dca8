"""Tracks a cluster's nodes: it waits for them, validates each one, and requests more.

Ray does not tell a driver what its autoscaler could add. The driver therefore requests a cohort's
resources with a placement group, and removes the group once it is placed. Ray also removes it
when the driver exits.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slutune.core.errors import SweepError, SweepInterruptedError, UserError
from slutune.execution.ray_internals import has_autoscaler, is_any_request_infeasible
from slutune.execution.resources import (
    NodeResources,
    ResourceAllocation,
    allocate_resources,
    compute_minimum_allocation,
    get_gpus_per_worker,
    sum_resource,
)
from slutune.execution.worker_tasks import find_node_problem
from slutune.spec.schema import ResourcesConfig
from slutune.storage.paths import StoragePath

_REFRESH_INTERVAL_SECONDS = 1
_MESSAGE_INTERVAL_SECONDS = 60
_MAX_PENDING_REQUESTS = 16
# These two timeouts apply only without an autoscaler.
_FIRST_WORKER_TIMEOUT_SECONDS = 600
_ADDITIONAL_WORKER_TIMEOUT_SECONDS = 20


class StaticNodePool:
    """The single node of an embedded cluster."""

    def __init__(self) -> None:
        self._nodes: dict[str, NodeResources] = {}
        self._refresh_time = -math.inf

    def allocate_resources(self, config: ResourcesConfig) -> ResourceAllocation:
        return allocate_resources(config, self.list_nodes())

    def list_nodes(self) -> list[NodeResources]:
        if time.monotonic() - self._refresh_time > _REFRESH_INTERVAL_SECONDS:
            self._refresh_nodes()
            self._refresh_time = time.monotonic()
        return list(self._nodes.values())

    def request_capacity(self, allocation: ResourceAllocation, cohort_count: float) -> None:
        """Ask the autoscaler for `cohort_count` cohorts beyond the current capacity."""

    def wait_for_capacity(self, allocation: ResourceAllocation) -> None:
        """Block until one cohort fits on the cluster."""

    def _refresh_nodes(self) -> None:
        self._nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


class DynamicNodePool(StaticNodePool):
    """An external cluster, whose nodes can join and leave."""

    def __init__(
        self,
        lease_path: StoragePath,
        input_paths: Sequence[StoragePath],
        on_warning: Callable[[str], object],
        stop_event: threading.Event,
        pause_clock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Each node with CPUs must read `input_paths`, and write to `lease_path`'s directory."""
        super().__init__()
        self._lease_path = lease_path
        self._input_paths = input_paths
        self._on_warning = on_warning
        self._stop_event = stop_event
        self._pause_clock = pause_clock
        self._working_directory = Path.cwd()
        self._validated_node_ids: set[str] = set()
        self._requests: list[PlacementGroup] = []

    def allocate_resources(self, config: ResourcesConfig) -> ResourceAllocation:
        if config.gpus is None and has_autoscaler() and not sum_resource(self.list_nodes(), "CPU"):
            # Prefer GPU nodes if the autoscaler can add any.
            self._wait_until_feasible(compute_minimum_allocation(config, gpus_per_worker=1))
        gpus_per_worker = get_gpus_per_worker(config, self.list_nodes())
        self._wait_until_feasible(compute_minimum_allocation(config, gpus_per_worker))
        return super().allocate_resources(config)

    def request_capacity(self, allocation: ResourceAllocation, cohort_count: float) -> None:
        pending = [r for r in self._requests if placement_group_table(r)["state"] == "PENDING"]
        request_count = int(min(cohort_count, _MAX_PENDING_REQUESTS))
        # A placed request may be on a node that is not listed yet, so add no request after one.
        new_count = request_count - len(pending) if len(pending) == len(self._requests) else 0
        for request in self._requests:
            if request not in pending[:request_count]:
                remove_placement_group(request)
        resources = {"CPU": allocation.cpus_per_worker, "GPU": allocation.gpus_per_worker}
        bundle = {name: amount for name, amount in resources.items() if amount}
        self._requests = pending[:request_count] + [
            placement_group([bundle] * allocation.workers_per_cohort) for _ in range(new_count)
        ]

    def wait_for_capacity(self, allocation: ResourceAllocation) -> None:
        if not self._wait_until_feasible(allocation):
            shortage = allocation.describe_shortage(self.list_nodes())
            raise SweepError(f"The cluster has lost its workers. {shortage}")

    def _wait_until_feasible(self, allocation: ResourceAllocation) -> bool:
        """Return True when one cohort fits, or False when it never will."""
        if allocation.count_cohorts(self.list_nodes()):
            return True
        # An older request may have been marked infeasible while the cluster had its maximum size.
        self.request_capacity(allocation, 0)
        start_time, message_time = time.monotonic(), -math.inf
        try:
            while not allocation.count_cohorts(nodes := self.list_nodes()):
                if reason := self._find_failure_reason(time.monotonic() - start_time):
                    self._on_warning(reason)
                    return False
                if time.monotonic() - message_time > _MESSAGE_INTERVAL_SECONDS:
                    self._on_warning(f"Waiting for workers. {allocation.describe_shortage(nodes)}")
                    message_time = time.monotonic()
                self.request_capacity(allocation, 1)
                with self._pause_clock():
                    if self._stop_event.wait(_REFRESH_INTERVAL_SECONDS):
                        raise SweepInterruptedError
            return True
        finally:
            self.request_capacity(allocation, 0)

    def _find_failure_reason(self, elapsed_seconds: float) -> str | None:
        if has_autoscaler():
            is_infeasible = is_any_request_infeasible(r.id.hex() for r in self._requests)
            return "The autoscaler cannot add such workers." if is_infeasible else None
        timeout = _FIRST_WORKER_TIMEOUT_SECONDS
        if sum_resource(self.list_nodes(), "CPU"):
            timeout = _ADDITIONAL_WORKER_TIMEOUT_SECONDS
        return f"No worker joined within {timeout} s." if elapsed_seconds > timeout else None

    def _refresh_nodes(self) -> None:
        super()._refresh_nodes()
        if new_node_ids := [
            node_id
            for node_id, resources in self._nodes.items()
            if resources.get("CPU") and node_id not in self._validated_node_ids
        ]:
            self._validate_nodes(new_node_ids)

    def _validate_nodes(self, node_ids: Sequence[str]) -> None:
        # A node's first task extracts the job's working directory again. Nodes on one machine
        # share that directory, so it can be deleted during another node's imports (hence the
        # retries) and while it is the driver's current directory (hence the chdir).
        task: Any = ray.remote(max_calls=1, retry_exceptions=True)(find_node_problem)
        result_refs = [
            task.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
            ).remote(self._lease_path, self._input_paths)
            for node_id in node_ids
        ]
        for node_id, result_ref in zip(node_ids, result_refs, strict=True):
            try:
                problem = ray.get(result_ref)
            except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
                raise SweepError(f"A node cannot run slutune:\n{error}") from error
            except ray.exceptions.RayError:  # The node has just left the cluster.
                del self._nodes[node_id]
                continue
            if problem:
                raise UserError(problem)
            self._validated_node_ids.add(node_id)
        os.chdir(self._working_directory)
