"""`matmul` on batches, vectors and int8, and `linear`."""

import numpy as np
import pytest

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.matmul import wgmma
from support import array, run, zeros

pytestmark = pytest.mark.needs("sm_80")


def integers(*shape, dtype=cl.bfloat16):
    return array(np.random.default_rng(shape).integers(-3, 4, shape), dtype)


def exact(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def assert_rounded(actual, expected):
    expected = np.asarray(expected).astype(actual.dtype).astype(np.float32)
    np.testing.assert_array_equal(actual.astype(np.float32), expected, strict=True)


@pytest.mark.parametrize(
    ("left", "right", "arch"),
    [
        ((3, 70, 24), (3, 24, 40), None),
        ((2, 1, 5, 9), (3, 9, 7), None),
        ((2, 1, 5, 9), (3, 9, 7), "sm_80"),
        ((2, 1, 1, 2, 3, 8), (2, 1, 1, 8, 8), None),
        ((24,), (3, 24, 40), None),
        ((3, 5, 24), (24,), None),
        ((24,), (24,), None),
        ((0, 5, 8), (1, 8, 8), None),
        ((2, 5, 0), (2, 0, 8), None),
    ],
    ids=str,
)
def test_shapes_broadcast(left, right, arch):
    a, b = integers(*left), integers(*right)
    assert_rounded(kernels.matmul(a, b, stream=arch and cl.Simulator(arch)), exact(a, b))


def test_views_of_batches():
    a, b, whole = integers(3, 24, 16).transpose(0, 2, 1), integers(3, 24, 40), zeros((16, 4, 40), cl.bfloat16)
    out = whole.transpose(1, 0, 2)[:3]
    repeated = [np.broadcast_to(each[0], each.shape) for each in (a, b)]
    for left, right in [(a, b[::-1]), (a, b[0]), repeated]:
        assert_rounded(kernels.matmul(left, right, out=out), exact(left, right))
    assert not whole[:, 3].any()


def test_a_shared_operand_makes_one_product():
    class Counting(cl.Simulator):
        def run(self, ptx, launch):
            blocks.append(np.prod(launch.inputs.block_count))
            return super().run(ptx, launch)

    a, b, blocks = integers(6, 8, 24), integers(24, 40), []
    for left in (a, a[:, :1], a[:, :5]):
        assert_rounded(kernels.matmul(left, b, stream=Counting("sm_80")), exact(left, b))
    assert blocks == [1, 1, 6]


@pytest.mark.needs("sm_90a")
def test_stores_overlap_the_next_matrix():
    a, b, out = integers(3, 136, 128), integers(1, 128, 72), zeros((3, 136, 72), cl.bfloat16)
    tiling = wgmma.WgmmaTiling(2, 128, 2, overlap_stores=True)
    run(wgmma.gemm, a, b, out, (), None, (True, False), tiling, True, blocks=2, threads=None)
    assert_rounded(out, exact(a, b))


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_int8_is_exact_beyond_float32(arch):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(-128, -120, (2, 9, 1300), np.int8),
        random.integers(120, 128, (2, 1300, 11), np.int8),
    )
    out = kernels.matmul(a, b, epilogue=lambda value: value + 1, stream=arch and cl.Simulator(arch))
    np.testing.assert_array_equal(out, a.astype(np.int32) @ b + 1, strict=True)


@pytest.mark.parametrize("x", [integers(2, 35, 24), integers(2, 35, 24)[:, :9], integers(24), integers(3, 0)])
def test_linear(x):
    weight, bias = integers(40, x.shape[-1]), np.arange(80, dtype=np.float32)[::2] / 8
    assert_rounded(kernels.linear(x, weight, bias), exact(x, weight.T) + bias)


X, BYTES = integers(2, 8, 8), integers(8, 8, dtype=cl.int8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.matmul(X, integers(3, 8, 8)), r"\(2, 8, 8\) and \(3, 8, 8\) cannot"),
        (lambda: kernels.matmul(X, X, epilogue=lambda value, row, column: value), "to have 2 axes"),
        (lambda: kernels.matmul(BYTES, BYTES, out=zeros((8, 8), cl.float32)), "'out' must hold int32"),
        (lambda: kernels.linear(X, X), "'weight' must have 2 axes"),
        (lambda: kernels.linear(X, X[0, :, :4]), "last axes of 'x' and 'weight'"),
        (lambda: kernels.linear(X, X[0], X[0, 0, :4]), r"'bias' must have shape \(8,\)"),
        (lambda: kernels.linear(X[0, 0], X[0], X[1, 0], out=X[1, 0]), "may overlap 'bias'"),
    ],
)
def test_unsupported_input(call, message):
    with pytest.raises((cl.InvalidValueError, cl.TypeCheckingError), match=message):
        call()
