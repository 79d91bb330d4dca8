"""Parsing of one N-best value. The responses follow each service's API reference."""

from math import log

import pytest

from slutune.text.nbest import MAX_HYPOTHESES, parse_nbest


def build_google_result(*alternatives, **fields):
    keys = ("transcript", "confidence")
    return {"alternatives": [dict(zip(keys, item, strict=False)) for item in alternatives]} | fields


def build_azure_item(text, confidence):
    return {"Confidence": confidence, "Lexical": text.lower(), "ITN": "", "Display": text}


AMAZON_BATCH = {
    "jobName": "job",
    "results": {
        "transcripts": [{"transcript": "Dim it. Thanks."}],
        "items": [{"alternatives": [{"confidence": "1.0", "content": "Dim"}]}],
        "segments": [
            {"alternatives": [{"transcript": "Dim it.", "items": []}, {"transcript": "Jim it."}]},
            {"alternatives": [{"transcript": "Thanks.", "items": []}]},
        ],
    },
}
AMAZON_STREAM = {
    "Transcript": {
        "Results": [
            {"IsPartial": True, "Alternatives": [{"Transcript": "Dim"}]},
            {"IsPartial": False, "Alternatives": [{"Transcript": "Dim it."}]},
        ]
    }
}
GOOGLE_STREAM_RESULTS = [
    build_google_result(["a"], stability=0.9),
    build_google_result(["a b"], isFinal=True),
]
AZURE_ITEMS = [build_azure_item("A.", 0.5), build_azure_item("B.", 0.6)]
WHISPER_SEGMENTS = [{"start": 0, "end": 1.5, "text": " a"}, {"start": 1.5, "end": 2, "text": " b"}]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a", [("a", None)]),
        (["b", "a"], [("b", None), ("a", None)]),
        ([{"hyp": "a", "score": -3}, {"hyp": "b", "score": -1}], [("b", -1), ("a", -3)]),
        ([{"text": "a", "score": 0}, {"text": "b", "score": -1}], [("a", 0), ("b", -1)]),
        ([["a", 0.75], ["b", "0,25"]], [("a", log(0.75)), ("b", log(0.25))]),
        ([["a", "−1.5"], ["b", "-2"]], [("a", -1.5), ("b", -2)]),
        ([["a", 210.5], ["b", 213]], [("a", -210.5), ("b", -213)]),
        ([["a", 213], ["b", 210.5]], [("a", 213), ("b", 210.5)]),
        ([{"text": "a", "score": -1}, "b"], [("a", None), ("b", None)]),
        ({"hypotheses": [["a", -2], ["b", -1]]}, [("b", -1), ("a", -2)]),
        ({"results": [build_google_result(["a", 0.9], ["b", 0])]}, [("a", None), ("b", None)]),
        (
            {
                "response": {
                    "results": [
                        build_google_result(["a", 0.5], ["b", 0.25]),
                        build_google_result([" c", 1]),
                    ]
                }
            },
            [("a c", log(0.5)), ("b c", log(0.25))],
        ),
        ([build_google_result(["a"]), build_google_result(["b"])], [("a b", None)]),
        (AMAZON_BATCH, [("Dim it. Thanks.", None), ("Jim it. Thanks.", None)]),
        ({"results": {"transcripts": [{"transcript": "a"}], "items": []}}, [("a", None)]),
        (AMAZON_STREAM, [("Dim it.", None)]),
        ({"DisplayText": "A.", "NBest": AZURE_ITEMS}, [("A.", log(0.5)), ("B.", log(0.6))]),
        (AZURE_ITEMS, [("A.", log(0.5)), ("B.", log(0.6))]),
        ({"RecognitionStatus": "Success", "DisplayText": "A."}, [("A.", None)]),
        ({"recognizedPhrases": [{"channel": 0, "nBest": AZURE_ITEMS[:1]}]}, [("A.", log(0.5))]),
        ({"text": " a b", "segments": WHISPER_SEGMENTS, "language": "en"}, [(" a b", None)]),
        (WHISPER_SEGMENTS, [("a b", None)]),
        ({"result": {"language": "en"}, "transcription": WHISPER_SEGMENTS}, [("a b", None)]),
        *(
            ([{"text": "a"} | first_times, {"text": "b"} | second_times], [("a b", None)])
            for first_times, second_times in [
                ({"start": 0, "end": 1.52}, {"start": 1.5, "end": 2}),
                ({"start_time": "0.0", "end_time": "1.0"}, {"start_time": "1.0", "end_time": "2"}),
                ({"offsets": {"from": 0, "to": 900}}, {"offsets": {"from": 900, "to": 1800}}),
                ({"Offset": 500, "Duration": 900}, {"Offset": 1500, "Duration": 900}),
                ({"timestamp": [0, 1]}, {"timestamp": [1, None]}),
                ({"RecognitionStatus": "Success"}, {"RecognitionStatus": "Success"}),
            ]
        ),
        (
            [{"text": "a", "start": 0, "end": 2}, {"text": "b", "start": 0.1, "end": 2.1}],
            [("a", None), ("b", None)],
        ),
        ({"results": GOOGLE_STREAM_RESULTS}, [("a b", None)]),
        ([{"results": [result]} for result in GOOGLE_STREAM_RESULTS], [("a b", None)]),
        (
            {
                "results": [
                    build_google_result(["a"], channelTag=1),
                    {"alternatives": [{"words": [{"word": "a", "speakerTag": 1}]}]},
                ]
            },
            [("a", None)],
        ),
        ({"transcript": "a", "alternatives": []}, [("a", None)]),
        ({"combinedRecognizedPhrases": [{"channel": 0, "display": "A."}]}, [("A.", None)]),
        (
            {"transcriptions": [{"transcription": "a", "transcriptionConfidence": {"score": 0.5}}]},
            [("a", log(0.5))],
        ),
        *(
            (silence, [("", None)])
            for silence in [
                [],
                {"alternatives": []},
                [{"results": []}],
                {"totalBilledTime": "1s"},
                {"results": [{"alternatives": [{}]}]},
                {"RecognitionStatus": "NoMatch", "Offset": 0},
            ]
        ),
    ],
)
def test_value_is_parsed_best_first_with_log_scores(value, expected):
    assert parse_nbest(value) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "must be a string"),
        ([{"name": "a"}], "a hypothesis must be a string or an object"),
        ([{"text": "a", "score": "high"}], "not a finite number"),
        ([{"text": "a", "score": float("inf")}], "not a finite number"),
        ({"RecognitionStatus": "Error"}, "contains no transcript"),
        (["a"] * (MAX_HYPOTHESES + 1), "the limit is 1,000"),
        ({"results": [build_google_result(["a"], channelTag=n) for n in (1, 2)]}, "channels"),
        ({"Results": [build_google_result(["a"], ChannelId=n) for n in "01"]}, "channels"),
        (
            {"results": AMAZON_BATCH["results"] | {"channel_labels": {"channels": [{}, {}]}}},
            "channels",
        ),
    ],
)
def test_invalid_value_is_rejected(value, message):
    with pytest.raises(ValueError, match=message):
        parse_nbest(value)
