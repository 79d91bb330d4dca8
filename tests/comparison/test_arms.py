import tiny
from slutune.comparison.arms import build_ablation_arms, build_verdict_arms
from slutune.spec.resolved import load_spec


def test_baseline_has_several_rates_and_the_best_trials_schedule(create_harness):
    harness = create_harness("search.verdict={}", "params.epochs=[2, 9]")
    best_params = harness.get_params(epochs=2, alpha=1, margin=0.2)
    arms = build_verdict_arms(
        *harness.resolved_spec.candidates,
        harness.resolved_spec.spec.search.verdict,
        {5: best_params},
    )["baseline"]
    assert [arms[0].params[name] for name in ("alpha", "margin")] == [1, 1]
    schedules = [(arm.params["learning_rate"], arm.params["epochs"]) for arm in arms]
    assert schedules == [(0.00333, 2), (0.01, 2), (0.03, 2)]


def test_ablations_that_need_asr_hypotheses_are_skipped_without_them(create_harness, tmp_path):
    rows = [row | {"asr": None} for row in tiny.generate_utterances()]
    path = tiny.write_jsonl(tmp_path / "clean.jsonl", rows)
    harness = create_harness(f"data.path={path}", "params={tau: [0.5, 1]}")
    arms = build_ablation_arms(*harness.resolved_spec.candidates, harness.get_params())
    assert [arm.name for arm in arms] == ["no use of the fakes", "no GAN"]


def test_paper_arm_has_no_extension_that_the_spec_fixes(tiny_specs):
    for method, name, value, expected in [
        ("dri-gan", "noise_copies", 2, 0),
        ("moe-slu", "fine_tuning", "consistency", "mixture"),
    ]:
        resolved_spec = load_spec(tiny_specs[method], {f"params.{name}": value})
        [candidate], config = resolved_spec.candidates, resolved_spec.spec.search.verdict
        arms = build_verdict_arms(candidate, config, {0: candidate.space.resolve_params({})})
        assert (arms["tuned"][0].params[name], arms["paper"][0].params[name]) == (value, expected)
