"""Loading and validating a spec file with `KEY=VALUE` overrides."""

import subprocess
import sys

import pytest

from slutune.core.config import parse_config
from slutune.core.errors import UserError
from slutune.results.identity import validate_resumable
from slutune.spec.document import list_shipped_specs, read_spec_document
from slutune.spec.resolved import load_spec
from slutune.spec.schema import Spec
from slutune.spec.space import Choices, Range
from tiny import generate_utterances, write_jsonl

MINIMAL_SPEC = "method: dri-gan\ndata: {path: sample}\n"
# Each line repeats the previous line nine times, so the aliases expand to 9**12 values.
EXPONENTIAL_ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [{', '.join([f'*a{index}'] * 9)}]\n" for index in range(12)
)


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, *overrides):
        (tmp_path / "my.yaml").write_text(text, encoding="utf-8")
        return load_spec(str(tmp_path / "my.yaml"), overrides)

    return load_text


def test_params_accept_values_ranges_choices_and_greek_names(load_text):
    params = """params:
      λ: {low: 0, high: 0.9}
      learning_rate: {low: 1e-5, high: 1e-3, log: true}
      margin: [0.2, 1]
      width: {low: 8, high: 64}
      weight_decay: 1e-5
      alpha: [0.5]
    """
    resolved_spec = load_text(MINIMAL_SPEC + params, "params.τ=1e-2", "params.λ.high=0.5")
    assert resolved_spec.space.searched == {
        "lambda": Range(0, 0.5),
        "margin": Choices((0.2, 1.0)),
        "width": Range(8, 64, step=1),
        "learning_rate": Range(1e-5, 1e-3, log=True),
    }
    expected_fixed = {"weight_decay": 1e-5, "tau": 0.01, "alpha": 0.5, "beta": 0.7}
    assert expected_fixed.items() <= resolved_spec.space.fixed.items()
    assert (resolved_spec.spec.name, resolved_spec.trial_budget) == ("my", 32)


def test_spec_without_searched_params_gets_the_default_ranges_that_have_an_effect(load_text):
    assert len(load_text(MINIMAL_SPEC + "name:\nparams:\nsearch:\n").space.searched) == 7
    assert list(load_text(MINIMAL_SPEC + "params: {gan: no, tau: 1}").space.searched) == ["alpha"]


