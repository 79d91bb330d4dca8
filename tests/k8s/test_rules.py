"""Requirements of the KubeRay operator, Ray and slutune that an API server does not validate."""

import re

import pytest
import yaml

from k8s.dockerfile import CONSTRAINTS, DOCKERFILE_TEXT, REPOSITORY_ROOT, get_instruction_argument
from k8s.manifests import (
    CLI_CASES,
    KUSTOMIZATIONS,
    get_cluster_spec,
    get_container,
    get_pod_templates,
    load_resources,
    render_manifest,
)
from slutune.core.version import __version__
from slutune.execution.resources import allocate_resources
from slutune.spec.schema import ResourcesConfig

pytestmark = pytest.mark.cluster

RAYJOB_SOURCES = ["job", "laptop", *CLI_CASES]
RAY_VERSION = CONSTRAINTS["ray"]
IMAGE = f"slutune:{__version__}-ray{RAY_VERSION}"


def load_pod_templates(*sources):
    resources = (resource for source in sources for resource in load_resources(source))
    return {
        component: template
        for resource in resources
        for component, template in get_pod_templates(resource).items()
    }


def derive_node_types(resource):
    """Return the node types that Ray's autoscaler derives from a RayJob."""
    from ray.autoscaler._private.kuberay import autoscaling_config

    ray_cluster = {"metadata": resource["metadata"], "spec": get_cluster_spec(resource)}
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(ray_cluster)
    return config["available_node_types"]


@pytest.mark.parametrize("source", RAYJOB_SOURCES)
def test_rayjob_meets_the_operator_rules_for_submission_retries_and_shutdown(source):
    [job] = load_resources(source, "RayJob")
    spec = job["spec"]
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?", job["metadata"]["name"])
    assert re.fullmatch(r"python -m slutune sweep [\w :/.-]+", spec["entrypoint"], re.ASCII)
    assert spec["shutdownAfterJobFinishes"] is True
    assert min(spec["backoffLimit"], spec["preRunningDeadlineSeconds"]) > 0
    assert spec["ttlSecondsAfterFinished"] >= 0
    # Each of these disables retries or the submitter template, or moves the driver off the head.
    forbidden_keys = {"clusterSelector", "submissionMode", "deletionStrategy", "entrypointNumCpus"}
    assert not forbidden_keys & spec.keys()
    assert spec["submitterPodTemplate"]["spec"]["restartPolicy"] == "Never"
    assert not {"command", "args"} & get_container(job, "ray-submitter").keys()


@pytest.mark.parametrize("source", [*RAYJOB_SOURCES, "cluster"])
def test_cluster_spec_meets_the_operator_rules(source):
    [resource] = load_resources(source, "RayJob", "RayCluster")
    cluster = get_cluster_spec(resource)
    assert len(resource["metadata"]["name"]) <= 53
    assert cluster["rayVersion"] == RAY_VERSION
    assert cluster["authOptions"] == {"mode": "token"}
    gated_keys = {"networkPolicy", "tlsOptions", "historyServerOptions", "gcsFaultToleranceOptions"}
    assert not gated_keys & cluster.keys()
    head, [workers] = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    if source != "fixed workers":
        assert cluster["enableInTreeAutoscaling"] is True
        assert cluster["autoscalerOptions"]["version"] == "v2"
        assert 0 == workers["replicas"] == workers["minReplicas"] < workers["maxReplicas"]
        # The autoscaler needs the service account's token.
        assert head["template"]["spec"].get("automountServiceAccountToken", True)
    for group in (head, workers):
        pod = group["template"]["spec"]
        [container] = pod["containers"]
        assert group["rayStartParams"].keys() <= {"num-cpus", "num-gpus"}
        assert "resources" not in group
        assert pod["restartPolicy"] == "Never"
        assert "RAY_enable_autoscaler_v2" not in {variable["name"] for variable in container["env"]}
        # The operator sizes /dev/shm to the memory limit, instead of the default 64 MB.
        assert int(container["resources"]["limits"]["memory"].removesuffix("Gi")) >= 4
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/shared"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [("job", 4), ("one GPU", 8), ("several workers", 1), ("shared GPU", 32), ("no GPU", 2)],
)
def test_node_types_that_ray_derives_give_the_expected_concurrency(source, expected):
    [job] = load_resources(source, "RayJob")
    head, workers = derive_node_types(job).values()
    assert head["resources"]["CPU"] == head["resources"]["GPU"] == 0
    document = yaml.safe_load(get_container(job, "ray-head")["env"][0]["value"])
    config = ResourcesConfig(**document["resources"])
    nodes = [workers["resources"]] * workers["max_workers"]
    assert allocate_resources(config, nodes).concurrency == expected


