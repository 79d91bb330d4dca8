"""Renders the manifests, and reads their pods by the rules of Kubernetes and KubeRay."""

import re
import subprocess
from functools import cache

import yaml  # YAML 1.1, like kubectl.

from cli_runner import invoke_cli
from k8s.dockerfile import REPOSITORY_ROOT
from services import require_program

KUSTOMIZATIONS = sorted(
    path.parent.name for path in REPOSITORY_ROOT.glob("k8s/*/kustomization.yaml")
)
CLI_CASES = {
    "one GPU": ["quickstart"],
    "several workers": ["dri_gan_massive", "--set=resources.workers=12", "--out=s3://b/sweeps"],
    "shared GPU": ["quickstart", "--set=resources={gpus: 0.25, cpus: 1}", "--memory=12Gi"],
    "no GPU": ["moe_slu_small", "--set=resources={gpus: 0, cpus: 0.5}", "--max-workers=1"],
    "fixed workers": ["quickstart", "--fixed-workers", "--max-workers=3"],
    "escaping": ["quickstart", f"--set=name=7 {'呼叫 é' * 19}", "--volume=on", "--image=1e3"],
}


def render_rayjob(*arguments):
    """Return the parsed output of `slutune k8s` with these arguments."""
    return yaml.safe_load(invoke_cli("k8s", *arguments).stdout)


@cache
def render_manifest(source):
    """Return the YAML text of `source`, which is in KUSTOMIZATIONS or is a key of CLI_CASES."""
    if source in CLI_CASES:
        return invoke_cli("k8s", *CLI_CASES[source]).stdout
    command = [require_program("kubectl"), "kustomize", REPOSITORY_ROOT / "k8s" / source]
    return subprocess.check_output(command, text=True)


def load_resources(source, *kinds):
    """Return the resources of `source`. With `kinds`, return only those with such a `kind`."""
    resources = yaml.safe_load_all(render_manifest(source))
    return [resource for resource in resources if not kinds or resource["kind"] in kinds]


def get_cluster_spec(resource):
    return resource["spec"].get("rayClusterSpec", resource["spec"])


def get_pod_templates(resource):
    """Return the pod templates of `resource` by their component label."""
    spec, templates = resource.get("spec", {}), []
    if resource["kind"] in ("RayJob", "RayCluster"):
        cluster = get_cluster_spec(resource)
        groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
        templates = [group["template"] for group in groups]
    templates += [spec[key] for key in ("template", "submitterPodTemplate") if key in spec]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in templates}


def get_container(resource, component):
    return get_pod_templates(resource)[component]["spec"]["containers"][0]


def expand_variables(text, environment):
    """Expand `$(NAME)` and `$$` as the kubelet does in a container's variables and arguments."""

    def replace_match(match):
        return environment.get(match[1], match[0]) if match[1] else "$"

    return re.sub(r"\$\$|\$\(([^)]+)\)", replace_match, text)


def resolve_environment(container, secret):
    """Return the container's environment, with `secret` as the data of the Secret `slutune`."""
    environment = {}
    for variable in container.get("env", []):
        match variable:
            case {"value": value}:
                value = expand_variables(value, environment)
            case {"valueFrom": {"secretKeyRef": {"name": "slutune", "key": key}}}:
                value = secret[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}:
                value = "slutune"
            case _:
                raise AssertionError(variable)
        environment[variable["name"]] = value
    return environment