@pytest.mark.parametrize(
    ("params", "expected"), [("", 0.5), ("teaching: 0.1", 0.1), ("gan: false", 0)]
)
def test_method_departure_applies_only_if_omitted_and_effective(load_text, params, expected):
    space = load_text(MINIMAL_SPEC + f"params: {{alpha: [0.5, 1], {params}}}").space
    assert space.fixed["teaching"] == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("serach.trials=3", "serach is not a known key. Did you mean 'search'"),
        ("search.halving.facter=3", "search.halving.facter .* Did you mean 'factor'"),
        ("encoders=[{model: a/b, layer: 2}]", "Did you mean 'layers'"),
        ("params.lamda=0.1", "Did you mean 'lambda'"),
        ("params.labelled_fraction=0.1", "write data.labelled_fraction"),
        ("method=drigan", "Did you mean 'dri-gan'"),
        ("method=no_such.module:X", "finds no module"),
        ("params.lambda={low: 0.9, high: 0.1}", r"low \(0.9\) must be below high \(0.1\)"),
        (
            "params.lambda={low: 0, high: 1.5}",
            "params.lambda is 1.5, but .* less than or equal to 1",
        ),
        ("params.lambda={low: 0, high: 1, log: true}", "must start above 0"),
        ("params.lambda={low: 0, high: 1, step: 0.3}", "divides the range from 0 to 1"),
        ("params.lambda={low: 0, hihg: 1}", "Did you mean 'high'"),
        ("params.lambda=0,5", "params.lambda is '0,5', but .* valid number"),
        ("params.lambda=.nan", "finite"),
        ("params.margin=[]", "empty list"),
        ("params.epochs=true", "does not accept a boolean"),
        ("params.epochs=2.5", "valid integer"),
        ("params.gan={low: 0, high: 1}", "List its choices"),
        ("params={gan: false, beta: [0, 1]}", "params.beta .* no effect, because gan is false"),
        ("params={lambda: 0, margin: [0, 1]}", "because lambda is 0"),
        ("params={inputs: asr, alpha: [0, 1]}", "because inputs names one input"),
        ("params={fusion: concatenation, tau: [1, 2]}", "because fusion is concatenation"),
        ("search.sampler=grid", "params.lambda is 0 to 0.9. Set its step"),
        ("search.objective=f1", "'accuracy', 'macro_f1'"),
        ("search.objective=slu_f1", "fills no slots"),
        ("tagger.function_words=absent.txt", "there is no file"),
        ("search=3", "a mapping with keys from: trials"),
        ("name=../parent", "must be a directory name"),
        ("data.path=absent.jsonl", "No data at .*absent.jsonl"),
        ("encoders=./absent", "there is no directory"),
        ("data.encoding=klingon", "should be an encoding"),
        ("data.columns.txet=a", "Did you mean 'text'"),
        ("data.languages={anchor: en, targets: EN}", "names en twice"),
        ("data.languages={anchor: en}", "no row of sample has a language"),
        ("a." * 30 + "b=1", "the limits are 20 levels"),
        ("method.name=x", "--set method.name: method is not a mapping"),
        ("search.trials", "write KEY=VALUE"),
        ("params={a: 1", "not valid YAML"),
    ],
)
def test_invalid_override_raises_a_one_line_error(load_text, override, message):
    with pytest.raises(UserError, match=message) as error:
        load_text(MINIMAL_SPEC, override)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping"),
        ("method: dri-gan", "data is missing"),
        (MINIMAL_SPEC + "search:\n\ttrials: 3", "line 4: .* spaces, not tabs"),
        (MINIMAL_SPEC + "params: {tau: 1, tau: 2}", "duplicate key"),
        (MINIMAL_SPEC + "params: {tau: 1, τ: 2}", "params.tau is set twice"),
        (MINIMAL_SPEC + "name: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (MINIMAL_SPEC + "#" * 64_000, "the limit is 64,000"),
        (MINIMAL_SPEC + "params: " + "[" * 5000, "line 3: .* 20 levels"),
        (MINIMAL_SPEC + "params: &a [*a]", "10,000 values"),
        (EXPONENTIAL_ALIASES, "line 5: .* 10,000 values"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_file_is_rejected(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("params={pretrain_steps: 0, tau: [1, 2]}", "because pretrain_steps is 0"),
        ("params={fine_tuning: asr, gamma: [1, 2]}", "because fine_tuning is not mixture"),
        ("params.alpha=0.5", "params.alpha is not a parameter"),
        ("encoders=[a/b, c/d]", "fine-tunes one"),
    ],
)
def test_spec_that_violates_a_moe_slu_constraint_is_rejected(load_text, override, message):
    with pytest.raises(UserError, match=message):
        load_text(MINIMAL_SPEC, "method=moe-slu", override)


def test_params_that_need_asr_hypotheses_are_not_searched_for_data_without_them(
    load_text, tmp_path
):
    rows = [{"text": f"say {index}", "intent": str(index % 2)} for index in range(40)]
    write_jsonl(tmp_path / "plain.jsonl", rows)
    text = "method: dri-gan\ndata: {path: plain.jsonl}\nparams: {alpha: [0, 1], tau: [1, 2]}"
    [candidate] = load_text(text).candidates
    assert (list(candidate.space.searched), candidate.space.fixed["alpha"]) == (["tau"], 0.7)
    assert "no ASR text" in candidate.unsearched_params["alpha"]
    with pytest.raises(UserError, match="no training row has 'asr'"):
        load_text("method: dri-gan\ndata: {path: plain.jsonl}\nparams: {inputs: asr}")


def test_path_is_relative_to_the_file_or_for_an_override_to_the_current_directory(
    load_text, tmp_path, tiny_data, monkeypatch
):
    monkeypatch.chdir(tiny_data.parent)
    (tmp_path / "my data.jsonl").write_bytes(tiny_data.read_bytes())
    text = "\ufeffmethod:\xa0dri-gan\r\ndata: {path: my data.jsonl}\r\n"
    assert load_text(text).spec.data.path == str(tmp_path / "my data.jsonl")
    assert load_text(text, "data={path: tiny.jsonl}").spec.data.path == str(tiny_data)


@pytest.mark.parametrize("spec_name", list_shipped_specs())
def test_shipped_spec_loads_by_name_and_includes_the_paper_params(spec_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = parse_config(Spec, read_spec_document(spec_name)).data
    languages = config.languages.all_languages if config.languages else ["en"]
    rows = [
        row | {"id": index, "language": language} | dict.fromkeys(config.columns.asr, row["asr"])
        for index, row in enumerate(generate_utterances())
        for language in languages
    ]
    space = load_spec(spec_name, [f"data.path={write_jsonl(tmp_path / 'd.jsonl', rows)}"]).space
    assert space.get_default_sample() == {name: space.defaults[name] for name in space.searched}


def test_invalid_spec_is_rejected_before_torch_or_ray_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "slutune", "sweep", "quickstart"]
    result = subprocess.run([*command, "--set", "params.gan=no"], capture_output=True, text=True)
    lines = result.stderr.splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines}
    assert result.returncode == 2
    assert [line for line in lines if not line.startswith("import time")] == [lines[-1]]
    assert not imported_modules & {"torch", "ray", "mlflow", "optuna", "transformers"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("params.lambda.high=0.5", r'params.lambda was .*"high": 0.9.* and is now .*"high": 0.5'),
        ("params.epochs=7", "params.epochs was 6 and is now 7"),
        ("data.path=sample", "data_hash was"),
        ("search.seed=1", "search.seed was 0"),
    ],
)
def test_resuming_with_a_changed_spec_raises_an_error_that_names_the_key(
    create_harness, tiny_spec, override, message
):
    directory = create_harness().directory
    validate_resumable(directory, load_spec(tiny_spec, ["search.trials=99", "resources.workers=2"]))
    with pytest.raises(UserError, match=message):
        validate_resumable(directory, load_spec(tiny_spec, [override]))
