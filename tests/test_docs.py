"""The manual agrees with the code, and its examples run."""

import csv
import json
import re
import shlex
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import get_args

import pytest
import typer

import slutune
import tiny
from cli_runner import Command, SweepResults
from slutune import cli
from slutune.core.config import Config, get_config_keys, parse_config
from slutune.methods.base import Params
from slutune.methods.registry import load_method
from slutune.spec.document import apply_overrides, list_shipped_specs, read_spec_document
from slutune.spec.resolved import load_spec
from slutune.spec.schema import Spec
from slutune.spec.space import build_search_space

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
README = DOCS_DIRECTORY.parent / "README.md"
PAGES = [README, *sorted(DOCS_DIRECTORY.glob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_shell_script(directory, script):
    bin_directory = Path(sys.executable).parent
    preamble = f'set -eo pipefail; PATH="{bin_directory}:$PATH" PYTHONPATH+=":$PWD"\n'
    return Command(directory, preamble + script, program=["bash", "-c"]).wait_for_exit().output


def list_documented_commands():
    for page in PAGES:
        script = "".join(read_code_blocks(page, "sh")).replace("\\\n", "")
        for line in re.findall(r"(?:^|\| )slutune ([^|\n]*)", script, re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=f"{page.stem}: {line[:30]}")


def read_table_keys(page_name, heading):
    """Return the code spans in the first column of the first table under `heading`."""
    section = (DOCS_DIRECTORY / page_name).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    table = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0]
    return {name for row in table.splitlines() for name in re.findall("`(.+?)`", row.split("|")[1])}


def list_leaf_keys(config_type, prefix=""):
    for name, field in config_type.model_fields.items():
        types = (field.annotation, *get_args(field.annotation))
        nested_types = [cls for cls in types if isinstance(cls, type) and issubclass(cls, Config)]
        if nested_types:
            yield from list_leaf_keys(nested_types[0], f"{prefix}{name}.")
        else:
            yield prefix + name


def test_every_spec_key_is_documented():
    documented_keys = read_table_keys("spec.md", "Keys") | read_table_keys("data.md", "Keys")
    candidate_keys = read_table_keys("candidates.md", "Listing candidates")
    documented_keys |= {f"candidates.{key}" for key in candidate_keys}
    section_keys = {"data", "encoders", "search.halving", "search.verdict", "candidates"}
    leaf_keys = {re.sub(r"(?<=candidates\.encoders)\..*", "", key) for key in list_leaf_keys(Spec)}
    assert documented_keys == leaf_keys | section_keys


def test_every_method_parameter_is_documented(method_name):
    common_params = read_table_keys("spec.md", "Parameters")
    assert common_params == set(get_config_keys(Params))
    documented_params = read_table_keys(f"{method_name}.md", "Parameters") | common_params
    assert documented_params == set(get_config_keys(load_method(method_name).params))


def test_example_spec_searches_its_three_parameters(tmp_path):
    (tmp_path / "calls.yaml").write_text(read_code_blocks(DOCS_DIRECTORY / "spec.md", "yaml")[0])
    assert list(load_spec(tmp_path / "calls.yaml").space.searched) == ["lambda", "tau", "margin"]


@pytest.mark.cluster
def test_custom_method_example_is_searched_compared_and_served(tmp_path):
    page = DOCS_DIRECTORY / "custom-methods.md"
    [code], [spec], [script] = (read_code_blocks(page, name) for name in ("python", "yaml", "sh"))
    (tmp_path / "bag.py").write_text(code)
    # This retrains 6 runs instead of 15, on one thread each, which tolerates a concurrent test.
    spec = spec.replace("{trials: 3}", "{trials: 3, verdict: {top: 1, rates: 1}}")
    (tmp_path / "bag.yaml").write_text(spec + "resources: {cpus: 1}\n")
    output = run_shell_script(tmp_path, script)
    assert json.loads(output.splitlines()[-1])["intent"] == "alarm_set"
    results = SweepResults(tmp_path / "results", "bag")
    results.assert_trial_count(3)
    assert "training on references" in results.summary["verdict"]["findings"][-1]
    assert list(results.output_directory.glob("mlflow.artifacts/**/code/bag.py"))


@pytest.mark.cluster
def test_readme_commands_sweep_and_predict_on_a_csv_file(tmp_path, tiny_models):
    with (tmp_path / "calls.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["text", "asr", "intent"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(tiny.generate_utterances())
    [spec] = read_code_blocks(README, "yaml")
    spec = spec.replace("params:\n", "params:\n  width: 8\n  noise_size: 4\n  epochs: 2\n")
    (tmp_path / "calls.yaml").write_text(f"{spec}encoders: [{tiny_models['bert']}]\n")
    # The UI does not exit, and has its own test.
    lines = read_code_blocks(README, "sh")[1].splitlines()
    script = "\n".join(line for line in lines if not line.startswith((".", "slutune ui")))
    output = run_shell_script(tmp_path, script)
    [expected] = slutune.load(tmp_path / "results/calls/model").predict(["wake me at six"])
    assert json.loads(output.splitlines()[-1])["intent"] == expected["intent"]
    assert SweepResults(tmp_path / "results", "calls").summary["verdict"]["findings"]


@pytest.mark.parametrize("arguments", list(list_documented_commands()))
def test_documented_command_parses_and_each_override_takes_effect(arguments):
    command = typer.main.get_command(cli.app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    options = command.make_context("slutune", list(arguments)).params
    overrides = options.get("overrides") or ()
    assert len(overrides) == sum(argument.startswith("--set") for argument in arguments)
    if options.get("spec") not in list_shipped_specs():
        return
    document = read_spec_document(options["spec"], overrides)
    spec = parse_config(Spec, document)
    for candidate in spec.list_candidates():
        space = build_search_space(load_method(candidate.method).params, candidate.params)
        for name, entry in candidate.params.items():
            if isinstance(entry, dict | list):
                assert space.searched[name].to_spec_entry() == entry
            else:
                assert space.fixed[name] == entry
    for override in overrides:
        keys = override.partition("=")[0].split(".")
        expected = reduce(getitem, keys, apply_overrides({}, Path.cwd(), [override]))
        assert reduce(getitem, keys, document) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_has_an_existing_page_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        anchors = {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}
        assert anchor in {"", *anchors}
