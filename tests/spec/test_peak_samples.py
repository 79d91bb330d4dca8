"""Memory is sized, and stages are prepared, for the most demanding choice of each parameter."""

from slutune.compute.device import Device
from slutune.execution.worker_tasks import measure_device
from slutune.methods.moe_slu.params import MoeSluParams
from slutune.spec.space import build_search_space
from sweep_harness import CPU_DEVICE


def test_peak_samples_have_the_largest_number_and_every_other_choice():
    entries = {"batch_size": [8, 32, 16], "fine_tuning": ["asr", "mixture"], "patience": [2, None]}
    assert build_search_space(MoeSluParams, entries).get_peak_samples() == [
        {"batch_size": 32, "patience": patience, "fine_tuning": fine_tuning}
        for patience in (2, None)
        for fine_tuning in ("asr", "mixture")
    ]


def test_peak_samples_of_a_large_space_vary_one_parameter_at_a_time():
    flags = ["repeat", "delete", "swap", "substitute", "slots"]
    entries = {"fine_tuning": ["asr", "mixture"], **{name: [False, True] for name in flags}}
    samples = build_search_space(MoeSluParams, entries).get_peak_samples()
    assert len(samples) == 7
    assert {"fine_tuning": "mixture", **dict.fromkeys(flags, True)} in samples


def test_memory_is_sized_for_the_largest_of_a_list_of_strings(create_harness, monkeypatch):
    monkeypatch.setattr(Device, "get_free_bytes", lambda self: 10**9)

    def measure_capacity(fusion):
        harness = create_harness(f"params.fusion={fusion}", "params.tau=0.5")
        return measure_device(
            harness.context, CPU_DEVICE, harness.resolved_spec.candidates[0].get_peak_params()
        )[1]

    capacity = measure_capacity("[concatenation, standardised]")
    assert capacity == measure_capacity("standardised") < measure_capacity("concatenation")


def test_stages_are_prepared_for_every_choice(create_harness, tiny_moe_spec):
    params = "params={pretrain_steps: 0, fine_tuning: [plain, mixture], pooling: [first, mean]}"
    harness = create_harness(params, "tagger={language: en}", spec_path=tiny_moe_spec)
    assert len(harness.resolved_spec.get_stages(harness.task)) == 1
