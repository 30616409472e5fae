"""The simulator's checks on tensor-core operands: each planted bug, beside its clean twin."""

import pytest

import cudalang as cl
from support import refused, run, zeros


@cl.kernel
def product(out, bug: cl.Constant[str]):
    tile, thread = cl.shared_array((128, 8), cl.float16, alignment=128), cl.thread_index(0)
    ones = cl.Vector.fill(1.0, 8, cl.float16)
    tile.pointer(thread).store(ones, alignment=16)
    if bug != "no proxy fence":
        cl.fence_proxy_bidirectional("ASYNC")
    if bug != "no barrier":
        cl.syncthreads()
    start = tile.pointer(8 * cl.warp_index() if bug == "descriptor for each warp" else 0)
    a = cl.WgmmaSharedMemoryDescriptor(start, 128, 2560 if bug == "past the end" else 256).encode()
    acc = cl.wgmma(cl.wgmma_fence(cl.wgmma_accumulator(8)), a, a, cl.float16, accumulate=False)
    cl.wgmma_commit_group()
    cl.wgmma_wait_group(1 if bug == "overwritten" else 0)
    cl.syncthreads()
    tile.pointer(thread).store(ones + ones, alignment=16)
    out.pointer(thread).store(cl.wgmma_wait_group(0, acc))


def run_product(bug, threads=128):
    out = zeros((256, 4), cl.float32)
    run(product, out, bug, blocks=1, threads=threads, stream=cl.Simulator("sm_90a"))
    return out


def test_clean_product():
    assert (run_product("")[:128] == 16).all()


@pytest.mark.parametrize(
    ("bug", "error", "message", "line"),
    [
        ("no proxy fence", cl.RaceError, "proxy", "cl.wgmma("),
        ("no barrier", cl.RaceError, "wgmma", "cl.wgmma("),
        ("overwritten", cl.RaceError, "wgmma", "ones + ones"),
        ("past the end", cl.MemoryAccessError, None, "cl.wgmma("),
        ("descriptor for each warp", cl.SimulationError, "differs between the threads", "cl.wgmma("),
    ],
)
def test_planted_bug(bug, error, message, line):
    with refused(error, message, at=line):
        run_product(bug)


@cl.kernel
def published_by_an_mbarrier(out, waiting_warps):
    tile, thread = cl.shared_array((128, 8), cl.float16, alignment=128), cl.thread_index(0)
    written = cl.shared_array(1, cl.mbarrier).pointer()
    if thread == 0:
        cl.mbarrier_initialize(written, 128)
    cl.syncthreads()
    tile.pointer(thread).store(cl.Vector.fill(1.0, 8, cl.float16), alignment=16)
    cl.fence_proxy_bidirectional("ASYNC")
    cl.mbarrier_arrive(written)
    if cl.warp_index() < waiting_warps:
        cl.mbarrier_wait_parity(written, 0)
    a, acc = cl.WgmmaSharedMemoryDescriptor(tile, 128, 256).encode(), cl.wgmma_fence(cl.wgmma_accumulator(8))
    for k in cl.static_iter(range(4)):
        acc = cl.wgmma(acc, a, a, cl.float16, accumulate=k > 0)
    cl.wgmma_commit_group()
    out.pointer(thread).store(cl.wgmma_wait_group(0, acc))


def test_every_warp_must_wait_for_the_tile():
    out, simulator = zeros((128, 4), cl.float32), cl.Simulator("sm_90a")
    run(published_by_an_mbarrier, out, 4, threads=128, stream=simulator)
    assert (out == 64).all()
    with refused(cl.RaceError, at="cl.wgmma("):
        run(published_by_an_mbarrier, out, 3, threads=128, stream=simulator)


def test_wgmma_needs_a_whole_warpgroup():
    with pytest.raises(cl.SimulationError, match="warpgroup"):
        run_product("", threads=64)


@cl.kernel
def round_trip(out, bug: cl.Constant[str]):
    tile, lane = cl.shared_array((65, 4), cl.int32, alignment=16), cl.thread_index(0)
    cl.store_matrix(tile.pointer(lane), cl.Vector.fill(lane, 4), shape="M8N8")
    if bug != "no barrier":
        cl.syncthreads()
    out[lane] = cl.load_matrix(tile.pointer((lane ^ 32, 2 if bug == "misaligned" else 0)), shape="M8N8")


def run_round_trip(bug):
    out = zeros(64)
    run(round_trip, out, bug, threads=64, stream=cl.Simulator("sm_90"))
    return out


def test_clean_round_trip():
    assert run_round_trip("").tolist() == [lane ^ 32 for lane in range(64)]


@pytest.mark.parametrize(
    ("bug", "error"), [("no barrier", cl.RaceError), ("misaligned", cl.MemoryAccessError)]
)
def test_planted_bug_in_a_matrix_load(bug, error):
    with refused(error, at="load_matrix"):
        run_round_trip(bug)
