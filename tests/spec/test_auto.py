"""The candidates of a spec without a method, and the validation of listed candidates."""

import pytest

from slutune.core.errors import UserError
from slutune.orchestration.planning import resolve_sweep
from slutune.results.identity import initialize_sweep
from slutune.results.sweep_directory import SweepDirectory
from slutune.spec.resolved import load_spec, read_spec, resolve_spec
from slutune.storage.paths import StoragePath
from tiny import write_jsonl


@pytest.fixture
def load_auto(tiny_data):
    def load_auto(*overrides):
        resolved_spec = load_spec(
            "auto", [f"data.path={tiny_data}", "resources.gpus=0", *overrides]
        )
        return {candidate.name: candidate for candidate in resolved_spec.candidates}

    return load_auto


def test_spec_with_only_a_data_path_is_automatic(tiny_data):
    spec = load_spec({"data": {"path": tiny_data}}).spec
    assert {candidate.method for candidate in spec.candidates} == {"linear", "dri-gan", "moe-slu"}
    assert spec.search.folds == 3  # Dev has 61 rows.
    assert (spec.search.minutes, spec.uses_ensemble, spec.search.verdict) == (10, True, None)


def test_budget_and_hardware_determine_the_fine_tuning(load_auto):
    short, long = (load_auto(f"search.minutes={n}", "resources.cpus=1") for n in (0.1, 100))
    assert list(short) == ["linear", "frozen", "gan", "small"]
    assert list(long) == [*short, "base"]
    assert short["small"].space.fixed["epochs"] < long["small"].space.fixed["epochs"]
    assert "e5" in long["frozen"].encoders[0].model
    assert "MiniLM" in load_auto("search.minutes=0.001")["frozen"].encoders[0].model
    assert "large" in load_auto("resources.gpus=1")


def test_slot_objective_leaves_only_candidates_that_fill_slots(load_auto):
    assert {c.method_name for c in load_auto("search.objective=slu_f1").values()} == {"moe-slu"}


def test_untagged_data_in_another_language_gets_multilingual_encoders(load_auto, tmp_path):
    rows = [
        {"text": f"{verb} la lumière numéro {index}", "intent": verb}
        for index in range(30)
        for verb in ("allume", "éteins")
    ]
    candidates = load_auto(f"data.path={write_jsonl(tmp_path / 'french.jsonl', rows)}")
    assert "multilingual" in candidates["small"].encoders[0].model
    assert "noise_copies" not in candidates["linear"].space.searched  # Dev has no ASR text.
    assert "multilingual" not in load_auto()["small"].encoders[0].model


def test_resumed_sweep_keeps_its_candidates_under_another_budget(tiny_data, tmp_path):
    overrides = [f"data.path={tiny_data}", "search.minutes=0.1"]
    resolved_spec, directory = resolve_sweep("auto", overrides, str(tmp_path))
    initialize_sweep(directory, resolved_spec, resolved_spec.encoders)
    (tmp_path / "auto" / "optuna.db").touch()
    extended_spec, _ = resolve_sweep("auto", [*overrides, "search.minutes=100"], str(tmp_path))
    assert extended_spec.spec.candidates == resolved_spec.spec.candidates
    assert extended_spec.spec.search.folds == 3


def test_format_1_quickstart_resumes_with_its_single_method(tmp_path):
    old_spec = resolve_spec(read_spec("quickstart", ["method=dri-gan"]), "spoken-1")
    directory = SweepDirectory(StoragePath.from_path(tmp_path), "quickstart")
    initialize_sweep(directory, old_spec, old_spec.encoders)
    directory.write_record("sweep.json", directory.read_manifest().model_copy(update={"format": 1}))
    (tmp_path / "quickstart" / "optuna.db").touch()
    assert resolve_sweep("quickstart", [], str(tmp_path))[0].spec.method == "dri-gan"


def test_shared_params_apply_to_each_candidate_that_has_them(tiny_candidates_spec):
    overrides = [
        "params.lambda=0.3",
        "candidates.0.params.width=8",
        "candidates.moe.resources.workers=2",
    ]
    gan, moe, linear = load_spec(tiny_candidates_spec, overrides).candidates
    assert (gan.space.fixed["lambda"], moe.space.fixed["lambda"], gan.space.fixed["width"]) == (
        0.3,
        0.3,
        8,
    )
    assert gan.get_first_sample()["unsupervised_weight"] == 0.02  # The paper's value is 1.
    assert [candidate.resources.workers for candidate in (gan, moe, linear)] == [1, 2, 1]


def test_method_as_an_override_selects_its_candidate_but_a_spec_cannot_have_both(tiny_spec):
    resolved_spec = load_spec("quickstart", ["method=dri-gan"])
    assert (resolved_spec.space.fixed["width"], len(resolved_spec.encoders)) == (256, 1)
    with pytest.raises(UserError, match="both method and candidates"):
        load_spec(tiny_spec, ["candidates=[{method: linear}]"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("candidates=[]", "candidates is .*at least 1"),
        ("candidates=[{method: linear}, {method: linear}]", "2 candidates are named linear"),
        ("candidates.gann.params.width=8", "no candidate gann. Did you mean 'gan'"),
        ("candidates.gan.params.widht=8", "In the candidate gan: params.widht is not a"),
        ("candidates.gan.name=a.b", "candidates.0.name is 'a.b'"),
        ("candidates.gan.encoder=a/b", "Did you mean 'encoders'"),
        ("params.widht=8", "not a parameter of any candidate"),
        ("search.objective=[latency_ms]", "must include a dev metric"),
        ("search.objective=slu_f1", "In the candidate gan: .* fills no slots"),
        ("search.constraints={latency: 5}", "Did you mean 'latency_ms'"),
        ("search.constraints.size_mb=0", "greater than 0"),
        ("registry.name=a'b", "registry.name is"),
    ],
)
def test_invalid_candidates_are_rejected(tiny_candidates_spec, override, message):
    with pytest.raises(UserError, match=message):
        load_spec(tiny_candidates_spec, [override])
