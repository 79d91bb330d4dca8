"""Specs and overrides that are Python objects instead of YAML text."""

import copy
import enum
import json
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from slutune.core.errors import UserError
from slutune.spec.document import read_spec_document, to_plain_value
from slutune.spec.resolved import load_spec
from slutune.spec.space import Choices, Range

MINIMAL_SPEC = {"method": "dri-gan", "data": {"path": "sample"}}


def test_mapping_gives_the_same_document_as_a_file(tiny_spec):
    assert read_spec_document(json.loads(tiny_spec.read_text())) == read_spec_document(tiny_spec)


def test_mapping_overrides_give_the_same_document_as_string_overrides():
    overrides = {"search.minutes": 10, "params.λ.high": 0.5, "encoders": "a/b", "name": None}
    strings = ["search.minutes=10", "params.λ.high=0.5", "encoders=a/b", "name=null"]
    document = read_spec_document("dri_gan_small", overrides)
    assert document == read_spec_document("dri_gan_small", strings)
    assert document["params"]["lambda"] == {"low": 0, "high": 0.5}


def test_string_in_mapping_overrides_is_not_parsed_as_yaml():
    document = read_spec_document(MINIMAL_SPEC, {"data.columns.text": "[a: 1"})
    assert document["data"]["columns"] == {"text": "[a: 1"}


def test_mapping_without_a_name_is_named_sweep():
    assert read_spec_document(MINIMAL_SPEC)["name"] == "sweep"
    assert read_spec_document(MINIMAL_SPEC | {"name": None})["name"] == "sweep"
    assert read_spec_document(MINIMAL_SPEC | {"name": "calls"})["name"] == "calls"


def test_mappings_are_not_mutated():
    spec = MINIMAL_SPEC | {"encoders": [{"model": "a/b"}], "params": {"τ": [1, 2]}}
    overrides = {"search": {"trials": 3}, "search.seed": 1, "data.encoding": "cp1252"}
    expected = copy.deepcopy((spec, overrides))
    document = read_spec_document(spec, overrides)
    assert document["search"] == {"trials": 3, "seed": 1}
    document["encoders"][0].clear()
    document["params"]["tau"].clear()
    assert (spec, overrides) == expected


def test_mapping_accepts_paths_tuples_and_numpy_values(tiny_data):
    params = {
        "lambda": {"low": np.float32(0), "high": np.float64(0.9)},
        "margin": (0.2, 1),
        "width": np.array([8, 16]),
        "gan": np.True_,
    }
    spec = MappingProxyType({"method": "dri-gan", "data": {"path": tiny_data}, "params": params})
    resolved_spec = load_spec(spec, {"search.trials": np.int64(3)})
    assert resolved_spec.space.searched == {
        "lambda": Range(0, 0.9),
        "margin": Choices((0.2, 1.0)),
        "width": Choices((8, 16)),
    }
    assert (resolved_spec.spec.data.path, resolved_spec.trial_budget) == (str(tiny_data), 3)


@pytest.mark.parametrize("path", ["calls.csv", Path("calls.csv")], ids=["str", "Path"])
def test_relative_path_starts_from_the_current_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {"path": str(tmp_path / "calls.csv")}
    assert read_spec_document({"data": {"path": path}})["data"] == expected
    assert read_spec_document("quickstart", {"data.path": path})["data"] == expected


def test_path_object_is_never_treated_as_a_hub_model_name():
    with pytest.raises(UserError, match=r"there is no directory .*absent"):
        read_spec_document(MINIMAL_SPEC, {"encoders": [Path("./absent")]})


def test_to_plain_value_converts_subclasses_to_builtin_types():
    sampler, seed = enum.StrEnum("Sampler", "tpe").tpe, enum.IntEnum("Seed", "first").first
    values = to_plain_value((sampler, seed, np.float64(0.5), np.str_("a"), np.array(True), None))
    assert values == ["tpe", 1, 0.5, "a", True, None]
    assert list(map(type, values)) == [str, int, float, str, bool, type(None)]


def test_to_plain_value_rejects_a_recursive_container():
    values = []
    values.append(values)
    with pytest.raises(UserError, match=r"^params\.0.* The limit is 20 levels"):
        to_plain_value(values, "params")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({0.2, 1}, "params.margin has type set"),
        ([0.2, object()], "params.margin.1 has type object"),
        ({"low": len}, "params.margin.low has type builtin_function_or_method"),
        (np.array([1j]), "params.margin.0 has type complex"),
        ({(0, 1): 2}, r"params.margin.\(0, 1\) must be a string"),
        (np.arange(20_000), "params.margin.* the limit of 10,000 values"),
    ],
)
def test_unsupported_value_raises_an_error_that_names_the_key(value, message):
    with pytest.raises(UserError, match=message):
        read_spec_document(MINIMAL_SPEC | {"params": {"margin": value}})
    with pytest.raises(UserError, match=message):
        read_spec_document(MINIMAL_SPEC, {"params.margin": value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"": 1}, "must have 1 to 20 levels"),
        ({"a." * 30 + "b": 1}, "must have 1 to 20 levels"),
        ({1: 1}, "The key 1 must be a string"),
        ({"method.name": "x"}, "method.name: method is not a mapping"),
        ({"serach.trials": 3}, "Did you mean 'search'"),
        ("search.trials=3", "overrides must be a mapping"),
        ([("search.trials", 3)], "overrides must be a mapping"),
    ],
)
def test_error_for_python_overrides_does_not_mention_the_set_flag(overrides, message):
    with pytest.raises(UserError, match=message) as error:
        load_spec(MINIMAL_SPEC, overrides)
    assert "--set" not in str(error.value)


def test_source_of_an_unsupported_type_is_rejected():
    with pytest.raises(UserError, match="The spec has type list"):
        load_spec(["quickstart"])


def test_to_plain_value_imports_neither_pyarrow_nor_torch():
    script = (
        "import sys; from slutune.spec.document import to_plain_value; "
        "to_plain_value({'a': (1,)}); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pyarrow", "torch", "ray"} & set(modules)
