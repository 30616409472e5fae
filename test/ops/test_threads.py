import numpy as np
import pytest

import cudalang as cl
from support import array, evaluate, run, zeros

LANES = np.arange(32, dtype=np.int32)


@pytest.mark.parametrize("fixed", [None, (5, 4, 3)])
def test_indices(fixed):
    @cl.kernel(thread_count=fixed)
    def kernel(out):
        block, thread = ([index(axis) for axis in (2, 1, 0)] for index in (cl.block_index, cl.thread_index))
        counts = [count(axis) for count in (cl.block_count, cl.thread_count) for axis in range(3)]
        in_warp = cl.linear_thread_index(), cl.warp_index(), cl.lane_index(), cl.warp_count(), cl.lane_count()
        out.pointer((*block, *thread)).store(cl.Vector(*in_warp, *counts))

    out = zeros((2, 1, 3, 3, 4, 5, 11))
    run(kernel, out, blocks=(3, 1, 2), threads=(5, 4, 3))
    expected = [[t, t // 32, t % 32, 2, 32, 3, 1, 2, 5, 4, 3] for t in range(60)]
    assert out.reshape(6, 60, 11).tolist() == [expected] * 6


@pytest.mark.parametrize("dtype", [cl.int8, cl.float16, cl.int32, cl.float64])
@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(dtype, width):
    def shuffles(x):
        moves = (cl.shfl_sync, 11), (cl.shfl_up_sync, 3), (cl.shfl_down_sync, 3), (cl.shfl_xor_sync, 5)
        return *[shuffle(x, by, width) for shuffle, by in moves], cl.shfl_xor_sync(
            cl.Vector(x, x + 1, x + 2), 1
        )[2]

    within = LANES % width
    expected = [
        LANES - within + 11 % width,
        np.where(within >= 3, LANES - 3, LANES),
        np.where(within + 3 < width, LANES + 3, LANES),
        LANES ^ 5,
        (LANES ^ 1) + 2,
    ]
    np.testing.assert_array_equal(evaluate(shuffles, array(LANES, dtype), out=(cl.int32,) * 5), expected)


def test_votes_and_matches():
    def votes(lane):
        results = cl.vote_all_sync(lane < 32), cl.vote_all_sync(lane), cl.vote_any_sync(lane == 7)
        half = 0xFFFF0000 if lane >= 16 else 0xFFFF
        results = *results, cl.vote_uniform_sync(lane < 8, half), cl.vote_ballot_sync(lane % 4 == 3)
        return *results, cl.match_any_sync(cl.int64(lane // 8) << 40), cl.shfl_sync(lane > 3, 4)

    actual = np.transpose(evaluate(votes, LANES, out=(cl.uint32,) * 7)).tolist()
    assert actual == [[1, 0, 1, lane >= 16, 0x88888888, 0xFF << lane // 8 * 8, 1] for lane in range(32)]


@pytest.mark.needs("sm_90")
def test_elect_redux_and_uniform_warp_index():
    def queries(t):
        extremes = cl.redux_sync(t - 40, "min"), cl.redux_sync(cl.uint32(t - 40), "min")
        return cl.elect_sync(), cl.warp_index(uniform=True), cl.redux_sync(t), *extremes

    elected, *others = evaluate(queries, np.arange(64, dtype=np.int32), out=(cl.int32,) * 5)
    assert elected.reshape(2, 32).sum(axis=1).tolist() == [1, 1]
    assert np.transpose(others)[::32].tolist() == [[0, 496, -40, -40], [1, 1520, -8, 0]]


def test_barrier_reductions():
    def reductions(t):
        named = cl.barrier_reduce_block("POP_COUNT", t % 2, 32, 1 + t // 32)
        return cl.syncthreads_count(t % 3 == 0), cl.syncthreads_and(t), cl.syncthreads_or(t == 95), named

    assert (
        np.transpose(evaluate(reductions, np.arange(96), out=(cl.int32,) * 4)).tolist()
        == [[32, 0, 1, 16]] * 96
    )


def test_named_barriers_pair_a_producer_with_a_consumer():
    def kernel(out):
        slot, lane = cl.shared_array(32, cl.int32), cl.lane_index()
        for step in range(3):
            if cl.warp_index() == 0:
                slot[lane] = step * 100 + lane
                cl.barrier_arrive_block_aligned(64, 1)
                cl.barrier_sync_block(64, 2)
            else:
                cl.barrier_sync_block_aligned(64, 1)
                out[step, lane] = slot[31 - lane]
                cl.barrier_arrive_block(64, 2)

    out = zeros((3, 32))
    run(kernel, out, threads=64)
    np.testing.assert_array_equal(out, np.arange(3)[:, None] * 100 + LANES[::-1])


def test_syncwarp_orders_shared_memory():
    def rotated(lane):
        slots = cl.shared_array(32, cl.int32)
        slots[lane] = lane
        cl.syncwarp()
        return slots[(lane + 1) % 32]

    def kernel(out):
        out[cl.lane_index()] = rotated(cl.lane_index())

    out = zeros(32)
    run(kernel, out, threads=32)
    np.testing.assert_array_equal(out, np.roll(LANES, -1))


@pytest.mark.parametrize("order", ["SEQ_CST", "ACQ_REL"])
def test_the_last_block_sees_the_others_through_fences(order):
    def kernel(parts, finished, total):
        parts[cl.block_index(0)] = cl.block_index(0)
        cl.fence(order, "DEVICE")
        if cl.atomic_add(finished.pointer(), 1, memory_order="RELAXED") == cl.block_count(0) - 1:
            cl.memory_barrier(cl.MemoryScope.DEVICE)
            for block in range(cl.block_count(0)):
                total[0] += parts[block]

    total = zeros(1)
    run(kernel, zeros(20), zeros(1), total, blocks=20)
    assert total[0] == 190


def test_the_clock_advances():
    def kernel(out):
        start = cl.clock(cl.uint64)
        cl.nanosleep(1000)
        out[0] = cl.clock(cl.uint64) > start

    out = zeros(1)
    run(kernel, out)
    assert out[0] == 1


@pytest.mark.needs("sm_90a")
def test_registers_move_between_warpgroups():
    def kernel(out):
        if cl.warp_index() < 4:
            cl.setmaxregister_decrease(24)
        else:
            cl.setmaxregister_increase(232)
        out[cl.thread_index(0)] = 1

    out = zeros(384)
    run(cl.kernel(kernel, max_threads_per_block=384, min_blocks_per_sm=1), out, threads=384)
    assert out.all()
    with pytest.warns(cl.CudaLangWarning, match="has no effect"):
        run(kernel, out, threads=384)
