import copy

import torch

from slutune.compute.optimizer import CohortAdamW, ModuleAdamW, OptimizerConfig
from sweep_harness import CPU_DEVICE, SINGLE_PROCESS, assert_close


def test_cohort_adamw_matches_torch_adamw_for_each_member():
    torch.manual_seed(0)
    initial_weights = {"weight": torch.randn(3, 4), "bias": torch.randn(4)}
    configs = [OptimizerConfig(0.1, 0.0, None), OptimizerConfig(0.01, 0.5, 0.3)]
    gradients_by_step = [
        [torch.randn(2, *weight.shape) for weight in initial_weights.values()] for _ in range(4)
    ]
    optimizer = CohortAdamW(initial_weights, configs, CPU_DEVICE, SINGLE_PROCESS)
    for step_number, gradients in enumerate(gradients_by_step):
        optimizer.step(gradients, step_number, rate=0.5)

    for member, config in enumerate(configs):
        weights = [weight.clone().requires_grad_() for weight in initial_weights.values()]
        torch_optimizer = torch.optim.AdamW(
            weights, config.learning_rate / 2, weight_decay=config.weight_decay
        )
        for gradients in gradients_by_step:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient[member].clone()
            torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or torch.inf)
            torch_optimizer.step()
        assert_close(list(optimizer.export_weights(member).values()), weights)


def test_module_adamw_matches_torch_adamw_and_does_not_decay_frozen_parameters():
    torch.manual_seed(0)
    module = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    module[1].weight.requires_grad_(False)
    module[2].bias.requires_grad_(False)
    reference = copy.deepcopy(module)
    optimizer = ModuleAdamW(
        module, module[:2], OptimizerConfig(0.1, 0.5, None), 0.2, SINGLE_PROCESS
    )
    groups = [
        {"params": reference[:2].parameters()},
        {"params": reference[2].parameters(), "lr": 0.2},
    ]
    torch_optimizer = torch.optim.AdamW(groups, 0.1, weight_decay=0.5)
    for step_number, inputs in enumerate(torch.randn(3, 5, 3)):
        for network in (module, reference):
            network(inputs).square().sum().backward()
        optimizer.step(step_number, rate=1)
        torch_optimizer.step()
        torch_optimizer.zero_grad()
    assert torch.equal(module[1].weight, reference[1].weight)
    assert_close(module.state_dict(), reference.state_dict())
