"""`slutune k8s`, and the `env:NAME` source through which the sweep reads the embedded spec."""

import json
import re
from collections import defaultdict

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from cli_runner import invoke_cli
from k8s.dockerfile import REPOSITORY_ROOT
from k8s.manifests import (
    get_cluster_spec,
    get_container,
    get_pod_templates,
    render_rayjob,
    resolve_environment,
)
from slutune.core.errors import UserError
from slutune.data.datasets import NAMED_DATASETS
from slutune.k8s.rayjob import to_job_name
from slutune.spec.document import list_shipped_specs, read_spec_document
from slutune.spec.resolved import load_spec


def read_embedded_spec(job):
    """Return the spec document that the driver would read in the head pod of `job`."""
    environment = resolve_environment(get_container(job, "ray-head"), defaultdict(str))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SLUTUNE_SPEC", environment["SLUTUNE_SPEC"])
        return read_spec_document("env:SLUTUNE_SPEC", is_remote=True)


def test_template_equals_the_rayjob_of_a_shipped_multi_worker_spec():
    job = yaml.safe_load((REPOSITORY_ROOT / "k8s" / "job" / "rayjob.yaml").read_text())
    assert job == render_rayjob("moe_slu_roberta_trec6")
    assert read_embedded_spec(job)["resources"]["workers"] >= 2


def test_stopped_rayjob_has_as_long_to_save_as_a_submitted_job():
    environment = resolve_environment(
        get_container(render_rayjob("quickstart"), "ray-head"), defaultdict(str)
    )
    runtime_env = yaml.safe_load((REPOSITORY_ROOT / "jobs" / "runtime_env.yaml").read_text())
    name = "RAY_JOB_STOP_WAIT_TIME_S"
    assert environment[name] == runtime_env["env_vars"][name] == "100"


def test_submitter_prefers_the_node_on_which_the_head_pulled_the_image():
    templates = get_pod_templates(render_rayjob("quickstart"))
    [[preference]] = templates["ray-submitter"]["spec"]["affinity"]["podAffinity"].values()
    assert preference["podAffinityTerm"] == {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": templates["ray-head"]["metadata"]["labels"]},
    }


def test_fixed_workers_option_starts_every_pod_and_removes_the_autoscaler():
    cluster = get_cluster_spec(render_rayjob("quickstart", "--fixed-workers", "--max-workers=3"))
    [workers] = cluster["workerGroupSpecs"]
    assert [workers[key] for key in ("replicas", "minReplicas", "maxReplicas")] == [3, 3, 3]
    assert not {"enableInTreeAutoscaling", "autoscalerOptions"} & cluster.keys()


@pytest.mark.parametrize("spec_name", list_shipped_specs())
def test_shipped_spec_is_embedded_unchanged(spec_name):
    result, expected = invoke_cli("k8s", spec_name), read_spec_document(spec_name)
    expected["resources"] = {"gpus": 1} | expected.get("resources", {})
    assert read_embedded_spec(yaml.safe_load(result.stdout)) == expected
    assert ("Warning" in result.stderr) == (expected["data"]["path"] not in NAMED_DATASETS)


@pytest.mark.parametrize(
    "column",
    [
        "$(PGPASSWORD)",
        "$$(X) $$$ $",
        'a\'; echo "`id`" #',
        "no",
        "1e-5",
        "a\n---\n b",
        "\xa0😀\x85",
    ],
)
def test_string_with_special_characters_is_embedded_unchanged(column):
    quoted = json.dumps(column).replace(r"\ud83d\ude00", "😀")
    job = render_rayjob("quickstart", f"--set=data.columns.text={quoted}", "--set=params.tau=1e-5")
    document = read_embedded_spec(job)
    assert document["data"]["columns"]["text"] == column
    assert document["params"]["tau"] == 1e-5
    assert job["spec"]["entrypoint"] == render_rayjob("quickstart")["spec"]["entrypoint"]


