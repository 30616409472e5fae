"""The mma_sync matmul, launched directly so that it runs on any GPU from Ampere on."""

import itertools

import numpy as np
import pytest

import cudalang as cl
from cudalang.kernels.matmul import mma
from support import array, compile_for, zeros

pytestmark = pytest.mark.needs("sm_80")
multiply = cl.host_entry(mma.launch)


def operand(shape, dtype, contiguous_axis, seed):
    """Small integers, whose sums are exact, in lines padded with NaNs."""
    lines, length = shape if contiguous_axis else shape[::-1]
    padded = array(np.full((lines, length + 16 - length % 16), np.nan), dtype)
    padded[:, :length] = np.random.default_rng(seed).integers(-2, 3, (lines, length))
    return padded[:, :length] if contiguous_axis else padded[:, :length].T


def check(stream, m, n, k, types=(cl.bfloat16, cl.bfloat16), k_major=(True, False), out=None):
    a, b = operand((m, k), types[0], k_major[0], 1), operand((k, n), types[1], not k_major[1], 2)
    out = zeros((m, n), cl.float32) if out is None else out
    multiply(stream, a, b, out, k_major, None, ())
    np.testing.assert_array_equal(out, (a.astype(np.float32) @ b.astype(np.float32)).astype(out.dtype))


@pytest.mark.parametrize("k_major", list(itertools.product([True, False], repeat=2)), ids=str)
def test_every_layout_with_ragged_edges(k_major):
    dtype = cl.float16 if k_major[0] == k_major[1] else cl.bfloat16
    check(None, 131, 77, 133, (dtype, dtype), k_major)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 259, 33), (128, 127, 64)], ids=str)
def test_shapes_on_ampere(shape):
    check(cl.Simulator("sm_80", seed=1), *shape)


@pytest.mark.needs("sm_89")
def test_fp8():
    for stream in (None, cl.Simulator("sm_89")):
        check(
            stream,
            70,
            72,
            141,
            (cl.float8_e4m3fn, cl.float8_e5m2),
            (True, True),
            zeros((70, 72), cl.bfloat16),
        )


def test_a_strided_result_keeps_its_gaps():
    whole = zeros((40, 66), cl.float16)
    check(None, 33, 40, 16, out=whole[:, ::2].T)
    assert not whole[:, 1::2].any()


def test_epilogue():
    a, b, out = (
        operand((35, 24), cl.float16, 1, 1),
        operand((24, 136), cl.float16, 1, 2),
        zeros((35, 136), cl.float32),
    )
    bias = np.arange(136, dtype=np.float32)
    multiply(None, a, b, out, (True, False), lambda x, row, column, bias: x * row + bias[column], (bias,))
    np.testing.assert_array_equal(out, (a @ b) * np.arange(35)[:, None] + bias)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_it_fits(arch):
    x = zeros((256, 256), cl.bfloat16)
    result = compile_for(arch, mma.gemm, x, x, x, (), None, (True, False), mma.MmaTiling(), True, None)
    assert result.resources.spill_store_bytes == 0
    tiling = mma.MmaTiling()
    assert (tiling.rows + tiling.columns) * 32 * tiling.slices * tiling.stages <= 99 << 10


@pytest.mark.parametrize("arch", ["sm_89", "sm_120a"])
def test_promoting_fp8_spills_nothing(arch):
    x, out = zeros((256, 256), cl.float8_e4m3fn), zeros((256, 256), cl.bfloat16)
    result = compile_for(arch, mma.gemm, x, x.T, out, (), None, (True, True), mma.FP8_TILING, True, None)
    assert result.resources.spill_store_bytes == 0
