"""The contract of the export readers, and the behavior that is specific to one format."""

import json
import shutil

import pytest

import export_fixtures as fixtures
from data_fixtures import write_files
from slutune.cli.data import resolve_data_argument
from slutune.core.errors import UserError
from slutune.data import limits
from slutune.data.config import DataConfig
from slutune.data.dataset import prepare_dataset, read_dataset, read_raw_tables
from slutune.data.readers.exports.entry import Entry
from slutune.data.readers.exports.registry import EXPORT_READERS
from slutune.data.table import get_slots

EXPECTED_ROWS = [
    ("GetTide", "when is high tide in tromsø", [("harbour", "tromsø")]),
    ("dim_lights", "back porch darker please", [("area", "back porch")]),
    (
        "dim_lights",
        "dim the 💡 in the café to ten percent",
        [("room", "café"), ("level", "ten percent")],
    ),
    ("dim_lights", "it's too bright", []),
    ("yes", "go ahead do it", []),
    ("yes", "no", []),
]
each_format = pytest.mark.parametrize("build_files", fixtures.EXPORT_BUILDERS)


def write_export(directory, files):
    """Return the path of the only file, or else of the directory. A non-string value is JSON."""
    files = {
        name: content if isinstance(content, str | bytes) else json.dumps(content)
        for name, content in files.items()
    }
    write_files(directory, files)
    return directory / next(iter(files)) if len(files) == 1 else directory


def read_rows(path):
    table = read_dataset(str(path))
    columns = table["intent"].to_pylist(), table["text"].to_pylist(), get_slots(table)
    return sorted(zip(*columns, strict=True))


@pytest.fixture
def read_export(tmp_path):
    """A function that writes files, and returns the reader's rows and its joined warnings."""

    def write_and_read(files, *column_names):
        [table] = read_raw_tables(DataConfig(path=str(write_export(tmp_path, files))))
        columns = {name: table.columns.get(name, [None] * len(table)) for name in column_names}
        if "slots" in columns:
            columns["slots"] = [
                cell and {slot["type"]: slot["value"] for slot in cell} for cell in columns["slots"]
            ]
        return list(zip(*columns.values(), strict=True)), "\n".join(table.warnings)

    return write_and_read


@each_format
def test_export_is_read_from_a_path_or_a_zip_archive_by_one_reader(tmp_path, build_files):
    path = write_export(tmp_path / "top" / "export", build_files(fixtures.EXAMPLES))
    entry = Entry(path, "utf-8", path.suffix)
    assert sum(reader.matches_source(entry) for reader in EXPORT_READERS) == 1
    assert read_rows(path) == EXPECTED_ROWS
    archive_path = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "top")
    assert read_rows(archive_path) == EXPECTED_ROWS


@each_format
def test_export_saved_on_windows_has_the_same_rows(tmp_path, build_files):
    files = build_files(fixtures.EXAMPLES)
    files = {name: "\ufeff" + text.replace("\n", "\r\n") for name, text in files.items()}
    assert read_rows(write_export(tmp_path, files)) == EXPECTED_ROWS


@each_format
def test_utterance_above_the_length_limit_is_rejected_with_its_file(tmp_path, build_files):
    files = build_files([*fixtures.EXAMPLES, ("yes", ["long " * 2001])])
    with pytest.raises(UserError, match=r"\.(json|ya?ml|md)\b.*but the limit is 10,000"):
        read_dataset(str(write_export(tmp_path, files)))


@pytest.mark.parametrize(
    "build_files", [f for f in fixtures.EXPORT_BUILDERS if f is not fixtures.build_rasa_markdown]
)
def test_file_with_a_syntax_error_is_rejected_and_not_skipped(tmp_path, build_files):
    files = build_files(fixtures.EXAMPLES)
    name = next(name for name, text in files.items() if "bright" in text)
    files[name] += '\n"]' if name.endswith("ml") else ""
    files[name] = files[name].replace('"text":', '"text"::').replace('"name":', '"name"::')
    with pytest.raises(UserError, match=r"line \d+: .*not valid (JSON|YAML)"):
        read_dataset(str(write_export(tmp_path, files)))


