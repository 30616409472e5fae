"""Products with few rows or a long K, whose blocks each take a part of K."""

import itertools

import numpy as np
import pytest

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.matmul import split
from cudalang.kernels.matmul.split import SplitTiling
from cudalang.kernels.matmul.split_tiling import choose_split
from support import array, zeros

pytestmark = pytest.mark.needs("sm_80")
multiply = cl.host_entry(split.launch)


def operands(m, n, k, dtype=cl.bfloat16, layout="CF"):
    """Small integers, whose sums are exact in any order."""
    random = np.random.default_rng(m * n + k)
    a, b = (array(random.integers(-2, 3, shape), dtype) for shape in ((m, k), (k, n)))
    return np.asarray(a, order=layout[0]), np.asarray(b, order=layout[1])


def assert_product(out, a, b, added=0):
    exact = a.astype(np.float32) @ b.astype(np.float32) + added
    np.testing.assert_array_equal(out.astype(np.float32), exact.astype(out.dtype).astype(np.float32))


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize(
    ("shape", "layout", "tiling", "parts", "is_in_cluster"),
    [
        ((3, 136, 392), "CF", SplitTiling(8, 64, 108), 3, True),
        ((43, 139, 136), "CF", SplitTiling(24, 128, 108), 2, True),  # the last tiles move back
        ((88, 200, 520), "FC", SplitTiling(48, 192, 220), 8, True),
        ((130, 72, 200), "CC", SplitTiling(144, 64, 220), 1, True),
        ((21, 70, 1280), "CF", SplitTiling(16, 64, 220), 19, False),
    ],
    ids=str,
)
def test_parts_in_a_cluster_or_a_workspace(shape, layout, tiling, parts, is_in_cluster):
    (a, b), whole = operands(*shape, layout=layout), np.full((shape[0] + 1, shape[1] + 8), 7, np.float32)
    out, k_major = whole[:-1, :-8], (layout[0] == "C", layout[1] == "F")
    multiply(None, a, b, out, k_major, None, (), tiling, parts, is_in_cluster)
    assert_product(out, a, b)
    out[:] = 7
    assert (whole == 7).all()


def add_and_count(value, row, column, c, calls):
    calls[row, column] += 1
    return value + c[row, column]


@pytest.mark.parametrize("arch", [None, "sm_86"])
@pytest.mark.parametrize("shape", [(5, 70, 1000), (67, 9, 9000)], ids=str)
def test_the_epilogue_sees_each_whole_sum_once(shape, arch):
    (a, b), c, calls = operands(*shape), array(np.full(shape[:2], 3), cl.bfloat16), zeros(shape[:2])
    stream = arch and cl.Simulator(arch)
    kernels.matmul(a, b, epilogue=add_and_count, epilogue_args=(c, calls), out=c, stream=stream)
    assert_product(c, a, b, added=3)
    assert (calls == 1).all()


@pytest.mark.needs("sm_89")
@pytest.mark.parametrize("arch", [None, "sm_89"])
@pytest.mark.parametrize("dtype", [cl.int8, cl.float8_e4m3fn], ids=str)
def test_8_bit_operands(dtype, arch):
    a, b = operands(37, 24, 1104, dtype)
    assert_product(kernels.matmul(a, b, stream=arch and cl.Simulator(arch)), a, b)


@pytest.mark.parametrize("layout", ["CC", "FF"])
def test_few_rows_with_mma_sync(layout):
    a, b = operands(24, 136, 840, cl.float16, layout)
    assert_product(kernels.matmul(a, b, stream=cl.Simulator("sm_80", seed=1)), a, b)


def test_the_order_of_the_sums_is_fixed():
    random = np.random.default_rng(0)
    a, b = (array(random.normal(size=(8, 2048)), cl.float16) for _ in range(2))
    streams = [cl.Simulator("sm_90a", seed=seed) for seed in (1, 2)]
    first, second = (kernels.matmul(a, b.T, out=zeros((8, 8), cl.float32), stream=each) for each in streams)
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(("largest", "launched"), [(8, [4]), (2, [1, 1])])
def test_a_workspace_stands_in_for_a_cluster_that_does_not_fit(largest, launched, small_gpu):
    (a, b), gpu = operands(4, 16, 512), small_gpu(largest)
    assert_product(kernels.matmul(a, b, stream=gpu), a, b)
    assert gpu.launched == launched


@pytest.mark.parametrize("is_fp8", [False, True])
def test_every_choice_fits_a_block(is_fp8):
    sizes = [1, 9, 33, 64, 65, 129, 200, 257, 500, 1024]
    for m, n, steps in itertools.product(sizes, [*sizes, 16384], [4, 70, 1000]):
        tiling, parts, is_in_cluster, _ = choose_split(m, n, steps, 132, is_fp8)
        assert tiling.stages(has_k_major_a=False) >= 3
        assert tiling.rows * (tiling.columns + 4) * 4 <= tiling.kibibytes * 1024
        assert 1 <= parts <= min(steps, split.LARGEST_CLUSTER if is_in_cluster else 132)