@given(st.sets(st.from_regex(r"\w[\w .-]{0,79}", fullmatch=True), min_size=2))
@example({"my calls", "my-calls", "My calls", "my_calls", "my.calls", to_job_name("my calls")})
@example(
    {"呼叫", "電話", "sweep", "7", "a-", "a--b", "x" * 47, "x" * 48, "x" * 37 + "-" + "y" * 42}
)
def test_distinct_sweep_names_give_distinct_valid_job_names(sweep_names):
    job_names = set(map(to_job_name, sweep_names))
    assert len(job_names) == len(sweep_names)
    assert all(re.fullmatch(r"[a-z]([a-z0-9-]{0,45}[a-z0-9])?", name) for name in job_names)


@pytest.mark.parametrize(
    ("resources", "limits", "max_replicas"),
    [
        ("{}", {"cpu": 4, "memory": "32Gi", "nvidia.com/gpu": 1}, 8),
        ("{workers: 3, cpus: 6}", {"cpu": 6, "memory": "32Gi", "nvidia.com/gpu": 1}, 6),
        ("{gpus: 0.3, cpus: 2}", {"cpu": 6, "memory": "32Gi", "nvidia.com/gpu": 1}, 8),
        ("{gpus: 0, workers: 12}", {"cpu": 4, "memory": "8Gi"}, 12),
        ("{gpus: 0, cpus: 0.5}", {"cpu": 1, "memory": "4Gi"}, 8),
    ],
)
def test_worker_pods_are_sized_from_the_spec(resources, limits, max_replicas):
    job = render_rayjob("quickstart", f"--set=resources={resources}")
    assert get_container(job, "ray-worker")["resources"] == {"requests": limits, "limits": limits}
    assert get_cluster_spec(job)["workerGroupSpecs"][0]["maxReplicas"] == max_replicas
    worker_pod = get_pod_templates(job)["ray-worker"]["spec"]
    assert ("tolerations" in worker_pod) == ("nvidia.com/gpu" in limits)


@pytest.mark.parametrize(
    ("resources", "max_workers", "expected"),
    [("{}", 64, "6Gi"), ("{ray_train: true}", 3, "11Gi"), ("{workers: 2}", 64, "54Gi")],
)
def test_head_memory_increases_with_ray_train_concurrency(resources, max_workers, expected):
    arguments = [f"--set=resources={resources}", f"--max-workers={max_workers}"]
    head = get_container(render_rayjob("quickstart", *arguments), "ray-head")["resources"]
    assert head["requests"]["memory"] == head["limits"]["memory"] == expected


def test_options_apply_to_every_pod():
    options = "--image=r.io/s:1 --namespace=no --volume=010 --out=s3://b/x --max-workers=3"
    job = render_rayjob("quickstart", *options.split(), "--memory=5Gi")
    pods = [template["spec"] for template in get_pod_templates(job).values()]
    assert [pod["containers"][0]["image"] for pod in pods] == ["r.io/s:1"] * 3
    claims = [volume["persistentVolumeClaim"] for pod in pods for volume in pod.get("volumes", [])]
    assert claims == [{"claimName": "010"}] * 2
    assert job["metadata"] == {"name": "quickstart", "namespace": "no"}
    assert job["spec"]["entrypoint"].endswith(" env:SLUTUNE_SPEC --out s3://b/x")
    assert get_cluster_spec(job)["workerGroupSpecs"][0]["maxReplicas"] == 3
    assert get_container(job, "ray-worker")["resources"]["limits"]["memory"] == "5Gi"


@pytest.mark.parametrize(
    ("directory", "warning_count"), [("/shared", 0), (".", 3), ("/shared/..", 3)]
)
def test_path_outside_the_shared_volume_gives_a_warning(tmp_path, directory, warning_count):
    (tmp_path / "calls.yaml").write_text(
        f"method: moe-slu\ndata: {{path: {directory}/calls.csv}}\nencoders: [{directory}/bert]\n"
        f"tagger: {{function_words: {directory}/words}}"
    )
    result = invoke_cli("k8s", tmp_path / "calls.yaml")
    assert result.stderr.count("the pods can read only their image and /shared") == warning_count
    assert read_embedded_spec(yaml.safe_load(result.stdout))["name"] == "calls"
    assert (f"data.path is {tmp_path}/calls.csv" in result.stderr) == (directory == ".")


