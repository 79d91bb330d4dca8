"""Allocates a cluster's CPUs and GPUs to cohorts. It does not import Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from slutune.core.errors import UserError
from slutune.core.formatting import format_count
from slutune.spec.schema import ResourcesConfig

_MAX_CPUS_PER_WORKER = 4  # An estimate: these matrix sizes gain little from more threads.

type NodeResources = Mapping[str, float]
"""A node's Ray resources, such as `{"CPU": 8, "GPU": 1}`."""


@dataclass(frozen=True)
class ResourceAllocation:
    workers_per_cohort: int
    cpus_per_worker: float
    gpus_per_worker: float
    uses_ray_train: bool
    concurrency: int = 1
    """The number of cohorts that fit on the nodes of the allocation."""
    workers_per_device: int = 1

    def count_workers(self, node: NodeResources) -> int:
        """Return the number of workers that fit on `node`."""
        gpu_limit = node.get("GPU", 0) / self.gpus_per_worker if self.gpus_per_worker else math.inf
        return int(min(node.get("CPU", 0) / self.cpus_per_worker, gpu_limit))

    def count_cohorts(self, nodes: Sequence[NodeResources]) -> int:
        """Return the number of cohorts that fit on `nodes`."""
        return sum(map(self.count_workers, nodes)) // self.workers_per_cohort

    def describe_shortage(self, nodes: Sequence[NodeResources]) -> str:
        worker = f"{self.cpus_per_worker:g} CPU, {self.gpus_per_worker:g} GPU"
        available = f"{sum_resource(nodes, 'CPU'):g} CPU and {sum_resource(nodes, 'GPU'):g} GPU"
        return f"A trial needs {self.workers_per_cohort} × ({worker}), but there are {available}."

    def __str__(self) -> str:
        workers = format_count(self.workers_per_cohort, "worker")
        text = f"{format_count(self.concurrency, 'cohort')} at a time, on {workers}"
        text += f" with {self.cpus_per_worker:g} CPU"
        text += f" and {self.gpus_per_worker:g} GPU" if self.gpus_per_worker else ""
        text += " each" if self.workers_per_cohort > 1 else ""
        return text + (", under Ray Train" if self.uses_ray_train else "")


def allocate_resources(
    config: ResourcesConfig, nodes: Sequence[NodeResources]
) -> ResourceAllocation:
    gpus = get_gpus_per_worker(config, nodes)
    cpus = config.cpus or _compute_cpus_per_worker(config.workers, gpus, nodes)
    allocation = replace(compute_minimum_allocation(config, gpus), cpus_per_worker=cpus)
    if not (concurrency := allocation.count_cohorts(nodes)):
        raise UserError(
            f"{allocation.describe_shortage(nodes)} "
            "Lower resources.workers, resources.cpus or resources.gpus."
        )
    workers_per_device = int(1 / gpus) if gpus else max(map(allocation.count_workers, nodes))
    return replace(allocation, concurrency=concurrency, workers_per_device=workers_per_device)


def compute_minimum_allocation(
    config: ResourcesConfig, gpus_per_worker: float
) -> ResourceAllocation:
    """Return the allocation for one cohort. An unset `config.cpus` gets the minimum CPU count."""
    if 0 < gpus_per_worker < 1 and config.workers > 1:
        raise UserError(
            f"resources.gpus={gpus_per_worker:g} must be 0 or 1 when "
            f"resources.workers={config.workers}: NCCL needs one GPU per worker."
        )
    cpus_per_worker = config.cpus or gpus_per_worker or 1
    uses_ray_train = config.ray_train or config.workers > 1
    return ResourceAllocation(config.workers, cpus_per_worker, gpus_per_worker, uses_ray_train)


def get_gpus_per_worker(config: ResourcesConfig, nodes: Sequence[NodeResources]) -> float:
    return config.gpus if config.gpus is not None else float(sum_resource(nodes, "GPU") > 0)


def sum_resource(nodes: Sequence[NodeResources], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)


def _compute_cpus_per_worker(
    worker_count: int, gpus_per_worker: float, nodes: Sequence[NodeResources]
) -> float:
    if gpus_per_worker:
        gpu_nodes = (node for node in nodes if node.get("GPU"))
        limits = [node.get("CPU", 0) * gpus_per_worker / node["GPU"] for node in gpu_nodes]
    else:
        limits = [node["CPU"] for node in nodes if node.get("CPU")]
        limits.append(sum(limits) / worker_count)
    cpus = min([*limits, _MAX_CPUS_PER_WORKER])
    return cpus if gpus_per_worker and 0 < cpus < 1 else max(1, int(cpus))
