import numpy as np
import pytest

import cudalang as cl
from support import array, evaluate, run, zeros

VALUES = np.random.default_rng(0).integers(-50, 50, 256).astype(np.int32)


@pytest.mark.parametrize("dtype", [cl.int32, cl.float32, cl.int64])
@pytest.mark.parametrize("width", [32, 4])
def test_warp_reductions_and_scans(dtype, width):
    def collectives(x):
        reductions = cl.warp_reduce(x, width=width), cl.warp_reduce(x, "max", width=width)
        return *reductions, cl.warp_scan(x, width=width), cl.warp_scan(x, width=width, initial=7)

    groups = VALUES[:64].reshape(-1, width)
    sums = groups.cumsum(axis=1)
    expected = [groups.sum(axis=1).repeat(width), groups.max(axis=1).repeat(width), sums, sums - groups + 7]
    actual = evaluate(collectives, array(VALUES[:64], dtype), out=(dtype,) * 4)
    np.testing.assert_array_equal(actual, [np.ravel(item) for item in expected])


@cl.kernel
def block_collectives(x, out):
    t = cl.linear_thread_index()
    for repeat in range(2):  # a second pass reuses the scratch space
        value = x[t] + repeat
        out[0, t] = cl.block_reduce(value)
        out[1, t] = cl.block_reduce(cl.Vector(value, -value), cl.minimum)[1]
        out[2, t] = cl.block_scan(value)
        out[3, t] = cl.block_scan(value, lambda earlier, later: later if later > 0 else earlier, initial=-99)


@pytest.mark.parametrize("shape", [(1,), (20,), (32,), (10, 7), (256,)])
def test_block_reductions_and_scans(shape):
    count = int(np.prod(shape))
    out, x = zeros((4, count)), VALUES[:count] + 1
    run(block_collectives, VALUES, out, threads=shape)
    last_positive = [next((value for value in x[:t][::-1] if value > 0), -99) for t in range(count)]
    np.testing.assert_array_equal(out, [[x.sum()] * count, [-x.max()] * count, x.cumsum(), last_positive])


def test_fast_divisor_gives_pythons_results():
    @cl.kernel
    def kernel(x, divisor, out):
        t = cl.thread_index(0)
        out[0, t], out[1, t] = divmod(x[t], divisor)

    x = np.concatenate([VALUES, array([-(2**31), 2**31 - 1, 2**31 - 2, 10**9], cl.int32)])
    for divisor in (1, 2, 3, 7, 64, 1000, 2**30 + 1, 2**31 - 1):
        out = zeros((2, len(x)))
        run(kernel, x, cl.FastDivisor(divisor), out, threads=len(x))
        np.testing.assert_array_equal(out, np.divmod(x, divisor))
    with pytest.raises(cl.InvalidValueError, match="from 1 to"):
        cl.FastDivisor(0)
