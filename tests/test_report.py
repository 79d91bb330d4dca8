"""Tests `report.html` in a real browser, and the statistics that it shows."""

import json
import random
import shutil
from pathlib import Path

import pytest
from optuna.distributions import (
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from playwright.sync_api import sync_playwright

import tiny
from services import skip_unless_ci
from slutune.report.breakdowns import compute_breakdown
from slutune.report.candidate_charts import compute_training_seconds
from slutune.report.class_scores import compute_intent_scores, compute_slot_type_scores
from slutune.report.importance import compute_importances
from slutune.report.render import write_report
from slutune.results.records import TrialHistory, TrialRecord
from slutune.results.sweep_directory import SweepDirectory
from slutune.storage.paths import StoragePath
from slutune.training.protocol import EpochResult

HTML_INJECTION = '</script><img src=x onerror="document.title=1"><a href="x">{{ 7 * 7 }}</a>'
DISTRIBUTIONS = {
    "lambda": FloatDistribution(0, 0.9),
    "tau": FloatDistribution(0.05, 2, log=True),
    "margin": CategoricalDistribution([0.2, 0.5, 1.0]),
    "unsupervised_weight": FloatDistribution(0.01, 1, log=True),
    "width": IntDistribution(8, 64),
}


@pytest.fixture(scope="module")
def open_report():
    """A function that opens a report offline, and asserts that it logs and requests nothing."""
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        skip_unless_ci("chromium is not on the PATH")
    with sync_playwright() as playwright:
        disable_dns_flag = "--host-resolver-rules=MAP * ~NOTFOUND"
        browser = playwright.chromium.launch(
            executable_path=executable_path, args=[disable_dns_flag]
        )

        def load_page(report_path):
            report_uri = Path(report_path.path).as_uri()
            page, page_events = browser.new_page(offline=True), []
            page.on("pageerror", lambda error: page_events.append(error))
            page.on("console", lambda message: page_events.append(message.text))
            page.on("request", lambda request: page_events.append(request.url))
            page.goto(report_uri)
            page.wait_for_selector("#curves .main-svg")
            assert page_events == [report_uri]
            return page

        yield load_page


def build_history(trial_count, cohort_size=10):
    """Return complete trials whose accuracy equals `lambda`, with one `width` per cohort."""
    rng = random.Random(0)
    trials = []
    for number in range(trial_count):
        cohort = number - number % cohort_size
        params = {
            "lambda": rng.uniform(0, 0.9),
            "tau": rng.uniform(0.05, 2),
            "margin": rng.choice([0.2, 0.5, 1.0]),
            "unsupervised_weight": rng.uniform(0.01, 1),
            "width": 8 + cohort,
        }
        epochs = (
            EpochResult(1, {}, {"accuracy": params["lambda"] / 2}, 0),
            EpochResult(2, {}, {"accuracy": params["lambda"]}, 0),
        )
        trials.append(
            TrialRecord(
                number=number,
                cohort=cohort,
                seed=0,
                params=params,
                state="complete",
                epochs=epochs,
                best_epoch=epochs[-1],
            )
        )
    distributions = {name: distribution_to_json(value) for name, value in DISTRIBUTIONS.items()}
    return TrialHistory(objective="accuracy", trials=trials, distributions=distributions)


def test_report_renders_every_section_offline_and_escapes_user_text(
    open_report, create_harness, tiny_moe_spec, tmp_path
):
    rows = [
        row
        | {
            "intent": row["intent"] + HTML_INJECTION,
            "text": f"<b> {row['text']}",
            "language": HTML_INJECTION if index % 2 else "en",
        }
        for index, row in enumerate(tiny.generate_utterances())
    ]
    rows[-1]["intent"] = f"only in test{HTML_INJECTION}"
    data_path = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
    harness = create_harness(f"data.path={data_path}", "search.trials=2", spec_path=tiny_moe_spec)
    summary = harness.run_sweep()
    page = open_report(write_report(harness.directory, harness.create_scheduler().study.history))
    assert page.locator("h2").first.inner_text() == "Verdict"
    assert page.locator(".finding").all_inner_texts() == summary.verdict.findings
    assert page.locator("#data p").all_inner_texts() == summary.data.warnings != []
    assert page.locator("section:not(#candidates) h3").all_inner_texts() == [
        *("Best score against time", "History", "Parameter importance", "Parallel coordinates"),
        *("Learning curves", "Accuracy by word error rate", "Accuracy by language"),
        *("Precision and recall by intent", "Precision and recall by slot type"),
        *("Top confusions", "Errors", "Gate weights", "The views' vectors"),
    ]
    assert page.locator("#curves .js-line").count() == page.locator("#parallel .js-line").count()
    assert page.locator("#figure-1 .scatterlayer .point").count() == 30
    assert page.locator("#figure-1 .legendtext").last.text_content().startswith("<b> ")
    assert page.locator("#confusions td").first.inner_text().endswith(HTML_INJECTION)
    assert (page.title(), page.locator("img, a[href]").count()) == ("tiny · slutune", 0)
    assert page.locator("#importance").count() == 0


def test_report_of_an_unfinished_sweep_shows_its_search(open_report, tmp_path):
    directory = SweepDirectory(StoragePath.from_path(tmp_path), "tiny")
    page = open_report(write_report(directory, build_history(trial_count=16)))
    assert "has not finished" in page.locator(".finding").inner_text()
    assert page.locator("#curves .js-line").count() == 16
    assert page.locator("#importance tr").count() == 4


def test_report_ranks_candidates_and_charts_their_latency(open_report, create_harness, tiny_data):
    spec = {"name": "tiny", "method": "linear", "data": {"path": str(tiny_data)}}
    harness = create_harness("search.trials=1", "search.verdict=off", spec_path=spec)

    def describe_model(accuracy, latency_ms):
        return {"dev": {"accuracy": accuracy}, "latency_ms": latency_ms, "size_mb": 2}

    candidates = [
        {"name": "large", "trials": 0, "note": "It exceeds size_mb."},
        {"name": "fast", "trials": 3, **describe_model(0.7, 1)},
        {"name": "slow", "trials": 1, **describe_model(0.6, 9)},
        {"name": HTML_INJECTION, "trials": 2, **describe_model(0.8, 4)},
    ]
    members = [{"candidate": HTML_INJECTION, "weight": 0.75}, {"candidate": "fast", "weight": 0.25}]
    difference = {"difference": 0.02, "low": 0.01, "high": 0.03, "finding": "better"}
    summary = harness.run_sweep().model_dump() | {
        "candidates": [candidate | {"method": "linear"} for candidate in candidates],
        "test": {"accuracy": 0.85},
        "previous_version": {
            **{"version": "3", "sweep": HTML_INJECTION, "rows": 9, "excluded_rows": 1},
            **{"previous_test": {}, "test": {}, "differences": {"accuracy": difference}},
        },
        "model": {"members": members, **describe_model(0.9, 5)},
    }
    (harness.path / "summary.json").write_text(json.dumps(summary))
    page = open_report(write_report(harness.directory, harness.create_scheduler().study.history))
    assert [row.split("\t") for row in page.locator("#leaderboard tr").all_inner_texts()[1:5]] == [
        ["model/", "ensemble", "", "90.0%", "85.0%", "5.00", "2.0", ""],
        [HTML_INJECTION, "linear", "2", "80.0%", "", "4.00", "2.0", "0.75"],
        ["fast", "linear", "3", "70.0%", "", "1.00", "2.0", "0.25"],
        ["slow", "linear", "1", "60.0%", "", "9.00", "2.0", ""],
    ]
    assert "+2.0 points" in page.locator("#previous-version").inner_text()
    assert page.evaluate("document.getElementById('latency').data[0].x") == [1, 4, 5]
    assert HTML_INJECTION in page.locator("#latency .textpoint").all_text_contents()
    assert page.locator("img, a[href], #slot-types").count() == 0


def test_search_time_excludes_the_pauses_between_invocations():
    def build_trial(number, started_at, *epoch_times):
        epochs = [EpochResult(1, {}, {}, time) for time in epoch_times]
        return TrialRecord(
            number=number, cohort=number, seed=0, params={}, started_at=started_at, epochs=epochs
        )

    trials = [build_trial(0, 100, 110, 130), build_trial(1, 5000, 5010, 9000, 9005)]
    history = TrialHistory(objective="accuracy", trials=trials, seconds=55)
    assert list(compute_training_seconds(history).values()) == [0, 10, 30, 30, 40, 50, 55]


def test_precision_and_recall_of_intents_and_slot_types():
    def build_row(intent, predicted, slots, predicted_slots):
        slot_columns = {
            name: items and [{"type": item[0], "value": item[1]} for item in items]
            for name, items in {"slots": slots, "predicted_slots": predicted_slots}.items()
        }
        return {"intent": intent, "predicted": predicted, **slot_columns}

    rows = [
        build_row("A", "A", ["x1", "x1", "y2"], ["x1", "y3"]),
        build_row("A", "C", [], ["z1"]),
        build_row("B", "A", None, ["x1"]),
        build_row("A", "A", [], []),
    ]
    intent_scores, slot_scores = (
        [(item.name, item.precision, item.recall) for item in compute_scores(rows)]
        for compute_scores in (compute_intent_scores, compute_slot_type_scores)
    )
    assert intent_scores == [("B", None, 0), ("C", 0, None), ("A", 2 / 3, 2 / 3)]
    assert slot_scores == [("y", 0, 0), ("z", 0, None), ("x", 1, 0.5)]


def test_importances_rank_the_influential_param_first_and_omit_one_with_few_values():
    importances = compute_importances(build_history(trial_count=40))
    assert max(importances, key=importances.get) == "lambda"
    assert importances.keys() == {"lambda", "tau", "margin", "unsupervised_weight"}


def test_wer_bins_include_their_upper_bound():
    def build_row(word_error_count, predicted_intent):
        return {
            "text": " ".join(["a"] * 10),
            "asr": " ".join(["x"] * word_error_count + ["a"] * (10 - word_error_count)),
            "language": None,
            "intent": "A",
            "predicted": predicted_intent,
            "confidence": 1,
        }

    cases = [(0, "A"), (1, "A"), (3, "A"), (3, "B"), (6, "B"), (7, "B")]
    breakdown = compute_breakdown([build_row(*case) for case in cases], trained_languages=[])
    assert [(group.name, group.row_count, group.accuracy) for group in breakdown.by_wer] == [
        ("0", 1, 1),
        ("0–10%", 1, 1),
        ("20–30%", 2, 0.5),
        ("50–60%", 1, 0),
        ("over 60%", 1, 0),
    ]


def test_rows_without_word_spaces_are_binned_and_diffed_by_character():
    texts = {"text": "打开厨房的灯", "asr": "打开除房的灯", "language": None}
    row = texts | {"intent": "A", "predicted": "B", "confidence": 1}
    breakdown = compute_breakdown([row], trained_languages=[])
    assert (breakdown.by_wer, [group.name for group in breakdown.by_cer]) == ([], ["10–20%"])
    assert breakdown.errors[0].reference == [("打开", False), ("厨", True), ("房的灯", False)]
