import torch

from slutune.compute.rng import StepRng
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS


def test_dropout_has_the_requested_rate_and_is_independent_between_steps():
    ones = torch.ones(400, 251)
    first, second = (
        StepRng(0, step_number, 400, CPU_DEVICE, SINGLE_PROCESS).apply_dropout("x", ones, 0.2)
        for step_number in (0, 1)
    )
    assert first.unique().tolist() == [0, 1.25]
    assert abs((first == 0).float().mean() - 0.2) < 0.005
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.04) < 0.005
