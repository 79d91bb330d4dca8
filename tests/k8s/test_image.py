"""The Dockerfile's instructions, run in a clean virtual environment instead of the base image."""

import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from cli_runner import invoke_cli
from k8s.dockerfile import (
    CONSTRAINTS,
    INSTRUCTIONS,
    REPOSITORY_ROOT,
    get_image_environment,
    get_instruction_argument,
    parse_pinned_versions,
)
from services import require_program

UV_VERSION = re.search(r"^UV_VERSION := (\S+)", (REPOSITORY_ROOT / "Makefile").read_text(), re.M)[1]
PREFIXES_PINNED_BY_TORCH = ("nvidia-", "cuda-", "triton")


def run_script(script, directory, environment):
    options = {"cwd": directory, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run(["sh", "-c", script], **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_copy_instruction(argument, working_directory):
    *sources, target = argument.split()
    (target_directory := working_directory / target).mkdir(parents=True, exist_ok=True)
    for source in map(REPOSITORY_ROOT.joinpath, sources):
        if source.is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, target_directory, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copy(source, target_directory)


def write_stub_index(directory, versions):
    """Write a package index with one empty wheel per item of `versions`, and return its URL."""
    for name, version in versions.items():
        (directory / name).mkdir(parents=True)
        file_name = f"{name}-{version}-py3-none-any.whl"
        (directory / name / "index.html").write_text(f'<a href="{file_name}">{file_name}</a>')
        metadata_files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(directory / name / file_name, "w") as wheel:
            for path, content in metadata_files.items():
                wheel.writestr(f"{name}-{version}.dist-info/{path}", content)
    return directory.as_uri()


def test_dockerignore_includes_exactly_the_copied_paths():
    lines = (REPOSITORY_ROOT / ".dockerignore").read_text().splitlines()
    copy_arguments = [argument for name, argument in INSTRUCTIONS if name == "COPY"]
    copied_paths = {path for argument in copy_arguments for path in argument.split()[:-1]}
    assert {line[1:] for line in lines if line.startswith("!")} == copied_paths


def test_telemetry_and_metadata_probes_are_disabled():
    expected = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "AWS_EC2_METADATA_DISABLED": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    assert expected.items() <= get_image_environment().items()


def test_python_and_uv_versions_equal_those_of_the_project():
    python_version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    assert get_instruction_argument("FROM").startswith(f"python:{python_version}-")
    assert f"uv=={UV_VERSION}" in get_instruction_argument("RUN", containing="uv==").split()


def test_uv_keeps_no_cache_and_compiles_bytecode():
    first_run_index = [name for name, _ in INSTRUCTIONS].index("RUN")
    expected = {("ARG", "UV_NO_CACHE=1"), ("ARG", "UV_COMPILE_BYTECODE=1")}
    assert expected <= set(INSTRUCTIONS[:first_run_index])


def test_extra_index_url_selects_the_cpu_build_of_torch(tmp_path):
    local_uv = REPOSITORY_ROOT / ".uv" / UV_VERSION / "uv"
    venv.create(tmp_path / "venv", symlinks=True)
    (tmp_path / "venv/bin/uv").symlink_to(local_uv if local_uv.exists() else require_program("uv"))
    (tmp_path / "pyproject.toml").write_text(
        '[project]\nname = "stub"\nversion = "1"\ndependencies = ["torch", "numpy"]'
    )
    (tmp_path / "constraints.txt").write_text("torch==2.0\nnumpy==2.0")
    environment = {
        "PATH": str(tmp_path / "venv" / "bin") + os.pathsep + os.defpath,
        "UV_CACHE_DIR": str(tmp_path / "cache"),
        "UV_OFFLINE": "1",
        "UV_DEFAULT_INDEX": write_stub_index(tmp_path / "pypi", {"torch": "2.0", "numpy": "2.0"}),
        # Like PyTorch's index, this one also has a dependency at a version that is not pinned.
        "PIP_EXTRA_INDEX_URL": write_stub_index(
            tmp_path / "cpu", {"torch": "2.0+cpu", "numpy": "1.0"}
        ),
    }
    run_script(get_instruction_argument("RUN", containing="--constraints"), tmp_path, environment)
    installed = {path.stem for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info")}
    assert installed == {"torch-2.0+cpu", "numpy-2.0"}


@pytest.mark.cluster
def test_instructions_install_a_working_slutune(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = str(tmp_path / "venv" / "bin") + os.pathsep + os.defpath
    directory = tmp_path
    try:
        # ARG is not applied, so uv uses its existing cache and compiles no bytecode.
        for name, argument in INSTRUCTIONS:
            if name == "WORKDIR":
                (directory := tmp_path / argument.lstrip("/")).mkdir(parents=True)
            elif name == "COPY":
                run_copy_instruction(argument, directory)
            elif name == "ENV":
                environment |= get_image_environment()
                environment["HOME"] = f"{tmp_path}{environment['HOME']}"
            elif name == "RUN" and not argument.startswith("useradd "):
                run_script(argument, directory, environment)
        shutil.rmtree(tmp_path / "opt")  # The installed package must not depend on its source.

        def run_in_image(script):
            return run_script(script, directory, environment)

        versions = parse_pinned_versions(run_in_image("pip freeze"))
        expected_versions = CONSTRAINTS | {"uv": UV_VERSION}
        names = [name for name in versions if not name.startswith(PREFIXES_PINNED_BY_TORCH)]
        assert {name: versions[name] for name in names} == {
            name: expected_versions.get(name) for name in names
        }
        assert CONSTRAINTS["ray"] in run_in_image("ray --version")
        run_in_image("python -c 'import psycopg, mlflow.server.auth, ray.dashboard.optional_deps'")
        assert run_in_image("cat ~/ray_bootstrap_config.yaml").startswith("cluster_name:")
        assert run_in_image("slutune k8s quickstart") == invoke_cli("k8s", "quickstart").stdout
    finally:
        shutil.rmtree(tmp_path / "venv")  # pytest retains tmp_path, and this is several gigabytes.
