"""Error messages for invalid files, and warnings for suspicious ones."""

import zipfile

import pytest

from slutune.core.errors import UserError
from slutune.data import limits
from slutune.data.dataset import read_dataset
from slutune.data.table import get_metadata


def test_all_row_errors_are_reported_with_their_line_numbers(read_content):
    content = (
        'Calls\ntext,intent,split,slots\n"two\nlines",a,train,\n\n'
        "one, two,a,train,\n,a,train,\nfine,a,tset,\nfine,a,dev,[time six]\n"
        'text,intent,split,slots\n"open,a,train,\nfine,a,dev,\n'
    )
    with pytest.raises(UserError) as exception_info:
        read_content(content)
    expected_prefixes = [
        "line 6: the header has 4 fields, but this row has 5",
        "line 7: the row has neither text nor an ASR hypothesis",
        "line 8: 'tset' is not a split. Did you mean 'test'?",
        "line 9: write each slot as [type : value]",
        "line 10: this repeats the header",
        "line 11: a quote opens a field",
    ]
    messages = [line.partition("a.csv, ")[2] for line in str(exception_info.value).splitlines()]
    pairs = zip(messages, expected_prefixes, strict=True)
    assert [message[: len(prefix)] for message, prefix in pairs] == expected_prefixes


def test_errors_beyond_the_report_limit_are_only_counted(read_content):
    with pytest.raises(UserError, match=r"line 41: .*\nAnd 480 more\.$"):
        read_content("text,split\n" + "\na,never\n" * 500)


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("query;category\nhi;text\n", {}, "columns: query, category. .* data.columns.text"),
        ("hello,greet\nbye,leave\n", {}, "add a header"),
        ("text,sentence\na,b\n", {}, "could be the text: text, sentence"),
        ("text,intent,label\na,b,c\n", {}, "could be the intent: intent, label"),
        ("text,Text \na,b\n", {}, "two columns named 'text'"),
        ("text,goal\na,b\n", {"intent": "gaol"}, "no such column. Did you mean 'goal'"),
        ("text,asr\na,b\n", {"asr": "unknown"}, "data.columns.asr is 'unknown'"),
        ("text,tags\na,urgent\n", {}, "neither BIO tags nor .* data.columns.slots to none"),
        (
            "text,intent\na,\"['a', 'b']\"\n",
            {},
            "line 2: 'intent' must be one string, not the list",
        ),
        ("text,tags\na,['O']\nb,['O'\n", {}, r"^[^\n]*line 3: write each tag as[^\n]*$"),
        ("text,slots\na,[{'a': {(): 1}}]\n", {}, "must be a JSON list of objects"),
        ("text,tags\na b,O\n", {}, "2 words but 1 tag. "),
        ("text,tags\na,O\na,X-time\n", {}, "line 3: write each tag as"),
        ("scenario,action,text\na,,b\n", {}, "only one of scenario and action"),
        ("text" + ",x" * 1000, {}, "over 1,000 columns"),
        ("\ufefftext,intent\na,b\n" * 2, {}, "line 3: this repeats the header"),
        ("text,intent\n", {}, "contains no utterances"),
        ("", {}, "contains no utterances"),
        ("text\n" + "a" * 10_001, {}, "line 2: .* 10,001 characters, but the limit is 10,000"),
        ("text,label\n" + "".join(f"a,{index}\n" for index in range(5001)), {}, "5,001 intents"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_file_is_rejected_with_the_reason(read_content, content, columns, message):
    with pytest.raises(UserError, match=message):
        read_content(content, columns=columns)


@pytest.mark.parametrize("file_name", ["a.zip", "a.xlsx"])
def test_a_zip_bomb_is_rejected_before_decompression(tmp_path, monkeypatch, file_name):
    monkeypatch.setattr(limits, "COMPRESSION_RATIO_THRESHOLD_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / file_name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", "a" * 1_000_000)
    with pytest.raises(UserError, match="would decompress to 1,000,000 bytes"):
        read_dataset(str(tmp_path / file_name))


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        ('"text","intent"\n"a","x"\n"b",NA\n"c",NA\n', "line 3 and 1 more: 'intent' is NA"),
        ("text,intent\nat [time : six],x\n", "set data.columns.slots to text"),
        ("query,goal\nhi,greet\nwhisper,label\nbye,leave\n", "rows above it are not read"),
        ("text,intent\na,Alarm\nb,alarm.\n", "different classes: Alarm, alarm."),
    ],
)
def test_suspicious_input_produces_one_warning(read_content, content, expected_text):
    [warning] = get_metadata(read_content(content)).warnings
    assert expected_text in warning