def test_rasa_yaml_reports_the_blocks_and_attributes_that_are_not_used(read_export):
    text = """
nlu:
- intent: on
  metadata: &shared {channel: phone}
  examples:
  - text: |
      from [Oslo]{"entity": "city", "role": "origin"}
    metadata: *shared
  - "007"
- intent: off
  examples: |
    - to [NYC](city:new york)
    # - disabled
    stray
- intent: unused
- synonym: oslo
  examples: "- christiania"
- regex: code
stories: [{story: a}]
"""
    rows, warnings = read_export({"nlu.yml": text}, "intent", "text", "slots")
    assert rows == [
        ("on", "from Oslo", {"city": "Oslo"}),
        ("on", "007", []),
        ("off", "to NYC", {"city": "NYC"}),
    ]
    assert (
        "stories (1), roles (1), synonyms (2), lines that do not start with '-' (1), "
        "regex features (1)." in warnings
    )
    assert "intents without examples: unused." in warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nlu:\n- intent: a\n  examples: |\n    - a\n    - [b]{entity}\n", "line 5: write each"),
        ("nlu:\n- intent: a\n  examples: >\n    - a\n    - b\n", r"line 2: .*'examples: \|'"),
        ("nlu:\n- intent: a\n  example: |\n    - a\n", "line 3: the key 'example' is not known"),
        ("nlu:\n- intent: a\n  examples: '- a'\n  intent: b\n", "line 4: the key 'intent' occurs"),
        ("nlu:\n- intnet: a\n  examples: '- a'\n", "line 2: an item of nlu must name an intent"),
        ("nlu:\n  intent: a\n", "nlu must be a list"),
        ("nlu:\n\t- intent: a\n", "line 2: this is not valid YAML"),
        ("nlu: []\n", "has no examples"),
        ("stories: []\n", "must have Rasa's top-level key 'nlu'"),
        ("nlu: &a [*a]\n", r"the alias \*a has no complete anchor"),
        ("nlu: " + "[" * 60, "the limit is 50 nesting levels"),
        (
            "a0: &a0 x\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
            + "nlu: *a60\n",
            "aliases expand the file to over 10 times its size",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_rasa_yaml_is_rejected(read_content, text, message):
    with pytest.raises(UserError, match=message):
        read_content(text, "nlu.yml")


def test_rasa_examples_may_be_a_quoted_string_as_pyyaml_writes_them(read_export):
    text = 'nlu:\n- intent: a\n  examples: "- one - two\\n- three\\n"\n'
    assert read_export({"nlu.yml": text}, "text")[0] == [("one - two",), ("three",)]


def test_yaml_tag_constructs_no_object(read_export):
    text = "nlu:\n- intent: !!python/name:builtins.len a\n  examples: '- b'\n"
    assert read_export({"nlu.yml": text}, "intent", "text")[0] == [("a", "b")]


@pytest.mark.parametrize(
    ("names", "expected_partitions"),
    [
        (["test_data.yml", "training_data.yml"], [("test", None), ("train", None)]),
        (["nlu.yml", "test/nlu.yml"], [("train", None), ("test", None)]),
        (["bot_test.yml", "bot_train.yml"], [("test", None), ("train", None)]),
        (["greet.yml", "hi.yml", "no.yml", "test_drive.yml"], [(None, None)] * 4),
        (["de/nlu.yml", "en/nlu.yml"], [(None, "de"), (None, "en")]),
    ],
)
def test_rasa_file_names_give_splits_and_languages(read_export, names, expected_partitions):
    files = dict.fromkeys(names, "nlu:\n- {intent: a, examples: '- b'}\n")
    assert read_export(files, "split", "language")[0] == expected_partitions


def test_train_table_and_format_1_sweep_take_precedence_over_an_export(tmp_path):
    files = fixtures.build_rasa_yaml(fixtures.EXAMPLES) | {"calls.csv": "text,intent\na,b\n"}
    config = DataConfig(path=str(write_files(tmp_path, files)))
    assert len(read_dataset(config)) == len(EXPECTED_ROWS)
    assert len(read_dataset(config.to_format_1())) == 1
    (tmp_path / "calls.csv").rename(tmp_path / "train.csv")
    assert len(read_dataset(config)) == 1


def test_yaml_data_argument_is_distinguished_from_a_spec(tmp_path):
    files = fixtures.build_rasa_yaml(fixtures.EXAMPLES) | fixtures.build_snips_yaml([("a", ["b"])])
    write_files(tmp_path, files | {"spec.yml": "name: a\nmethod: moe-slu\ndata: {path: nlu.yml}\n"})
    assert [resolve_data_argument(str(tmp_path / name)).spec for name in files] == [None, None]
    assert resolve_data_argument(str(tmp_path / "spec.yml")).spec.name == "a"


def test_dialogflow_reads_languages_templates_and_negative_examples(read_export):
    segments = [{"text": "um ", "meta": "@sys.ignore"}, {"text": "rot", "meta": "@paint"}]
    template = {"isTemplate": True, "data": [{"text": "in @paint:shade"}]}
    files = {
        "agent.json": {"language": "en"},
        "entities/paint.json": {"name": "paint"},
        "entities/paint_entries_de.json": [{"value": "R", "synonyms": ["rot"]}],
        "entities/paint_entries_pt-br.json": [{"value": "R", "synonyms": ["rubro", "@a:b"]}],
        "intents/Fallback.json": {"name": "Fallback", "fallbackIntent": True},
        "intents/Fallback_usersays_de.json": [{"data": [{"text": "was"}]}],
        "intents/a_b.json": {"name": "a/b"},
        "intents/a_b_usersays_de.json": [{"data": segments}],
        "intents/a_b_usersays_pt-br.json": [template],
    }
    assert read_export(files, "intent", "text", "slots", "language")[0] == [
        ("out_of_scope", "was", [], "de"),
        ("a/b", "um rot", {"paint": "rot"}, "de"),
        ("a/b", "in rubro", {"shade": "rubro"}, "pt-br"),
    ]


def test_dialogflow_cx_is_rejected_by_name(read_export):
    with pytest.raises(UserError, match="Dialogflow CX"):
        read_export({"agent.json": {}, "intents/a/trainingPhrases/en.json": {}})


def build_luis_file(entities, version="7.0.0"):
    utterances = [
        {"text": "two teas", "intent": "order", "entities": entities},
        {"text": "what", "intent": "None", "entities": None},
    ]
    return {"a.json": {"luis_schema_version": version, "utterances": utterances, "patterns": [{}]}}


def test_luis_uses_the_innermost_entities(read_export):
    children = [
        {"entity": "item", "startPos": 4, "endPos": 7, "role": "drink"},
        {"entity": "count", "startPos": 0, "endPos": 2},
    ]
    files = build_luis_file([{"entity": "order", "startPos": 0, "endPos": 7, "children": children}])
    rows, warnings = read_export(files, "intent", "slots")
    assert rows == [("order", {"count": "two", "item": "teas"}), ("out_of_scope", [])]
    assert "patterns (1), roles (1), entities that contain or overlap another (1)" in warnings


def test_luis_version_1_token_offsets_are_not_read_as_characters(read_export):
    files = build_luis_file([{"entity": "item", "startPos": 1, "endPos": 1}], "1.3.0")
    rows, warnings = read_export(files, "slots")
    assert rows == [(None,), (None,)]
    assert "entities of schema version 1 (1)" in warnings


def test_offset_inside_a_word_is_used_only_if_the_value_confirms_it(read_export):
    examples = [
        {"text": text, "entities": [{"entity": "item", "start": 2, "end": 5, "value": value}]}
        for text, value in [("2 teas", "tea"), ("12 teas", "tea"), ("我要乌龙茶吧", "oolong")]
    ]
    files = {"a.json": {"rasa_nlu_data": {"common_examples": examples}}}
    rows, warnings = read_export(files, "slots")
    assert rows == [({"item": "tea"},), (None,), ({"item": "乌龙茶"},)]
    assert "the slots of 1 example are not used" in warnings


@pytest.mark.parametrize(
    ("entity", "message"),
    [
        ({"entity": "a", "startPos": 4, "endPos": 8}, r"utterances\[0\]: .* not a part of 'two"),
        ({"entity": "a", "startPos": 4}, r"utterances\[0\].entities\[0\].endPos is invalid"),
    ],
)
def test_invalid_entity_is_rejected_with_its_position(read_export, entity, message):
    with pytest.raises(UserError, match=message):
        read_export(build_luis_file([entity]))


def test_clu_reads_each_utterances_split_and_language(tmp_path):
    utterances = [
        {"text": "a", "intent": "x", "dataset": "Test", "language": "de-de"},
        {"text": "b", "intent": "x"},
    ]
    document = {"metadata": {"language": "en-us"}, "assets": {"utterances": utterances}}
    table = read_dataset(str(write_export(tmp_path, {"a.json": document})))
    assert table.select(["split", "language"]).to_pydict() == {
        "split": ["test", "train"],
        "language": ["de-DE", "en-US"],
    }


def test_watson_action_skill_uses_titles_entity_references_and_counterexamples(read_export):
    examples = [{"text": text} for text in ("buy @fruit", "buy @fruit:(blood orange)", "a@fruit")]
    values = [{"value": "fig"}, {"value": "code", "type": "patterns"}]
    workspace = {
        "intents": [{"intent": "action_1_intent_2", "examples": examples}],
        "actions": [{"title": "Buy", "condition": {"intent": "action_1_intent_2"}}],
        "entities": [{"entity": "fruit", "values": values}],
        "counterexamples": [{"text": "sing"}],
    }
    assert read_export({"a.json": {"workspace": workspace}}, "intent", "text", "slots")[0] == [
        ("Buy", "buy fig", {"fruit": "fig"}),
        ("Buy", "buy blood orange", {"fruit": "blood orange"}),
        ("Buy", "a@fruit", None),
        ("out_of_scope", "sing", None),
    ]


def test_snips_yaml_fills_a_slot_from_entities_and_other_utterances(read_export):
    files = {
        "city.yaml": "type: entity\nname: city\nvalues: [[Rome, Roma]]\n",
        "fly.yaml": "type: intent\nname: fly\nutterances:\n- to [goal:city](Bonn)\n- via [goal]\n",
    }
    rows, _ = read_export(files, "text", "slots")
    assert dict(rows) == {
        text: {"goal": text.split()[1]} for text in ("to Bonn", "via Bonn", "via Roma", "via Rome")
    }


def build_alexa_file(samples, values=(), slot_type="City", name="en-US.json"):
    slots = [{"name": slot, "type": slot_type} for slot in ("fromCity", "toCity")]
    intents = [{"name": "fly", "samples": samples, "slots": slots}, {"name": "AMAZON.HelpIntent"}]
    types = [{"name": "City", "values": [{"name": {"value": value}} for value in values]}]
    return {name: {"interactionModel": {"languageModel": {"intents": intents, "types": types}}}}


def test_template_gives_at_most_ten_rows_with_distinct_values(read_export):
    files = build_alexa_file(["from {fromCity} to {toCity}"], [f"c{n}" for n in range(500)])
    rows, warnings = read_export(files, "text", "slots", "id")
    assert len({text for text, _, _ in rows}) == len(rows) == 10
    for text, slots, template_id in rows:
        assert text == "from {fromCity} to {toCity}".format(**slots)
        assert slots["fromCity"] != slots["toCity"]
        assert template_id == rows[0][2]
    assert "filled 1 template with slot values, which gives 10 rows" in warnings
    assert "intents without examples: AMAZON.HelpIntent" in warnings


def test_rows_of_a_template_share_a_split_and_do_not_depend_on_other_templates(tmp_path):
    def read_table(template_numbers):
        samples = [f"route{number} {{toCity}}" for number in template_numbers]
        path = write_export(tmp_path, build_alexa_file(samples, [f"c{n}" for n in range(30)]))
        return prepare_dataset(DataConfig(path=str(path))).select(["text", "split"]).to_pydict()

    table = read_table(range(40))
    splits = {(text.split()[0], split) for text, split in zip(*table.values(), strict=True)}
    assert len(splits) == 40
    assert {split for _, split in splits} == {"train", "dev", "test"}
    assert set(read_table(range(39, 19, -1))["text"]) < set(table["text"])


def test_built_in_type_uses_sample_values_of_the_language(read_export):
    files = build_alexa_file(["to {toCity}"], slot_type="AMAZON.US_CITY")
    rows, warnings = read_export(files, "text", "slots")
    assert ("to boston", {"toCity": "boston"}) in rows
    assert "no values for AMAZON.US_CITY, so slutune's sample values are used" in warnings
    files = build_alexa_file(["nach {toCity}", "{toCity}"], (), "AMAZON.City", "de-DE.json")
    rows, warnings = read_export(files, "text", "slots", "language")
    assert rows == [("nach to City", None, "de-DE")]
    assert "there are no values for AMAZON.City" in warnings
    assert "templates that are only slots without values (1)" in warnings


def test_lex_locale_export_uses_synonyms_and_the_fallback_intent(read_export):
    value = {"sampleValue": {"value": "tea"}, "synonyms": [{"value": "chai"}]}
    fallback = {"name": "Other", "parentIntentSignature": "AMAZON.FallbackIntent"}
    files = {
        "BotLocale.json": {},
        "Intents/Other/Intent.json": fallback | {"sampleUtterances": [{"utterance": "sing"}]},
        "Intents/a/Intent.json": {"name": "a", "sampleUtterances": [{"utterance": "one {item}"}]},
        "Intents/a/Slots/item/Slot.json": {"name": "item", "slotTypeName": "Drink"},
        "SlotTypes/Drink/SlotType.json": {"name": "Drink ", "slotTypeValues": [value]},
    }
    files = {"manifest.json": {}} | {f"en_IN/{name}": content for name, content in files.items()}
    assert sorted(read_export(files, "intent", "text", "language")[0]) == [
        ("a", "one chai", "en_IN"),
        ("a", "one tea", "en_IN"),
        ("out_of_scope", "sing", "en_IN"),
    ]


def test_alexa_project_reads_each_locale(read_export):
    files = {"lambda/package.json": {}}
    for locale in ("de-DE", "en-IN"):
        name = f"skill-package/interactionModels/custom/{locale}.json"
        files |= build_alexa_file(["to {Pune|toCity}"], name=name)
    assert read_export(files, "slots", "language")[0] == [
        ({"toCity": "Pune"}, "de-DE"),
        ({"toCity": "Pune"}, "en-IN"),
    ]


def test_text_filled_from_templates_is_limited(read_export, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_CHARACTERS", 1000)
    with pytest.raises(UserError, match="filled templates have over 1,000 characters"):
        read_export(build_alexa_file(["{toCity} " * 100], ["a long city name"]))
