"""Text normalization and the word error rate."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slutune.data.dataset import read_dataset
from slutune.data.normalization import normalize_array
from slutune.data.table import get_slots
from slutune.inference.manifest import Manifest
from slutune.text.error_rate import compute_wer
from slutune.text.normalization import normalize_text
from tiny import write_jsonl


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What is a fear of jealousy ?", "what is a fear of jealousy"),
        ("  Turn OFF the lights,please!\t", "turn off the lights please"),
        ("What 's Bob ’s name, and why do n't I know?", "what's bob's name and why don't i know"),
        ("He said `` hi '' to 'Ann'", "he said hi to ann"),
        (
            "Wake me at 7:30. It's -5, 20% off, well-known",
            "wake me at 7:30 it's -5 20% off well known",
        ),
        ("मुझे सुबह उठाओ।", "मुझे सुबह उठाओ"),
        ("ನನ್ನನ್ನು ಎಬ್ಬಿಸು!", "ನನ್ನನ್ನು ಎಬ್ಬಿಸು"),
        ("می\u200cخواهم؟", "می\u200cخواهم"),
        ("Cafe\u0301\u00a0ＡＢＣ\u200b", "café abc"),
        ("İstanbul Straße ΟΔΟΣ", "istanbul straße οδος"),
        ("「起こして」。", "起こして"),
        ("?!", ""),
    ],
)
def test_normalize_text_folds_case_and_strips_punctuation(text, expected):
    assert normalize_text(text) == expected


@pytest.mark.parametrize(
    ("text", "expected", "format_1_result"),
    [
        ("Add .5, or -.25", "add .5 or -.25", "add 5 or 25"),
        ("1½ or ¾", "1 1/2 or 3/4", "11⁄2 or 3⁄4"),
        ("2¹⁄₃", "2 1/3", "21⁄3"),
        ("-$5, −3, –4", "-$5 -3 -4", "$5 −3 4"),
        ("3–4, 3 – 4, $5-$10, 5pm-7pm", "3-4 3-4 $5-$10 5pm-7pm", "3 4 3 4 $5 $10 5pm 7pm"),
        ("10², 10⁻³, 5 m², 1e-5", "10^2 10^-3 5 m^2 1e-5", "102 10−3 5 m2 1e 5"),
        ("5 - 3 * 2 / 4", "5 - 3 × 2 / 4", "5 3 2 4"),
        ("No.5... 6, wait...7 covid-19", "no 5 6 wait 7 covid 19", "no 5 6 wait 7 covid 19"),
        ("[Music] go <unk>", "go", "music go <unk>"),
    ],
)
def test_normalize_text_preserves_quantities_and_spoken_1_is_unchanged(
    text, expected, format_1_result
):
    assert normalize_text(text) == expected
    assert normalize_text(text, "spoken-1") == format_1_result


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1e-5", "1e-5"), ("-2.5E-3", "-2.5e-3"), ("3-4, 5 - 3, 6 / 2", "3 4 5 3 6 2")],
)
def test_format_1_model_input_keeps_exponent_signs_and_removes_infix_operators(text, expected):
    manifest = Manifest.model_construct(format=1, normalisation="spoken-1")
    assert manifest.preprocess_text(text) == expected


NON_SPEECH_TAGS = [
    *("[Music]", "[BLANK_AUDIO]", "[ Silence ]", "[vocalized-noise]", "[baby cries]", "[Musik]"),
    *("[Sound of rain]", "[sound of laughter]"),
    *("[inaudible 00:01:02]", "(applause)", "(door closes)", "(upbeat music)", "（拍手）"),
    *("<unk>", "<SPOKEN_NOISE>", "</s>", "<|nospeech|>", "{breath}", "++noise++", "*coughs*"),
    *("%HESITATION", "♪ ♪", ">>", "[noise][laughter]"),
]


@pytest.mark.parametrize("tag", NON_SPEECH_TAGS)
def test_normalize_text_removes_non_speech_tags(tag):
    assert normalize_text(tag) == ""
    assert normalize_text(f"{tag} Lights {tag} on") == "lights on"


@pytest.mark.parametrize(
    "text",
    [
        *("[explosion] (eerie orchestral music).", "[baby]", "(thunder)", "(wind howling)"),
        *("(water running)", "(baby cries)", "(phone vibrating)", "(speaks in foreign language)"),
    ],
)
def test_sound_description_is_removed_if_the_text_has_no_other_word(text):
    assert normalize_text(text) == ""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("music", "music"),
        ("Play Help (live)", "play help live"),
        ("(call Ann)", "call ann"),
        ("(stop running)", "stop running"),
        ("(water plants)", "water plants"),
        ("play [The Sound of Silence]", "play the sound of silence"),
        ("play [Sound of Silence]", "play sound of silence"),
        ("play (Sound Of Music)", "play sound of music"),
        ("lock the [door]", "lock the door"),
        ("play [Thunder]", "play thunder"),
        ("play something (not rock music)", "play something not rock music"),
        ("feed him (the dog) *now*", "feed him the dog now"),
        ("call [Ann] or <name>", "call ann or <name>"),
        ("play [type : music]", "play type music"),
        ("play [music](type)", "play music type"),
    ],
)
def test_normalize_text_keeps_bracketed_words(text, expected):
    assert normalize_text(text) == expected


@settings(derandomize=True, max_examples=500, database=None, deadline=None)
@given(st.text(st.characters(codec="utf-8") | st.sampled_from(" 's-.1nt,\u0301")))
def test_normalize_text_is_idempotent(text):
    assert normalize_text(normalize_text(text)) == normalize_text(text)


FRAGMENTS = [*" \t'’-.,!?:1aΣİ\u0301\u200b\u00a0¨", " ", "'s", "N'T", "What", "7", "re"]
FRAGMENTS += [*"[]()*–−/$½²♪ ", "[noise]", "(door closes)", "<unk>", " - ", "3 ", " 4", "pm"]


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(st.lists(st.none() | st.text() | st.lists(st.sampled_from(FRAGMENTS)).map("".join)))
def test_normalize_array_matches_normalize_text(texts):
    for version in ("spoken-1", "spoken-2"):
        expected = [text and normalize_text(text, version) for text in texts]
        assert normalize_array(pa.array(texts, pa.string()), version).to_pylist() == expected


def test_tags_are_removed_from_training_data_and_annotations_stay_aligned(tmp_path):
    rows = [
        {"text": "[noise] wake me at .5", "slots": "[noise] wake me at [time : .5]"},
        {"text": "call <unk> Ann", "asr": "[Music]", "pos": "VB SYM NNP"},
        {"text": "in 3-4 days", "pos": "IN CD CD NNS"},
    ]
    table = read_dataset(str(write_jsonl(tmp_path / "inline.jsonl", rows)))
    assert table["text"].to_pylist() == ["wake me at .5", "call ann", "in 3-4 days"]
    assert table["asr"].to_pylist() == [None, "", None]
    assert table["tags"].to_pylist() == [None, ["VB", "NNP"], None]
    assert get_slots(table)[0] == [("time", ".5")]
    rows = [{"text": "[noise] call <unk> or Ann", "slots": "O O B-person O B-person"}]
    table = read_dataset(str(write_jsonl(tmp_path / "bio.jsonl", rows)))
    assert get_slots(table) == [[("person", "ann")]]


def test_compute_wer_divides_by_the_total_reference_word_count():
    assert compute_wer([("a b c", "a x c d"), ("e f", "")]) == 4 / 5
    assert compute_wer([]) is None


def test_an_array_of_several_chunks_is_normalized_like_its_texts(monkeypatch):
    monkeypatch.setattr("slutune.data.normalization._CHUNK_ROWS", 2)
    texts = ["Wake me!", None, "", "[Music] GO", "it 's 3 – 4", None, "Call Ann."]
    expected = [text and normalize_text(text) for text in texts]
    assert normalize_array(pa.array(texts)).to_pylist() == expected
