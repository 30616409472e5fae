"""Every function runs on each simulated GPU, with its largest tiles. Attention's have their own tests."""

import pytest
import torch
from torch.nn import functional

import cudalang as cl
from cudalang import kernels
from support import OTHER_GPUS

ENDS, TARGETS = torch.tensor([3, 70], dtype=torch.int32), torch.tensor([5, 16_000])
TABLE, LENGTHS = torch.tensor([[1, 0]], dtype=torch.int32), torch.tensor([32], dtype=torch.int32)


def in_pages(q, pages):
    keys = pages.flatten(0, 1).transpose(0, 1)[None]
    return functional.scaled_dot_product_attention(q[:, :, None], keys, keys, enable_gqa=True)[:, :, 0]


def by_groups(a, b):
    return torch.cat([a[:3] @ b[0], a[3:] @ b[1]])


# Ours, the same in torch, and the operands' shapes.
CASES = {
    "linear": (kernels.linear, functional.linear, [(70, 24), (40, 24), (40,)]),
    "grouped_matmul": (lambda a, b: kernels.grouped_matmul(a, b, ENDS), by_groups, [(70, 24), (2, 24, 40)]),
    "norms": (
        lambda x, w: kernels.layer_norm(kernels.rms_norm(x, w), w, w),
        lambda x, w: functional.layer_norm(functional.rms_norm(x, w.shape, w, 1e-6), w.shape, w, w),
        [(2, 16_384), (16_384,)],
    ),
    "losses": (
        lambda x: kernels.softmax(x) * kernels.cross_entropy(x, TARGETS),
        lambda x: x.softmax(1) * functional.cross_entropy(x, TARGETS),
        [(2, 32_768)],
    ),
    "elements": (
        lambda x: kernels.swiglu(kernels.rope(x, x.detach(), x.detach()), x),
        lambda x: functional.silu(x * x.detach() + torch.cat([-x[:, 8:], x[:, :8]], 1) * x.detach()) * x,
        [(3, 16)],
    ),
}
pytestmark = pytest.mark.parametrize("arch", OTHER_GPUS)


@pytest.fixture(autouse=True)
def simulated(arch, monkeypatch):
    monkeypatch.setenv("CUDALANG_SIMULATE", arch)
    torch.manual_seed(0)


def assert_near(own, exact):
    assert (own - exact).norm() < 2**-6 * exact.norm()


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(name):
    ours, theirs, shapes = CASES[name]
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    results = ours(*inputs), theirs(*(each.double() for each in inputs))
    grad = torch.randn_like(results[0])
    for own, exact in zip(*((x, *torch.autograd.grad(x, inputs, grad.to(x))) for x in results), strict=True):
        assert_near(own.double(), exact.double())


def test_decoding():
    q, pages, weight = (torch.randn(shape).half() for shape in ((1, 2, 256), (2, 16, 1, 256), (8, 1024)))
    assert_near(
        kernels.paged_attention(q, pages, pages, TABLE, LENGTHS), in_pages(q.double(), pages.double())
    )
    x = torch.randn(40, 1024).half()
    assert_near(kernels.linear(x, weight), x.double() @ weight.double().T)


def test_scaled_matmul(arch):
    a, scales = torch.randn(8, 128).to(torch.float8_e4m3fn), torch.rand(8, 1)
    if arch in ("sm_80", "sm_86"):
        with pytest.raises(cl.UnsupportedFeatureError, match=r"8\.9"):
            kernels.scaled_matmul(a, a.T, scales, scales[:1])
    else:
        exact = a.double() @ a.double().T * scales * scales[0]
        assert_near(kernels.scaled_matmul(a, a.T, scales, scales[:1]), exact)