def test_uri_gives_no_warning_and_unset_gpus_gives_a_notice():
    arguments = ["k8s", "quickstart", "--set=data.path=hdfs://host:8020/a@b.csv"]
    assert invoke_cli(*arguments, "--set=resources.gpus=0").stderr == ""
    assert invoke_cli(*arguments).stderr.startswith("Each worker requests a GPU.")


def test_validation_ignores_a_local_directory_named_sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sample").mkdir()
    assert render_rayjob("moe_slu_roberta_trec6")["kind"] == "RayJob"


def test_method_named_by_import_path_gives_a_warning():
    method = "slutune.methods.dri_gan.method:DriGan"
    result = invoke_cli("k8s", "quickstart", f"--set=method={method}")
    assert "the image must have its module" in result.stderr
    assert read_embedded_spec(yaml.safe_load(result.stdout))["method"] == method


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--set=method=dri-gun", "Did you mean 'dri-gan'"),
        ("--set=serch.trials=3", "Did you mean 'search'"),
        ("--set=params.lamda=0.3", "Did you mean 'lambda'"),
        ("--set=params.gan=false", "it has no effect"),
        ("--set=search.sampler=grid", "Set its step"),
        ("--set=resources={workers: 2, gpus: 0.5}", "NCCL needs"),
        ("--set=resources.workers=99999999999", "The limit is 10,000"),
        ("--set=resources.gpus=1e-320", "at least 0.0001"),
        ("--set=data.path=https://localhost/calls.csv", "Download the file"),
        ("--set=data.path=s3://me:hunter/2@bucket/calls.csv", "data.path is a URI with a password"),
        ("--set=data.slots_from=abfs://c/x?sv=1&sig=hunter", "URI with a password"),
        ("--set=encoders=['s3://me:hunter@bucket/bert']", "URI with a password"),
        ("--out=s3://me:hunter@bucket/x", "Set credentials and the endpoint in the Secret"),
        ("--out=/shared/a;b", "inserts it into a shell script"),
        ("--out=results", "would be deleted with the pod"),
        ("--out=/shared/../tmp", "would be deleted with the pod"),
        ("--out=s3://", "s3://BUCKET/PATH"),
        ("--namespace=My Team", "lowercase letters"),
        ("--volume=/mnt/nfs", "PersistentVolumeClaim"),
        ("--image=", "name an image"),
        ("--memory=32GB", "such as 16Gi"),
    ],
)
def test_invalid_argument_is_rejected_without_printing_a_password(argument, message):
    result = invoke_cli("k8s", "quickstart", argument, expected_status=2)
    assert message in result.stderr
    assert "hunter" not in result.output


def test_error_is_one_line_and_no_manifest_is_printed():
    output = invoke_cli("k8s", "moe_slu_roberta_trec6", "--max-workers=1", expected_status=2).output
    assert output.startswith("Error: --max-workers is 1, but one trial needs 2 workers.")
    assert output.count("\n") == 1


def test_spec_loads_from_an_environment_variable(monkeypatch, tiny_data):
    monkeypatch.chdir(tiny_data.parent)
    monkeypatch.setenv("CALLS", "{name: calls, method: dri-gan, data: {path: tiny.jsonl}}")
    resolved_spec = load_spec("env:CALLS", ["search.trials=3"])
    assert (resolved_spec.spec.data.path, resolved_spec.trial_budget) == (str(tiny_data), 3)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "env:CALLS: that environment variable is not set"),
        ("a: [", "env:CALLS, line 1: this is not valid YAML"),
        ("calls.yaml", "env:CALLS must be a mapping"),
        ("{method: dri-gan, data: {path: sample}}", "name is missing"),
        ("name: \udcff", "env:CALLS is not UTF-8"),
        pytest.param("#" * 70_000, "the limit is 64,000", id="long"),
    ],
)
def test_invalid_environment_variable_is_rejected(monkeypatch, value, message):
    monkeypatch.setenv("CALLS", value)
    with pytest.raises(UserError, match=message):
        load_spec("env:CALLS")
