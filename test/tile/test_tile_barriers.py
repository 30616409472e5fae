"""Where the compiler spares a loop the whole block's barrier, or a wait."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudalang as cl
from cudalang import tile
from support.tiles import launch, numbers, ptx_of

pytestmark = pytest.mark.needs("sm_90")
A, B = numbers((512, 16), np.float16, 1, 2), numbers((16, 16), np.float16, 2, 2)


def barriers(kernel, *arguments):
    return len(re.findall(r"(?m)^\s*barrier\.sync", ptx_of(kernel, *arguments, threads=256)))


def multiplying(use):
    def kernel(a, b, out, steps):
        left, right = tile.shared((128, 16), a.dtype), tile.shared((16, 16), b.dtype)
        sums, total = tile.fragment((128, 16), cl.float32), tile.fragment((128, 16), cl.float32)
        tile.copy(b, right)
        tile.clear(total)
        for step in tile.pipelined(steps, warp_specialize=True):
            tile.copy(a, left, origin=(128 * step, 0))
            tile.gemm(left, right, sums, clear_accum=True)
            use(sums, right, total, out, step)

    return kernel


def storing(distance, **options):
    def store(sums, right, total, out, step):
        staged = tile.shared(sums.shape, out.dtype)
        tile.copy(sums, staged)
        tile.copy(staged, out, origin=(distance * (step - 1), 0), **options)

    return multiplying(store)


@pytest.mark.parametrize(("distance", "reduce"), [(128, None), (0, None), (8, None), (8, "add")])
@pytest.mark.parametrize("seed", [None, 1])
def test_each_warp_stores_its_own_rows_if_no_other_writes_them(distance, reduce, seed):
    kernel, out = storing(distance, reduce=reduce), np.zeros((300, 16), np.float32)
    launch(kernel, A, B, out, 4, threads=256, seed=seed)
    expected = np.zeros((128 + 512, 16), np.float32)
    for step, part in enumerate(np.split(A @ B, 4)):
        rows = expected[128 + distance * (step - 1) :][:128]
        rows[...] = part + rows * (reduce == "add")
    assert_array_equal(out, expected[128:][:300])
    only_at_the_start = barriers(kernel, A, B, out, 4) == 1
    assert only_at_the_start == (distance != 8 or reduce == "add")


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("seed", [None, 1])
def test_overwriting_an_operand_waits_for_its_readers_but_not_for_the_block(steps, seed):
    def multiply_again(sums, right, total, out, step):
        staged = tile.shared(sums.shape, cl.float16)
        tile.copy(sums, staged)
        tile.gemm(staged, right, total)
        tile.copy(total, out, origin=(0, 0))

    kernel, out = multiplying(multiply_again), np.zeros((128, 16), np.float32)
    launch(kernel, A, B, out, steps, threads=256, seed=seed)
    assert_array_equal(out, (A @ B @ B.astype(float)).reshape(4, 128, 16)[:steps].sum(0))
    assert barriers(kernel, A, B, out, steps) == 2  # at the start, and between the copy and the product


def test_neighbouring_loads_all_start_before_the_first_wait():
    def kernel(a, b, out):
        left, right = tile.shared((16, 16), a.dtype), tile.shared((16, 16), b.dtype)
        tile.copy(a, left, origin=(16, 0))
        tile.copy(b, right)
        for i, j in tile.parallel(16, 16):
            out[i, j] = left[i, j] + right[j, i]

    launch(kernel, A, B, out := np.zeros_like(B))
    assert_array_equal(out, A[16:32] + B.T)
    ptx = ptx_of(kernel, A, B, out)
    assert ptx.rindex("cp.async.bulk.tensor") < ptx.index("mbarrier.try_wait")
