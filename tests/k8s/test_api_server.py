"""A strict dry run of every manifest on a real API server with KubeRay's CRDs."""

import json
import os
import re
import subprocess

import pytest

from k8s.apiserver import run_api_server
from k8s.dockerfile import REPOSITORY_ROOT
from k8s.manifests import (
    CLI_CASES,
    KUSTOMIZATIONS,
    get_cluster_spec,
    get_pod_templates,
    load_resources,
    render_manifest,
)
from services import skip_unless_ci

pytestmark = pytest.mark.cluster

DRY_RUN = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A client for a server on which the documented commands created the namespace and Secret."""
    crd_directory = REPOSITORY_ROOT / os.environ.get("KUBERAY_CRDS", "../shared/data/kuberay-crds")
    if not crd_directory.is_dir():
        skip_unless_ci(
            f"KubeRay's CRDs are not in {crd_directory}: set KUBERAY_CRDS (docs/kubernetes.md)"
        )
    with run_api_server(tmp_path_factory.mktemp("kubernetes")) as kubectl:
        # The CRDs exceed the size limit of the annotation that a client-side apply writes.
        kubectl("apply", "--server-side", "-f", crd_directory)
        kubectl("wait", "--for=condition=Established", "crd", "--all")
        command = ["bash", "-ec", find_documented_example("sh", containing="openssl rand")]
        subprocess.run(command, cwd=REPOSITORY_ROOT, env=kubectl.environment, check=True)
        yield kubectl


def find_documented_example(language, containing):
    page = (REPOSITORY_ROOT / "docs" / "kubernetes.md").read_text()
    code_blocks = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    return next(block for block in code_blocks if containing in block)


def build_pods(resource):
    """Yield a Pod per template, with the volumes and sidecar that its controller would add.

    Pod Security admission is enforced on pods, not on templates.
    """
    for component, template in get_pod_templates(resource).items():
        pod = template["spec"]
        for claim in resource["spec"].get("volumeClaimTemplates", []):
            name = claim["metadata"]["name"]
            pod["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
        if component == "ray-head" and get_cluster_spec(resource).get("enableInTreeAutoscaling"):
            context = get_cluster_spec(resource)["autoscalerOptions"]["securityContext"]
            sidecar = {"name": "autoscaler", "image": "ray", "securityContext": context}
            pod["containers"].append(sidecar)
        metadata = template["metadata"] | {"name": component, "namespace": "slutune"}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod}


@pytest.mark.parametrize("source", [*KUSTOMIZATIONS, *CLI_CASES])
def test_manifest_is_accepted_and_its_pods_pass_restricted_pod_security(kubectl, source):
    output = kubectl(*DRY_RUN, stdin=render_manifest(source))
    assert output.count("(server dry run)") == len(load_resources(source))
    pods = [pod for resource in load_resources(source) for pod in build_pods(resource)]
    output = kubectl(*DRY_RUN, stdin="\n".join(map(json.dumps, pods)))
    assert output.count("created (server dry run)") == len(pods) >= 2


def test_server_rejects_an_unknown_field_and_a_pod_without_a_security_context(kubectl):
    misspelled_manifest = render_manifest("job").replace("volumeMounts", "volumeMount")
    assert "unknown field" in kubectl.run_unchecked(*DRY_RUN, stdin=misspelled_manifest).stderr
    pod = next(build_pods(*load_resources("job")))
    del pod["spec"]["securityContext"]
    result = kubectl.run_unchecked(*DRY_RUN, stdin=json.dumps(pod))
    assert 'violates PodSecurity "restricted' in result.stderr


def test_documented_secret_has_the_keys_that_pods_read(kubectl):
    secret = json.loads(kubectl("get", "secret", "slutune", "--namespace=slutune", "-o", "json"))
    pattern = r"secretKeyRef:\s+key: (\S+)\s+name: slutune\n"
    assert secret["data"].keys() == set(re.findall(pattern, render_manifest("laptop")))


def test_documented_overlay_sets_every_image_and_the_storage_class(kubectl, tmp_path):
    (tmp_path / "k8s").symlink_to(REPOSITORY_ROOT / "k8s")
    (tmp_path / "site").mkdir()
    overlay = find_documented_example("yaml", containing="newName")
    (tmp_path / "site" / "kustomization.yaml").write_text(overlay)
    manifest = kubectl("kustomize", tmp_path / "site")
    images = re.findall(r"image: ([^:]+)", manifest)
    assert sorted(images) == ["postgres", *["registry.example.com/slutune"] * 3]
    assert "storageClassName: nfs" in manifest
    kubectl(*DRY_RUN, stdin=manifest)
