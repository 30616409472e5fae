import numpy as np
import pytest

import cudalang as cl
from cudalang import kernels
from support import array, zeros

pytestmark = pytest.mark.needs("sm_89")


def operands(m, n, k):
    """Small integers and powers of two, whose sums are exact in float32."""
    random, (steps, across) = np.random.default_rng(0), (cl.cdiv(size, 128) for size in (k, n))
    a = array(random.integers(-3, 4, (m, k)), cl.float8_e4m3fn)
    b = array(random.integers(-3, 4, (k, n)), cl.float8_e5m2)
    return a, b, *(array(2.0 ** random.integers(-2, 3, s), cl.float32) for s in ((m, steps), (steps, across)))


def check(a, b, a_scales, b_scales, **options):
    left = a.astype(np.float32) * a_scales.repeat(128, 1)[:, : len(b)]
    right = b.astype(np.float32) * b_scales.repeat(128, 0).repeat(128, 1)[: len(b), : b.shape[1]]
    out = kernels.scaled_matmul(a, b, a_scales, b_scales, **options)
    np.testing.assert_array_equal(out, (left @ right).astype(out.dtype))
    return out


@pytest.mark.parametrize("arch", [None, "sm_89"])
def test_ragged_blocks(arch):
    assert check(*operands(70, 136, 141), stream=arch and cl.Simulator(arch)).dtype.name == "bfloat16"


def test_tall_tiles_on_operands_that_need_no_copy():
    a, b, a_scales, b_scales = operands(132, 520, 32)
    padded = np.full((1, 8), np.nan, np.float32)
    padded[:, :5] = b_scales
    views = np.asfortranarray(b), a_scales.reshape(1, 132).T, padded[:, :5]
    check(a, *views, stream=cl.Simulator("sm_90a", multiprocessor_count=1))


def test_a_strided_result():
    whole = zeros((9, 22), cl.float32)
    check(*operands(9, 11, 16), out=whole[:, ::2])
    assert not whole[:, 1::2].any()


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str)
def test_empty_operands(shape):
    check(*operands(*shape), out=np.ones(shape[:2], np.float16))


@pytest.mark.parametrize(
    ("at", "change", "message"),
    [
        (0, lambda a: a.astype(np.float16), "'a' must hold float8_e4m3fn"),
        (1, lambda b: b[:100], "cannot be multiplied"),
        (2, lambda scales: scales.T, r"'a_scales' must have shape \(8, 2\)"),
        (3, lambda scales: scales.astype(np.float16), "'b_scales' must hold float32"),
    ],
)
def test_unsupported_input(at, change, message):
    arguments = list(operands(8, 8, 130))
    arguments[at] = change(arguments[at])
    with pytest.raises((cl.InvalidValueError, cl.TypeCheckingError), match=message):
        kernels.scaled_matmul(*arguments)
