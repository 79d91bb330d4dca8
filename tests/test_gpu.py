"""Compares results on a GPU with fp32 results on the CPU."""

import pytest
import torch

from cli_runner import SweepResults, start_sweep
from slutune.compute.device import Device
from slutune.compute.rng import StepRng, create_generator
from slutune.data.table import get_distinct_texts, select_splits
from slutune.model import Model
from sweep_harness import CPU_DEVICE, train_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# By precision: the tolerance of the losses, and the maximum relative error of a gradient vector.
TOLERANCES = {"fp32": (1e-3, 0.01), "auto": (0.05, 0.15)}
SECOND_MEMBER_CHANGES = {"dri-gan": {"lambda": 0.2, "tau": 1.5}, "moe-slu": {"gamma": 0.5}}


@pytest.fixture
def spec_file(method_name, tiny_specs):
    return tiny_specs[method_name]


@pytest.fixture
def cpu_noise(monkeypatch):
    """Sample the GAN's noise on the CPU, because CUDA's generator produces different values."""

    def sample_normal(self, name, width):
        generator = create_generator(self.seed, self.step_number, name)
        noise = torch.randn(self.row_count, width, generator=generator)
        return noise.to(self.device.torch_device, self.device.dtype)

    monkeypatch.setattr(StepRng, "sample_normal", sample_normal)


@pytest.mark.usefixtures("cpu_noise")
@pytest.mark.parametrize("precision", TOLERANCES)
def test_losses_and_gradients_match_the_cpu(create_harness, method_name, precision, tmp_path):
    members = [{"dropout": 0}, {"dropout": 0} | SECOND_MEMBER_CHANGES[method_name]]

    def train_on_device(device):
        # With a separate stage store, each device also runs the embedding or the pre-training.
        harness = create_harness(stage_directory=tmp_path / device.torch_device.type)
        learner = harness.create_learner(*members, device=device)
        losses = train_steps(learner, step_count=2)
        # Adam's first moment is a moving average of the gradients.
        moments = [state[1].cpu() for member in (0, 1) for state in learner.state(member).values()]
        return losses, moments

    losses, moments = train_on_device(Device.select_best(precision))
    expected_losses, expected_moments = train_on_device(CPU_DEVICE)
    loss_tolerance, gradient_tolerance = TOLERANCES[precision]
    torch.testing.assert_close(
        losses, expected_losses, rtol=loss_tolerance, atol=loss_tolerance, check_device=False
    )
    for moment, expected_moment in zip(moments, expected_moments, strict=True):
        assert (moment - expected_moment).norm() < gradient_tolerance * expected_moment.norm()


def test_model_from_a_gpu_sweep_predicts_the_same_on_the_cpu(create_harness, spec_file, tmp_path):
    command = start_sweep(tmp_path, spec_file, "resources.precision=auto")
    command.wait_for_exit()
    results, resolved_spec = SweepResults(tmp_path / "results"), create_harness().resolved_spec
    assert "1 GPU" in command.output
    results.assert_trial_count(resolved_spec.trial_budget)
    assert results.summary["trials"]["failed"] == 0

    texts = get_distinct_texts(select_splits(resolved_spec.table, "dev"))
    gpu_logits, cpu_logits = (
        Model.load(results.directory / "model", device=device).predictor.predict(texts).logits
        for device in (Device.select_best(), CPU_DEVICE)
    )
    assert gpu_logits == pytest.approx(cpu_logits, rel=0.05, abs=0.15)
