"""The matrix products as torch operators: gradients, autocast, compilation and graphs."""

import pytest
import torch
from torch.nn import functional

from cudalang import kernels
from support import ON_GPU

pytestmark = pytest.mark.needs("sm_80")
DEVICE = "cuda" if ON_GPU else "cpu"


def integers(*shape, dtype=torch.bfloat16):
    """Their sums are exact in float32, so a result must equal float64's, rounded once."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(DEVICE, dtype).requires_grad_()


def assert_like_float64(ours, reference, *inputs, grad=None):
    wide = [each.detach().double().requires_grad_() for each in inputs]
    result, expected = ours(*inputs), reference(*wide)
    grad = integers(*result.shape, dtype=result.dtype).detach() if grad is None else grad
    found = (result, *torch.autograd.grad(result, inputs, grad))
    for actual, exact in zip(
        found, (expected, *torch.autograd.grad(expected, wide, grad.double())), strict=True
    ):
        torch.testing.assert_close(actual, exact.to(actual.dtype), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 8, 16), (3, 16, 8)),
        ((2, 8, 16), (16, 8)),
        ((16,), (2, 16, 8)),
        ((16,), (16,)),
        ((0, 8, 8), (8, 8)),
    ],
    ids=str,
)
def test_matmul_gradients(left, right):
    assert_like_float64(kernels.matmul, torch.matmul, integers(*left), integers(*right))


def test_a_broadcast_gradient_and_a_transposed_operand():
    a, b, ones = integers(8, 16), integers(24, 16).T, integers(1).detach().fill_(1).expand(8, 24)
    assert_like_float64(kernels.matmul, torch.matmul, a, b, grad=ones)
    assert torch.autograd.grad(kernels.matmul(a, b), b, ones)[0].stride() == b.stride()


@pytest.mark.parametrize("leading", [(2, 300), (), (0,)], ids=str)
def test_linear_gradients(leading):
    inputs = integers(*leading, 16), integers(8, 16), integers(8, dtype=torch.float32)
    assert_like_float64(kernels.linear, functional.linear, *inputs)


def test_only_the_needed_gradients_are_computed():
    result = kernels.linear(integers(8, 16).detach(), integers(8, 16), integers(8).detach())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        result.backward(torch.ones_like(result))
    assert [each.name for each in profile.events() if each.name.startswith("cudalang::")] == [
        "cudalang::matmul"
    ]


def test_autocast():
    inputs = [integers(*shape, dtype=torch.float32) for shape in ((8, 16), (8, 16), (8,))]
    cast = torch.autocast(DEVICE, torch.bfloat16)(kernels.linear)
    assert cast(*inputs).dtype == torch.bfloat16
    assert_like_float64(cast, functional.linear, *inputs)
