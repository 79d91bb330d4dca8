"""Builds a RayJob from the template in `k8s/job`: sets its spec and sizes its pods."""

import hashlib
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from slutune.core.errors import UserError
from slutune.execution.resources import ResourceAllocation, allocate_resources
from slutune.k8s.options import RayJobOptions
from slutune.k8s.serialization import serialize_spec
from slutune.k8s.specs import RemoteSpec
from slutune.spec.schema import ResourcesConfig

_GPU_RESOURCE = "nvidia.com/gpu"
# The memory of a worker pod without a GPU. These are guesses for encoders up to RoBERTa-base.
_WORKER_GIBIBYTES_PER_CPU = 2
_MIN_WORKER_GIBIBYTES = 4
# For each cohort, Ray Train runs a controller and auxiliary actors on the head, measured at 0.9 GiB
# with PyTorch's CPU build. The remainder is for the CUDA build, the data and Ray's object store.
_HEAD_BASE_GIBIBYTES = 6
_HEAD_GIBIBYTES_PER_COHORT = 1.5

_MAX_NAME_LENGTH = 47  # KubeRay's limit, which allows for the suffixes that it appends.
_HASH_LENGTH = 8

_PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has the template inside the package, and a clone has it under its root directory.
_TEMPLATE_PATHS = (
    _PACKAGE_DIRECTORY / "rayjob.yaml",
    _PACKAGE_DIRECTORY.parents[2] / "k8s" / "job" / "rayjob.yaml",
)


def build_rayjob(remote_spec: RemoteSpec, options: RayJobOptions) -> dict[str, Any]:
    job = YAML(typ="safe", pure=True).load(next(filter(Path.is_file, _TEMPLATE_PATHS)))
    cluster = job["spec"]["rayClusterSpec"]
    [worker_group] = cluster["workerGroupSpecs"]
    head_pod = cluster["headGroupSpec"]["template"]["spec"]
    worker_pod = worker_group["template"]["spec"]

    job["metadata"]["name"] = to_job_name(remote_spec.spec.name)
    if options.namespace:
        job["metadata"]["namespace"] = options.namespace
    if options.output_directory:
        arguments = job["spec"]["entrypoint"].split()
        arguments[arguments.index("--out") + 1] = options.output_directory
        job["spec"]["entrypoint"] = " ".join(arguments)
    for pod in (head_pod, worker_pod, job["spec"]["submitterPodTemplate"]["spec"]):
        _set_image_and_volume(pod, options)

    # The embedded spec always sets resources.gpus, so that it matches the pods on every cluster.
    config = remote_spec.spec.peak_resources
    gpus_per_worker = 1 if config.gpus is None else config.gpus
    resources = {**remote_spec.document.get("resources", {}), "gpus": gpus_per_worker}
    variables = {variable["name"]: variable for variable in head_pod["containers"][0]["env"]}
    document = remote_spec.document | {"resources": resources}
    variables["SLUTUNE_SPEC"]["value"] = serialize_spec(document)

    max_replicas = _compute_max_replicas(config.workers, worker_group["maxReplicas"], options)
    worker_group["maxReplicas"] = max_replicas
    if options.has_fixed_workers:
        worker_group |= {"replicas": max_replicas, "minReplicas": max_replicas}
        del cluster["enableInTreeAutoscaling"], cluster["autoscalerOptions"]
        head_pod["automountServiceAccountToken"] = False  # Only the autoscaler uses the token.
    node_resources = _set_worker_resources(worker_pod, config, gpus_per_worker, options)
    _set_head_memory(head_pod, allocate_resources(config, [node_resources] * max_replicas))
    return job


def to_job_name(sweep_name: str) -> str:
    """Return `sweep_name` if it is a valid RayJob name, or else a slug with a hash suffix.

    The suffix prevents collisions between sweep names that have the same slug.
    """
    ascii_name = unicodedata.normalize("NFKD", sweep_name).encode("ascii", "ignore").decode()
    words = re.findall(r"[a-z0-9]+", ascii_name.lower())
    slug = re.sub(r"^[^a-z]+", "", "-".join(words)) or "sweep"
    has_hash_suffix = re.search(rf"-[0-9a-f]{{{_HASH_LENGTH}}}$", sweep_name)
    if slug == sweep_name and len(slug) <= _MAX_NAME_LENGTH and not has_hash_suffix:
        return slug
    suffix = hashlib.sha256(sweep_name.encode()).hexdigest()[:_HASH_LENGTH]
    return f"{slug[: _MAX_NAME_LENGTH - _HASH_LENGTH - 1].rstrip('-')}-{suffix}"


def _set_image_and_volume(pod: dict[str, Any], options: RayJobOptions) -> None:
    if options.image:
        pod["containers"][0]["image"] = options.image
    for volume in pod.get("volumes", []):
        if options.volume and volume["name"] == "shared":
            volume["persistentVolumeClaim"]["claimName"] = options.volume


def _compute_max_replicas(
    workers_per_trial: int, default_count: int, options: RayJobOptions
) -> int:
    """Return `options.max_workers`, or else `default_count` rounded down to a positive multiple of
    `workers_per_trial`."""
    if options.max_workers is None:
        return max(1, default_count // workers_per_trial) * workers_per_trial
    if options.max_workers < workers_per_trial:
        raise UserError(
            f"--max-workers is {options.max_workers}, but one trial needs {workers_per_trial} "
            "workers. Increase --max-workers, or decrease resources.workers."
        )
    return options.max_workers


def _set_worker_resources(
    pod: dict[str, Any], config: ResourcesConfig, gpus_per_worker: float, options: RayJobOptions
) -> dict[str, float]:
    """Size `pod` for one worker, or for all workers that share its GPU.

    Return the resources that Ray will detect on the pod.
    """
    container = pod["containers"][0]
    limits = dict(container["resources"]["limits"])
    if config.cpus:
        workers_per_pod = int(1 / gpus_per_worker) if gpus_per_worker else 1
        limits["cpu"] = math.ceil(config.cpus * workers_per_pod)
    if not gpus_per_worker:
        del limits[_GPU_RESOURCE], pod["tolerations"]
        gibibytes = max(_MIN_WORKER_GIBIBYTES, _WORKER_GIBIBYTES_PER_CPU * limits["cpu"])
        limits["memory"] = f"{gibibytes}Gi"
    if options.memory:
        limits["memory"] = options.memory
    container["resources"] = {"requests": limits, "limits": limits}
    return {"CPU": limits["cpu"], "GPU": limits.get(_GPU_RESOURCE, 0)}


def _set_head_memory(pod: dict[str, Any], allocation: ResourceAllocation) -> None:
    controller_count = allocation.concurrency if allocation.uses_ray_train else 0
    gibibytes = _HEAD_BASE_GIBIBYTES + math.ceil(_HEAD_GIBIBYTES_PER_COHORT * controller_count)
    for quantities in pod["containers"][0]["resources"].values():
        quantities["memory"] = f"{gibibytes}Gi"
