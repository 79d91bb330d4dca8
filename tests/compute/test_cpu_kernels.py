import pytest
import torch
import torch.nn.functional as F

from slutune.compute.cpu_kernels import CpuKernelMode, prepack_linear_layers


def test_dropout_preserves_the_mean_and_is_reproducible_by_seed():
    layer, ones = torch.nn.Dropout(0.25), torch.ones(301, 333)
    outputs = []
    for _ in range(2):
        with CpuKernelMode(torch.float32):
            torch.manual_seed(0)
            outputs.append(layer(ones))
    with CpuKernelMode(torch.float32):
        assert torch.equal(layer.eval()(ones), ones)
    assert torch.equal(*outputs)
    assert outputs[0].unique().tolist() == pytest.approx([0, 4 / 3])
    assert outputs[0].mean() == pytest.approx(1, abs=0.01)


def test_attention_with_dropout_matches_torch_in_expectation():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 5, 8).expand(-1, 20_000, -1, -1, -1)
    mask = torch.zeros(5, 5).masked_fill(torch.rand(5, 5).triu(1) > 0.5, -torch.inf)
    with CpuKernelMode(torch.float32):
        samples = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=0.2)
    expected = F.scaled_dot_product_attention(query, key, value, attn_mask=mask)[0]
    assert samples.std(0).min() > 0
    torch.testing.assert_close(samples.mean(0), expected, atol=0.03, rtol=0)


def test_dropout_masks_of_one_forward_pass_are_uncorrelated():
    torch.manual_seed(0)
    with CpuKernelMode(torch.float32):
        masks = torch.stack([F.dropout(torch.ones(50_000), 0.1) for _ in range(18)])
    assert (masks.corrcoef() - torch.eye(18)).abs().max() < 0.02


@pytest.mark.parametrize("token_count", [1, 9, 32, 40])
@pytest.mark.parametrize("options", [{}, {"scale": 0.1}, {"is_causal": True}], ids=str)
def test_attention_without_dropout_matches_torch_in_output_and_gradient(token_count, options):
    inputs = torch.randn(3, 2, 2, token_count, 8, requires_grad=True)
    with CpuKernelMode(torch.float32):
        actual = F.scaled_dot_product_attention(*inputs, **options)
    expected = F.scaled_dot_product_attention(*inputs, **options)
    output_gradient = torch.randn_like(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient),
        torch.autograd.grad(expected, inputs, output_gradient),
    )


@pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx512_bf16", False), reason="this CPU has no bf16"
)
@torch.no_grad()
def test_prepack_linear_layers_preserves_the_outputs():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(48, 70), torch.nn.Linear(70, 5, bias=False)]
    model, inputs = torch.nn.Sequential(*layers).bfloat16(), torch.randn(3, 7, 48)
    expected = model(inputs.bfloat16())
    prepack_linear_layers(model)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in model)
    torch.testing.assert_close(model(inputs), expected)