def test_laptop_overlay_needs_no_gpu_and_no_network_storage():
    assert "nvidia" not in render_manifest("laptop")
    assert "ReadWriteMany" not in render_manifest("laptop")
    [job] = load_resources("laptop", "RayJob")
    assert derive_node_types(job)["workers"]["resources"]["CPU"] == 2


def test_raycluster_equals_the_rayjob_cluster_without_the_embedded_spec():
    [job], [ray_cluster] = load_resources("job"), load_resources("cluster")
    assert get_container(job, "ray-head")["env"].pop(0)["name"] == "SLUTUNE_SPEC"
    assert ray_cluster["spec"] == get_cluster_spec(job)


@pytest.mark.parametrize("source", KUSTOMIZATIONS)
def test_pods_use_the_current_image_tag_and_the_dockerfile_user(source):
    templates = load_pod_templates(source)
    pods = [template["spec"] for name, template in templates.items() if name != "postgres"]
    assert {container["image"] for pod in pods for container in pod["containers"]} == {IMAGE}
    users = {"{runAsUser}:{runAsGroup}".format(**pod["securityContext"]) for pod in pods}
    assert users == {get_instruction_argument("USER")}


def test_documented_build_commands_use_the_current_image_tag():
    for text in (DOCKERFILE_TEXT, (REPOSITORY_ROOT / "docs" / "kubernetes.md").read_text()):
        assert set(re.findall(r"slutune:\d[\w.-]*\d", text)) == {IMAGE}


@pytest.mark.parametrize("source", KUSTOMIZATIONS)
def test_manifests_contain_secret_references_but_no_secret_values(source):
    assert not load_resources(source, "Secret")
    assert not re.search(r"://[^/@\s]*:[^/@\s]*@|password *=", render_manifest(source))
    for resource in load_resources(source):
        for component in get_pod_templates(resource):
            for variable in get_container(resource, component).get("env", []):
                if re.search("PASSWORD|SECRET|TOKEN", variable["name"]):
                    assert variable["valueFrom"]["secretKeyRef"].keys() == {"name", "key"}


def test_volumes_and_services_that_pods_reference_exist():
    pods = load_pod_templates("services", "job").values()
    names = {(item["kind"], item["metadata"]["name"]) for item in load_resources("services")}
    for volume in (volume for pod in pods for volume in pod["spec"].get("volumes", [])):
        if "configMap" in volume:
            assert ("ConfigMap", volume["configMap"]["name"]) in names
        else:
            assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in names
    service_addresses = set()
    for service in load_resources("services", "Service"):
        [pod] = (pod for pod in pods if pod["metadata"]["labels"] == service["spec"]["selector"])
        [port] = pod["spec"]["containers"][0]["ports"]
        assert service["spec"]["ports"] == [{"name": port["name"], "port": port["containerPort"]}]
        service_addresses.add(f"{service['metadata']['name']}:{port['containerPort']}")
    manifest = render_manifest("services") + render_manifest("job")
    assert set(re.findall(r"://(?:\w+@)?([\w.:]+)", manifest)) == service_addresses


def test_network_policies_allow_exactly_the_connections_that_a_sweep_needs():
    all_components = {*load_pod_templates("services", "job"), "kuberay-operator", "unrelated"}

    def select_components(selector):
        components = set(all_components)
        for key, value in selector.get("matchLabels", {}).items():
            components &= {value} if key == "app.kubernetes.io/component" else set()
        for rule in selector.get("matchExpressions", []):
            assert (rule["key"], rule["operator"]) == ("app.kubernetes.io/component", "In")
            components &= set(rule["values"])
        return components

    policies = [policy["spec"] for policy in load_resources("services", "NetworkPolicy")]
    assert {"podSelector": {}, "policyTypes": ["Ingress"]} in policies
    allowed_connections = {
        (source, target, port["port"])
        for policy in policies
        for target in select_components(policy["podSelector"])
        for rule in policy.get("ingress", [])
        for peer in rule["from"]
        for source in select_components(peer["podSelector"])
        for port in rule.get("ports", [{"port": "any"}])
    }
    ray_nodes = ("ray-head", "ray-worker")
    ray_connections = {(source, target, "any") for source in ray_nodes for target in ray_nodes}
    assert allowed_connections == ray_connections | {
        ("ray-submitter", "ray-head", 8265),
        ("kuberay-operator", "ray-head", 8265),
        ("ray-head", "mlflow", 5000),
        ("ray-head", "postgres", 5432),
        ("mlflow", "postgres", 5432),
    }
