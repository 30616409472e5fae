"""Every kind of producer relays tiles to every kind of consumer, through rings of every length."""

import os
import zlib

import numpy as np
import pytest

import cudalang as cl
from cudalang import pipeline
from cudalang.pipeline import CpAsync, Threads, Tma, Warps, Wgmma
from support import ON_GPU, run, zeros

TILE = 128  # float16 elements: an 8 × 16 operand of wgmma
BYTES = 2 * TILE
SEEDS = int(os.environ.get("CUDALANG_TEST_SEEDS", "2"))  # for each case


def threads_of(agent):
    return (32 if agent.whole_warp else 1) if isinstance(agent, Tma) else agent.count * agent.size


def senders_of(shape, multicast):
    """For each rank, the ranks whose data make up its tile, in equal parts. Each axis shares one operand."""
    ranks = np.arange(np.prod(shape)).reshape(shape[::-1])
    if isinstance(multicast, bool):
        return [list(ranks.flat) if multicast else [rank] for rank in ranks.flat]
    lines = [(ranks[y, :], ranks[:, x]) for y, x in np.ndindex(ranks.shape)]
    return [np.concatenate([line[axis] for axis in multicast]).tolist() for line in lines]


def load_with_tma(agent, source, tile, barrier):
    if agent.multicast is False:
        cl.copy_async_bulk_global_to_shared(tile.pointer(), source.pointer(), BYTES, barrier)
        return
    axes = (None,) if agent.multicast is True else agent.multicast
    for operand, axis in enumerate(axes):
        place = cl.block_rank_in_cluster() if axis is None else cl.block_in_cluster_index(axis)
        peers = cl.block_in_cluster_count(axis or 0)
        length = TILE // len(axes) // peers
        start = (operand * peers + place) * length
        destination = cl.address_space_cast(tile.pointer(start), "SHARED_CLUSTER")
        cl.copy_async_bulk_global_to_shared(
            destination,
            source.pointer(start),
            2 * length,
            barrier,
            multicast_mask=pipeline.multicast_mask(axis),
        )


def fill(agent, thread, source, tile, stage):
    if isinstance(agent, Tma):
        if stage.elected:
            load_with_tma(agent, source, tile, stage.barrier)
    elif isinstance(agent, CpAsync):
        for at in range(2 * thread, TILE, 2 * agent.count):
            cl.copy_async_global_to_shared(tile.pointer(at), source.pointer(at), 4)
    else:
        for at in range(thread, TILE, threads_of(agent)):
            tile[at] = source[at]


