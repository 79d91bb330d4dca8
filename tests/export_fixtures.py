"""Writes one list of examples in each export format. The examples are model-written."""

import json
from collections import defaultdict

# (intent, segments): a segment is plain text, or the (value, type) of a slot.
EXAMPLES = [
    ("dim_lights", ["Dim the 💡 in the ", ("café", "room"), " to ", ("ten percent", "level")]),
    ("dim_lights", [("Back porch", "area"), ' darker, "please"']),
    ("dim_lights", ["It's too bright"]),
    ("yes", ["Go ahead: do it"]),
    ("yes", ["no"]),
    ("GetTide", ["When is high tide in ", ("Tromsø", "harbour"), "?"]),
]


def render_text(segments, format_slot=lambda value, _: value):
    return "".join(part if isinstance(part, str) else format_slot(*part) for part in segments)


def list_slots(segments):
    return [part for part in segments if not isinstance(part, str)]


def list_spans(segments, measure=len):
    """Return the (start, exclusive end, type) of each slot."""
    return [
        (start := measure(render_text(segments[:index])), start + measure(part[0]), part[1])
        for index, part in enumerate(segments)
        if not isinstance(part, str)
    ]


def measure_utf16(text):
    return len(text.encode("utf-16-le")) // 2


def group_by_intent(examples):
    groups = defaultdict(list)
    for intent, segments in examples:
        groups[intent].append(segments)
    return groups.items()


def dump_json(document):
    return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def render_rasa_lines(group, indent):
    lines = (render_text(segments, "[{}]({})".format) for segments in group)
    return "".join(f"{indent}- {line}\n" for line in lines)


def build_rasa_yaml(examples):
    blocks = (
        f"- intent: {intent}\n  examples: |\n{render_rasa_lines(group, '    ')}"
        for intent, group in group_by_intent(examples)
    )
    return {"nlu.yml": 'version: "3.1"\nnlu:\n' + "".join(blocks)}


def build_rasa_project(examples):
    return {
        "domain.yml": "intents: []\n",
        "endpoints.yml": "nlu:\n  url: example\n",
        "tests/test_nlu.yml": "nlu:\n- intent: unread\n  examples: |\n    - unread\n",
        "test_results.csv": "text,intent\nunread,unread\n",
        "data/rules.yml": "rules: []\n",
        **{
            f"data/nlu/{intent}.yml": build_rasa_yaml([(intent, item) for item in group])["nlu.yml"]
            for intent, group in group_by_intent(examples)
        },
    }


def build_rasa_markdown(examples):
    sections = (
        f"## intent:{intent}\n<!-- - a comment -->\n{render_rasa_lines(group, '')}"
        for intent, group in group_by_intent(examples)
    )
    return {"nlu.md": "\n".join(sections) + "\n## lookup:room\n- attic\n"}


def build_rasa_json(examples):
    rows = [
        {
            "text": render_text(segments),
            "intent": intent,
            "entities": [
                {"start": start, "end": end, "entity": name}
                for start, end, name in list_spans(segments)
            ],
        }
        for intent, segments in examples
    ]
    return {"nlu.json": dump_json({"rasa_nlu_data": {"common_examples": rows}})}


def build_segments(segments, type_key, **slot_fields):
    parts = (
        {"text": part}
        if isinstance(part, str)
        else {"text": part[0], type_key: part[1], **slot_fields}
        for part in segments
    )
    return {"data": list(parts)}


def build_dialogflow(examples):
    files = {"agent.json": dump_json({"language": "en"})}
    for index, (intent, group) in enumerate(group_by_intent(examples)):
        phrases = [build_segments(segments, "alias", meta="@sys.any") for segments in group]
        files[f"intents/_{index}.json"] = dump_json({"name": intent})
        files[f"intents/_{index}_usersays_en.json"] = dump_json(phrases)
    return files


def build_legacy_dialogflow(examples):
    return {"agent.json": "{}"} | {
        f"intents/{intent}.json": dump_json(
            {"name": intent, "userSays": [build_segments(segments, "alias") for segments in group]}
        )
        for intent, group in group_by_intent(examples)
    }


