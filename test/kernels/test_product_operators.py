"""The matrix products as torch operators: gradients, autocast, compilation and graphs."""

import importlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

import cudalang as cl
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


def indices(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


ENDS, ROWS = [2, 2, 7], [3, 0, 3, -1, 5, 3, 0, 1]


def grouped(a, b):
    products = [a[start:end] @ each for start, end, each in zip([0, *ENDS], ENDS, b, strict=False)]
    return torch.cat([*products, a.new_zeros(len(a) - ENDS[-1], b.shape[2])])


def test_grouped_gradients():
    a, b, ends = integers(8, 16), integers(3, 24, 16).mT, indices(*ENDS)
    assert_like_float64(lambda a, b: kernels.grouped_matmul(a, b, ends), grouped, a, b)


def test_gradients_of_repeated_rows():
    assert_like_float64(
        lambda a, b: kernels.grouped_matmul(a, b, indices(*ENDS), rows=indices(*ROWS)),
        lambda a, b: grouped(functional.pad(a, (0, 0, 0, 1))[ROWS], b),
        integers(6, 16),
        integers(3, 16, 24),
    )


def test_the_gradient_of_a_row_that_is_named_very_often():
    rows = [2, 0, 2, 2, 3] * 15 + [0] * 17  # rows 0 and 2 have 32 and 45 places
    assert_like_float64(
        lambda a, b: kernels.grouped_matmul(a, b, indices(len(rows)), rows=indices(*rows)),
        lambda a, b: a[rows] @ b[0],
        integers(4, 16),
        integers(1, 16, 8),
    )


def fp8(*shape):
    return integers(*shape, dtype=torch.float8_e4m3fn).detach()


@pytest.mark.needs("sm_89")
@pytest.mark.parametrize(("m", "n"), [(70, 136), (0, 8), (8, 0)])
def test_gradients_of_scales(m, n):
    def reference(a_scales, b_scales):
        by_row = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:144, :n]
        return (a.double() * a_scales.repeat_interleave(128, 1)[:, :144]) @ (b.double() * by_row)

    a, b = fp8(m, 144), fp8(144, n)
    scales = (integers(*shape, dtype=torch.float32) for shape in ((m, 2), (2, cl.cdiv(n, 128))))
    assert_like_float64(lambda *scales: kernels.scaled_matmul(a, b, *scales), reference, *scales)


@pytest.mark.needs("sm_89")
def test_fp8_operands_have_no_gradient():
    a, b, scales = fp8(8, 16), fp8(16, 8).requires_grad_(), torch.ones(8, 1, device=DEVICE)
    for result in (kernels.matmul(a, b), kernels.scaled_matmul(a, b, scales, scales[:1])):
        with pytest.raises(cl.UnsupportedFeatureError, match="no gradient for 'b'"):
            result.sum().backward()


SAMPLES = {
    "matmul": lambda: (integers(2, 8, 16), integers(16, 8)),
    "linear": lambda: (integers(8, 16), integers(8, 16), integers(8, dtype=torch.float32)),
    "grouped_matmul": lambda: (integers(6, 16), integers(3, 16, 24), indices(*ENDS), indices(*ROWS)),
    "scaled_matmul": lambda: (fp8(8, 16), fp8(16, 8), *(integers(n, 1, dtype=torch.float32) for n in (8, 1))),
}


@pytest.mark.needs("sm_89")
@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    importlib.import_module("cudalang.kernels.operators")
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * (name != "scaled_matmul")  # it does arithmetic that torch lacks for fp8
    results = torch.library.opcheck(getattr(torch.ops.cudalang, name), SAMPLES[name](), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def layers(x, weight, bias, experts, ends, rows):
    hidden = kernels.matmul(kernels.linear(x, weight, bias), weight)
    return kernels.grouped_matmul(hidden.flatten(0, 1), experts, ends, rows=rows)


def step(function, length):
    inputs = integers(2, length, 16), integers(8, 16), integers(8), integers(3, 16, 24)

    def run(*places):
        result = function(*inputs, *places)
        return result.detach(), *torch.autograd.grad(result, inputs, torch.ones_like(result))

    return run


def test_one_compilation_serves_every_length():
    backend = CompileCounterWithBackend("inductor" if ON_GPU else "aot_eager")
    compiled, places = (
        torch.compile(layers, backend=backend, fullgraph=True, dynamic=True),
        (indices(*ENDS), indices(*ROWS)),
    )
    for length in (4, 5):
        torch.testing.assert_close(
            step(compiled, length)(*places), step(layers, length)(*places), rtol=0, atol=0
        )
    assert backend.frame_count == 1


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_graph_reads_the_ends_when_it_is_replayed():
    run, ends, rows = step(layers, 4), indices(*ENDS), indices(*ROWS)
    run(ends, rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run(ends, rows)
    ends.copy_(indices(0, 5, 8))
    graph.replay()
    torch.testing.assert_close(results, run(ends, rows), rtol=0, atol=0)