def drain(agent, thread, tile, out, stage):
    if isinstance(agent, Tma):
        if stage.elected:
            cl.copy_async_bulk_shared_to_global(out.pointer(), tile.pointer(), BYTES)
    elif isinstance(agent, Wgmma):  # multiplies the tile by the identity; the last warpgroup keeps the result
        rows, columns = cl.wgmma_coordinates(16, cl.float16)
        acc, identity = cl.wgmma_fence(cl.wgmma_accumulator(8), (rows == columns).astype(cl.float16))
        operand = cl.WgmmaSharedMemoryDescriptor(tile, 128, 128).encode()
        acc = cl.wgmma(acc, identity, operand, cl.float16, accumulate=False)
        cl.wgmma_commit_group()
        for k, n, value in zip(*cl.wgmma_coordinates(8), cl.wgmma_wait_group(0, acc), strict=True):
            if k < 16 and thread // 128 == agent.count - 1:
                out[k // 8 * 64 + n * 8 + k % 8] = value
    else:
        for at in range(TILE - 1 - thread, -1, -threads_of(agent)):
            out[at] = tile[at]


@cl.kernel(block_in_cluster_count=lambda cluster: cluster)
def relay(
    source,
    out,
    trips,
    stages: cl.Constant,
    producer: cl.Constant,
    consumer: cl.Constant,
    cluster: cl.Constant,
    eager: cl.Constant,
):
    tiles = cl.shared_array((stages, TILE), cl.float16, alignment=128)
    ring = pipeline.create(stages, producer, consumer)
    consumers, producers = pipeline.warp_roles(*[cl.cdiv(threads_of(x), 32) for x in (consumer, producer)])
    block, state = cl.block_index(1) * cl.block_count(0) + cl.block_index(0), ring.start()
    if producers.active and producers.thread_index < threads_of(producer):
        for trip in range(trips):
            stage = ring.acquire(state, eager and ring.try_acquire(state))
            fill(producer, producers.thread_index, source[block, trip], tiles[stage.index], stage)
            ring.commit(stage)
            state = state.advance()
        ring.producer_tail(state)
    elif consumers.active and consumers.thread_index < threads_of(consumer):
        for trip in range(trips):
            stage = ring.wait(state, eager and ring.try_wait(state))
            drain(consumer, consumers.thread_index, tiles[stage.index], out[block, trip], stage)
            ring.release(stage)
            state = state.advance()
        if isinstance(consumer, Tma):
            cl.copy_async_bulk_wait_group(0)


def streams(*case, arch="sm_90a", count=SEEDS):
    """The GPU if there is one, and simulators whose seeds differ from those of other cases."""
    first = zlib.crc32(repr(case).encode())
    return [cl.default_stream()] * ON_GPU + [cl.Simulator(arch, seed=first + at) for at in range(count)]


def check_relay(stages, producer, consumer, cluster=None, eager=False, trip_counts=None, arch="sm_90a"):
    shape = cluster or (1, 1)
    senders = senders_of(shape, getattr(producer, "multicast", False))
    threads = sum(cl.cdiv(threads_of(agent), 32) * 32 for agent in (producer, consumer))
    trip_counts, case = trip_counts or [2 * stages + 1], (stages, producer, consumer, cluster)
    count = cl.cdiv(SEEDS, len(trip_counts))
    for trips, stream in [(n, s) for n in trip_counts for s in streams(n, *case, arch=arch, count=count)]:
        source = (
            np.random.default_rng(trips).integers(1, 2048, (len(senders), trips + 1, TILE)).astype(np.float16)
        )
        out, expected = np.zeros_like(source), np.zeros_like(source)
        for rank, ranks in enumerate(senders):
            for sender, part in zip(ranks, np.split(np.arange(TILE), len(ranks)), strict=True):
                expected[rank][:trips, part] = source[sender][:trips, part]
        arguments = (source, out, trips, stages, producer, consumer, cluster, eager)
        run(relay, *arguments, blocks=shape, threads=threads, stream=stream)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("stages", range(1, 9))
def test_stages_trips_and_clusters(stages, size):
    check_relay(
        stages, Tma(BYTES, multicast=True), Wgmma(1), (size, 1), trip_counts=[stages - 1, 2 * stages + 1]
    )


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize("consumer", [Threads(40), Warps(2), Wgmma(2), Tma(), Tma(whole_warp=True)], ids=repr)
@pytest.mark.parametrize(
    "producer", [Threads(40), Warps(2), CpAsync(40), Tma(BYTES), Tma(BYTES, whole_warp=True)], ids=repr
)
def test_every_pair_of_agents(producer, consumer):
    check_relay(2, producer, consumer)


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize(
    ("cluster", "axes", "consumer"),
    [
        ((2, 2), (0, 1), Wgmma(2)),
        ((2, 2), (0, 1), Threads(8)),
        ((2, 2), (1,), Warps(2)),
        ((2, 2), (0,), Tma(whole_warp=True)),
        ((4, 1), True, Warps(1)),
        ((2, 1), True, Tma()),
        ((2, 1), False, Warps(1)),
    ],
    ids=repr,
)
def test_multicast_along_axes(cluster, axes, consumer):
    check_relay(3, Tma(BYTES, multicast=axes), consumer, cluster)


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("producer", [Warps(1), CpAsync(32)], ids=repr)
def test_before_hopper(producer, eager):
    check_relay(3, producer, Threads(32), eager=eager, trip_counts=[2, 3, 7], arch="sm_80")


@pytest.mark.needs("sm_90a")
def test_try_variants_in_a_cluster():
    check_relay(2, Tma(BYTES, multicast=True), Warps(2), (2, 1), eager=True)


@pytest.mark.needs("sm_80")
def test_try_variants_tell_the_truth():
    def kernel(out):
        ring = pipeline.create(1, Threads(1), Threads(1))
        first = ring.start()

        def record(row):
            out[row, 0], out[row, 1] = ring.try_wait(first), ring.try_acquire(first.advance())

        out[3, 0] = out[3, 1] = ring.try_acquire(first)
        record(0)
        ring.commit(ring.acquire(first))
        record(1)
        ring.release(ring.wait(first))
        record(2)

    run(kernel, out := zeros((4, 2)))
    assert out.tolist() == [[0, 0], [1, 0], [1, 1], [1, 1]]


@pytest.mark.parametrize("stages", [1, 3, 4])
def test_states_count_stages_and_laps(stages):
    def kernel(out):
        steps, state = cl.thread_index(0), pipeline.State(stages)
        for _ in range(steps):
            state = state.advance()
        for at, reached in enumerate([state.advance(5), pipeline.State(stages).advance(5).advance(steps)]):
            out[at, steps, 0], out[at, steps, 1] = reached.index, reached.phase

    run(kernel, out := zeros((2, 20, 2)), threads=20)
    assert out.tolist() == [[[step % stages, step // stages % 2] for step in range(5, 25)]] * 2


@pytest.mark.needs("sm_90")
def test_explicit_counts_and_bytes():
    """Two loaders share each stage, with copies of varying length; of two readers, one arrives twice."""

    def kernel(source, out):
        tiles = cl.shared_array((2, 2, 16), cl.int32, alignment=16)
        ring = pipeline.create(2, Tma(64), Threads(2), full_count=2, empty_count=3)
        (loads, half), state = divmod(cl.warp_index(), 2), ring.start()
        for trip in range(4 if cl.lane_index() == 0 else 0):
            if loads:
                size = 16 * (trip + 1)
                stage = ring.acquire(state, bytes=size)
                tile = tiles.pointer((stage.index, half))
                cl.copy_async_bulk_global_to_shared(tile, source.pointer((trip, half)), size, stage.barrier)
            else:
                stage = ring.wait(state)
                out[trip, half] = tiles[stage.index, 1 - half, 4 * trip + 3]
                ring.release(stage)
                if half:
                    cl.mbarrier_arrive(ring.empty_barrier(stage))
            state = state.advance()

    source = np.arange(128, dtype=np.int32).reshape(4, 2, 16)
    for stream in streams():
        run(kernel, source, out := zeros((4, 2)), threads=128, stream=stream)
        assert out.tolist() == [source[trip, ::-1, 4 * trip + 3].tolist() for trip in range(4)]


@pytest.mark.needs("sm_90")
def test_arrival_masks():
    @cl.kernel(block_in_cluster_count=(2, 2))
    def kernel(out):
        for at, axes in enumerate([False, True, (0,), (1,), (0, 1)]):
            ring = pipeline.create(1, Tma(16, multicast=axes), Threads(1), synchronize=False)
            out[at, cl.block_rank_in_cluster()] = ring.arrival_mask
        pipeline.sync()

    run(kernel, out := zeros((5, 4)), blocks=(2, 2))
    assert out.tolist() == [[1, 2, 4, 8], [15] * 4, [3, 3, 12, 12], [5, 10, 5, 10], [7, 11, 13, 14]]


def launch_and_reuse(tail, seed):
    """A consumer overwrites the stage that all have read."""

    def kernel(out):
        cell = cl.shared_array(1, cl.int32)
        ring = pipeline.create(1, Threads(1), Warps(2))
        if cl.thread_index(0) == 0:
            stage = ring.acquire(ring.start())
            cell[0] = 7
            ring.commit(stage)
        stage = ring.wait(ring.start())
        out[cl.thread_index(0)] = cell[0]
        ring.release(stage)
        if tail:
            ring.consumer_tail(ring.start().advance())
        if cl.thread_index(0) == 0:
            cell[0] = 8

    run(kernel, out := zeros(64), threads=64, stream=cl.Simulator(seed=seed))
    return out


@pytest.mark.parametrize("seed", range(3))
def test_consumer_tail_frees_the_memory(seed):
    assert (launch_and_reuse(True, seed) == 7).all()
    with pytest.raises(cl.RaceError):
        launch_and_reuse(False, seed)


def test_a_cluster_needs_the_producer_tail(monkeypatch):
    monkeypatch.setattr(pipeline.Pipeline, "producer_tail", lambda self, state: None)
    source = np.ones((2, 1, TILE), np.float16)
    arguments = (source, source.copy(), 1, 2, Tma(BYTES, multicast=True), Warps(1), (2, 1), False)
    with pytest.raises(cl.SimulationError):
        for seed in range(3):
            run(relay, *arguments, blocks=2, threads=64, stream=cl.Simulator(seed=seed))