def build_luis(examples):
    rows = [
        {
            "text": render_text(segments),
            "intent": intent,
            "entities": [
                {"entity": name, "startPos": start, "endPos": end - 1}
                for start, end, name in list_spans(segments, measure_utf16)
            ],
        }
        for intent, segments in examples
    ]
    return {"app.json": dump_json({"luis_schema_version": "7.0.0", "utterances": rows})}


def build_clu(examples):
    rows = [
        {
            "text": render_text(segments),
            "intent": intent,
            "entities": [
                {"category": name, "offset": start, "length": end - start}
                for start, end, name in list_spans(segments, measure_utf16)
            ],
        }
        for intent, segments in examples
    ]
    document = {"stringIndexType": "Utf16CodeUnit", "assets": {"utterances": rows}}
    return {"project.json": dump_json(document)}


def build_watson(examples):
    def build_example(segments):
        mentions = [{"entity": name, "location": span} for *span, name in list_spans(segments)]
        return {"text": render_text(segments), "mentions": mentions}

    intents = [
        {"intent": intent, "examples": list(map(build_example, group))}
        for intent, group in group_by_intent(examples)
    ]
    return {"skill.json": dump_json({"intents": intents, "entities": [], "language": "en"})}


def build_snips_json(examples):
    intents = {
        intent: {"utterances": [build_segments(item, "slot_name", entity="any") for item in group]}
        for intent, group in group_by_intent(examples)
    }
    return {"dataset.json": dump_json({"language": "en", "intents": intents})}


def build_snips_yaml(examples):
    documents = (
        f"---\ntype: intent\nname: {intent}\nutterances:\n"
        + "".join(
            f"  - {json.dumps(render_text(item, '[{1}:any]({0})'.format), ensure_ascii=False)}\n"
            for item in group
        )
        for intent, group in group_by_intent(examples)
    )
    return {"dataset.yaml": "".join(documents)}


def build_snips_benchmark(examples):
    return {
        f"{intent}/{name}.json": dump_json(document)
        for intent, group in group_by_intent(examples)
        for rows in [[build_segments(segments, "entity") for segments in group]]
        for name, document in [
            (f"train_{intent}_full", {intent: rows}),
            (f"train_{intent}", {intent: rows[:1]}),
            ("metrics", {"f1": 1}),
        ]
    }


def split_templates(examples):
    """Yield each intent with its templates, and the values of each of its slots."""
    for intent, group in group_by_intent(examples):
        templates = [render_text(segments, lambda _, name: f"{{{name}}}") for segments in group]
        values = defaultdict(list)
        for segments in group:
            for value, name in list_slots(segments):
                values[name].append(value)
        yield intent, templates, values


def build_alexa(examples):
    intents, types = [], []
    for intent, templates, values in split_templates(examples):
        slots = [{"name": name, "type": f"{intent}_{name}"} for name in values]
        intents.append({"name": intent, "samples": templates, "slots": slots})
        types += [
            {"name": f"{intent}_{name}", "values": [{"name": {"value": text}} for text in texts]}
            for name, texts in values.items()
        ]
    model = {"languageModel": {"intents": intents, "types": types}}
    return {"en-GB.json": dump_json({"interactionModel": model})}


def build_lex(examples):
    files, locale = {"Manifest.json": "{}"}, "Home/BotLocales/en_GB"
    for intent, templates, values in split_templates(examples):
        utterances = [{"utterance": template} for template in templates]
        files[f"{locale}/Intents/{intent}/Intent.json"] = dump_json(
            {"name": intent, "parentIntentSignature": None, "sampleUtterances": utterances}
        )
        for name, texts in values.items():
            type_name = f"{intent}_{name}"
            entries = [{"sampleValue": {"value": text}, "synonyms": None} for text in texts]
            files[f"{locale}/Intents/{intent}/Slots/{name}/Slot.json"] = dump_json(
                {"name": name, "slotTypeName": type_name}
            )
            files[f"{locale}/SlotTypes/{type_name}/SlotType.json"] = dump_json(
                {"name": type_name, "slotTypeValues": entries}
            )
    return files


EXPORT_BUILDERS = [
    *(build_rasa_yaml, build_rasa_project, build_rasa_markdown, build_rasa_json),
    *(build_dialogflow, build_legacy_dialogflow, build_luis, build_clu, build_watson),
    *(build_snips_json, build_snips_yaml, build_snips_benchmark, build_alexa, build_lex),
]
