"""Products that keep running: the kernel's own waits, and those that the compiler places."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudalang as cl
from cudalang import tile
from support import refused
from support.tiles import launch, numbers, ptx_of

ARCHES = ["sm_80", pytest.param(None, marks=pytest.mark.needs("sm_80")), "sm_100a"]
A, B = numbers((128, 80), np.float16, 1, 2), numbers((80, 32), np.float16, 2, 2)


def tiles():
    return (
        tile.shared((128, 16), cl.float16),
        tile.shared((16, 32), cl.float16),
        tile.fragment((128, 32), cl.float32),
    )


def load(a, b, left, right, k):
    tile.copy(a, left, origin=(0, 16 * k))
    tile.copy(b, right, origin=(16 * k, 0))


def events(kernel, *arguments, threads=128):
    """From the PTX: a letter for each product and turn, a digit for each wait."""
    ptx = re.sub("//.*|mbarrier", "", ptx_of(kernel, *arguments, threads=threads))
    pattern = r"wgmma\.commit_group|wgmma\.wait_group\S*\s+(\d)|bar(?:rier)?\S*\.arrive|ex2"
    letters = {"wgmma.com": "P", "ex2": "x"}
    found = (each[1] or letters.get(each[0][:9], "T") for each in re.finditer(pattern, ptx))
    return re.sub("x+", "x", "".join(found))


def summing(stages, specialized, wait):
    def kernel(a, b, out, steps):
        left, right, sums = tiles()
        tile.clear(sums)
        for _ in range(2):
            for k in tile.pipelined(steps, stages=stages, warp_specialize=specialized):
                load(a, b, left, right, k)
                tile.gemm(left, right, sums, wait=wait)
            if not wait:
                tile.wait(tile.gemm(*zeros(), sums, wait=False))
        tile.copy(sums, out)

    return kernel


def zeros():
    left, right, _ = tiles()
    tile.clear(left)
    tile.clear(right)
    return left, right


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize(("stages", "specialized"), [(1, True), (2, True), (3, True), (3, False)])
def test_a_stage_is_released_after_the_wait_that_covers_it(stages, specialized, wait):
    kernel = cl.kernel(summing(stages, specialized, wait), thread_count=256)
    for steps, stream in [(0, None), (1, None), (5, None), (5, cl.Simulator("sm_90a", seed=1))]:
        cl.launch(stream, 1, None, kernel, (A, B, out := np.ones((128, 32), np.float32), steps))
        assert_array_equal(out, 2 * (A[:, : 16 * steps] @ B[: 16 * steps]))


@pytest.mark.parametrize(("stages", "expected"), [(2, "P0"), (3, "P10")])
def test_a_main_loop_keeps_a_product_running_if_it_can_spare_a_stage(stages, expected):
    assert events(summing(stages, True, True), A, B, np.ones((128, 32), np.float32), 5) == expected


def two_products(wait):
    def kernel(a, b, out):
        left, right, first = tiles()
        second = tile.fragment((128, 32), cl.float32)
        for k in tile.pipelined(a.shape[1] // 16):
            load(a, b, left, right, k)
            one = tile.gemm(left, right, first, clear_accum=True, wait=wait)
            if not wait:
                other = tile.gemm(left, right, second, clear_accum=True, wait=False)
                tile.wait(one)
            powers = cl.exp2(cl.minimum(first, 3), flush_to_zero=True)
            if wait:
                tile.gemm(left, right, second, clear_accum=True)
            else:
                tile.wait(other)
            tile.copy(powers * second, out, origin=(k, 0, 0))

    return kernel


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("wait", [True, False])
def test_arithmetic_overlaps_the_next_product(arch, wait):
    out = np.zeros((5, 128, 32), np.float32)
    launch(two_products(wait), A, B, out, threads=128, arch=arch)
    parts = np.einsum("iks,ksj->kij", A.reshape(128, 5, 16), B.reshape(5, 16, 32), dtype=np.float32)
    np.testing.assert_allclose(out, 2 ** np.minimum(parts, 3) * parts, rtol=1e-6)
    assert arch or events(two_products(wait), A, B, out) == "PP1x0"


def attention_like(groups):
    def kernel(q, keys, out, steps):
        q_tile, k_tile, v_tile = (tile.shared((rows, 16), cl.float16) for rows in (64 * groups, 16, 16))
        scores, result = (tile.fragment((64 * groups, 16), cl.float32) for _ in range(2))
        tile.copy(q, q_tile)
        tile.clear(result)
        for _ in range(2):
            for k in tile.pipelined(steps, warp_specialize=True):
                tile.copy(keys, k_tile, origin=(16 * k, 0))
                tile.gemm(q_tile, k_tile, scores, transpose_b=True, clear_accum=True)
                weights = cl.exp2(cl.minimum(cl.maximum(scores, 0), 2), flush_to_zero=True).astype(cl.float16)
                tile.copy(keys, v_tile, origin=(16 * k, 16))
                tile.gemm(weights, v_tile, result)
        tile.copy(result, out)

    return kernel


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_warpgroups_take_turns(groups):
    q, out = numbers((64 * groups, 16), np.float16, 3, 1), np.ones((64 * groups, 16), np.float32)
    kernel = cl.kernel(attention_like(groups), thread_count=128 * groups)
    for steps, stream in [(0, None), (1, None), (5, None), (5, cl.Simulator("sm_90a", seed=2))]:
        cl.launch(stream, 1, None, kernel, (q, B, out, steps))
        keys, values = np.split(B[: 16 * steps].astype(np.float32), 2, axis=1)
        assert_array_equal(out, 2 * 2 ** (q @ keys.T).clip(0, 2) @ values)
    order = events(attention_like(groups), q, B, out, 5, threads=128 * groups)
    assert order == ("TPT0xPT0" if groups > 1 else "P0xP0")


@pytest.mark.parametrize("arch", ARCHES)
def test_a_product_is_pending_across_iterations_and_branches(arch):
    def kernel(a, b, out, steps):
        left, right, sums = tiles()
        total = tile.fragment((128, 32), cl.float32)
        tile.clear(total)
        load(a, b, left, right, 0)
        pending = tile.gemm(left, right, sums, clear_accum=True, wait=False)
        for k in range(1, steps):
            tile.wait(pending)
            total += sums
            load(a, b, left, right, k)
            pending = tile.gemm(left, right, sums, clear_accum=True, wait=False)
        if steps > 2:
            tile.wait(pending)
            total += sums
        tile.copy(total, out)

    for steps, depth in ((5, 80), (2, 16)):
        launch(
            kernel,
            A,
            B,
            out := np.ones((128, 32), np.float32),
            steps,
            threads=256,
            arch=arch,
            seed=arch and 1,
        )
        assert_array_equal(out, A[:, :depth] @ B[:depth])


@pytest.mark.parametrize("arch", ARCHES)
def test_another_tile_of_a_stack_may_be_written(arch):
    def kernel(a, b, out):
        left, right = tile.shared((2, 128, 16), a.dtype), tile.shared((2, 16, 32), a.dtype)
        tile.clear(sums := tile.fragment((128, 32), cl.float32))
        load(a, b, left[0], right[0], 0)
        for k in range(5):
            pending = tile.gemm(left[k % 2], right[k % 2], sums, wait=False)
            load(a, b, left[1 - k % 2], right[1 - k % 2], k + 1)
            tile.wait(pending)
        tile.copy(sums, out)

    launch(kernel, A, B, out := np.ones((128, 32), np.float32), threads=256, arch=arch)
    assert_array_equal(out, A @ B)


def reads_too_early(left, right, sums, pending, flag):
    if flag:
        tile.wait(pending)
    sums + 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize(
    ("misuse", "message", "at"),
    [
        (reads_too_early, "may still be writing", "sums + 1"),
        (lambda left, right, sums, *_: tile.clear(sums), "may still be writing", "tile.clear(sums)"),
        (lambda left, right, *_: tile.clear(right), "may still be reading", "tile.clear(right)"),
        (
            lambda left, right, sums, *_: tile.wait(sums),
            r"what gemm\(…, wait=False\) returns",
            "tile.wait(sums)",
        ),
    ],
)
def test_misuse_is_an_error_on_every_target(arch, misuse, message, at):
    def kernel(flag):
        left, right, sums = tiles()
        misuse(left, right, sums, tile.gemm(left, right, sums, clear_accum=True, wait=False), flag)

    with refused(cl.TypeCheckingError, message, at=at):
        ptx_of(kernel, True, threads=128, arch=arch)


@pytest.mark.filterwarnings("error::cudalang.errors.CudaLangWarning")
def test_a_product_that_outlasts_a_loop_of_no_iterations_stays_asynchronous():
    def kernel(q, keys, out):
        q_tile, k_tile = tile.shared((128, 64), q.dtype), tile.shared((64, 64), q.dtype)
        scores, result = (tile.fragment((128, 64), cl.float32) for _ in range(2))
        peak, total = (tile.fragment(128, cl.float32) for _ in range(2))
        tile.copy(q, q_tile, origin=(0, 0))
        for each in result, peak, total:
            tile.clear(each)
        for k in tile.pipelined(len(keys) // 64, warp_specialize=True):
            tile.copy(keys, k_tile, origin=(64 * k, 0))
            tile.gemm(q_tile, k_tile.T, scores, clear_accum=True)
            tile.gemm(tile.softmax_step(scores, peak, total, result, dtype=q.dtype), k_tile, result)
        tile.copy(result, out, origin=(0, 0))

    assert events(kernel, *np.zeros((3, 128, 64), np.float16), threads=256).count("P") == 2
