"""A kernel takes no more instructions with a pipeline than with mbarriers by hand."""

import re
from collections import Counter

import pytest

import cudalang as cl
from cudalang import pipeline
from support import compile_for, machine_code, zeros

STEP = 64
STAGE_BYTES = 2 * 128 * STEP * 2


def make_tiles(a, b, stages):
    maps = tuple(cl.tensor_map_tiled(x, (STEP, 128), order="F", swizzle="SWIZZLE_128B") for x in (a, b))
    return maps, cl.shared_array((stages, 2, 128, STEP), cl.float16, dynamic=True, alignment=1024)


def load(maps, tiles, k, barrier):
    for at, tensor_map in enumerate(maps):
        cl.copy_async_bulk_tensor_global_to_shared(tensor_map, (k, 0), tiles.pointer(at), barrier)


def multiply(acc, tiles):
    a, b = (cl.WgmmaSharedMemoryDescriptor(tiles[at], 16, 1024, swizzle_mode="SWIZZLE_128B") for at in (0, 1))
    acc = cl.wgmma(cl.wgmma_fence(cl.wgmma_accumulator(acc)), a.encode(), b.encode(), cl.float16)
    cl.wgmma_commit_group()
    return cl.wgmma_wait_group(0, acc)


def with_pipeline(a, b, out, stages: cl.Constant, cluster: cl.Constant):
    maps, tiles = make_tiles(a, b, stages)
    ring = pipeline.create(stages, pipeline.Tma(*maps, multicast=cluster > 1), pipeline.Wgmma(2))
    consumers, producer = pipeline.warp_roles(8, 1)
    state = ring.start()
    if consumers.active:
        acc = cl.Vector.fill(0.0, 4)
        for _ in range(0, a.shape[1], STEP):
            stage = ring.wait(state)
            acc = multiply(acc, tiles[stage.index])
            ring.release(stage)
            state = state.advance()
        out.pointer(4 * cl.thread_index(0)).store(acc)
    elif producer.elect():
        for k in range(0, a.shape[1], STEP):
            stage = ring.acquire(state)
            load(maps, tiles[stage.index], k, stage.barrier)
            ring.commit(stage)
            state = state.advance()
        ring.producer_tail(state)


def by_hand(a, b, out, stages: cl.Constant, cluster: cl.Constant):
    maps, tiles = make_tiles(a, b, stages)
    full, empty = cl.shared_array(stages, cl.mbarrier), cl.shared_array(stages, cl.mbarrier)
    thread = cl.thread_index(0)
    if thread == 0:
        for at in cl.static_iter(range(stages)):
            cl.mbarrier_initialize(full.pointer(at), 1)
            cl.mbarrier_initialize(empty.pointer(at), 2 * cluster)
    cl.fence("RELEASE", "CLUSTER", restriction=cl.FenceRestriction.mbarrier_initialize())
    if cluster > 1:
        cl.barrier_arrive_cluster(memory_order="RELAXED")
    cl.syncthreads()
    if cluster > 1:
        cl.barrier_wait_cluster()

    def advance(stage, phase):
        if stages == 4:
            return (stage + 1) & 3, phase ^ ((stage + 1) >> 2 & 1)
        wraps = stage == stages - 1
        return 0 if wraps else stage + 1, phase ^ wraps

    warp, stage, phase = cl.warp_index(uniform=True), 0, 0
    if cl.uint32(warp) < 8:
        acc = cl.Vector.fill(0.0, 4)
        for _ in range(0, a.shape[1], STEP):
            cl.mbarrier_wait_parity(full.pointer(stage), phase, time_hint=None)
            acc = multiply(acc, tiles[stage])
            if thread % 128 < cluster:
                barrier = empty.pointer(stage)
                cl.mbarrier_arrive(
                    cl.map_shared_to_cluster(barrier, thread % 128) if cluster > 1 else barrier
                )
            stage, phase = advance(stage, phase)
        out.pointer(4 * thread).store(acc)
    elif warp == 8 and cl.elect_sync():
        for k in range(0, a.shape[1], STEP):
            cl.mbarrier_wait_parity(empty.pointer(stage), phase ^ 1, time_hint=None)
            cl.mbarrier_arrive_expect_transaction(full.pointer(stage), STAGE_BYTES)
            load(maps, tiles[stage], k, full.pointer(stage))
            stage, phase = advance(stage, phase)
        for _ in cl.static_iter(range(stages)):
            cl.mbarrier_wait_parity(empty.pointer(stage), phase ^ 1, time_hint=None)
            stage, phase = advance(stage, phase)


def ptx_opcodes(result):
    return Counter(re.findall(r"^\s+(?:@\S+\s+)?([a-z][\w.:]+)\s.*;", result.ptx, re.MULTILINE))


def machine_opcodes(result, tmp_path):
    opcodes = (re.match(r"(?:@\S+\s+)?(\w+)", line)[1] for line in machine_code(result, tmp_path))
    return Counter(opcode for opcode in opcodes if opcode != "NOP")


@pytest.mark.parametrize(("stages", "cluster"), [(3, 1), (4, 2)])
def test_no_more_instructions_than_by_hand(stages, cluster, tmp_path):
    operand = zeros((128, 256), cl.float16)
    arguments = (operand, operand, zeros(1024, cl.float32), stages, cluster)
    kernel = cl.kernel(thread_count=288, block_in_cluster_count=cluster)
    results = [compile_for("sm_90a", kernel(function), *arguments) for function in (with_pipeline, by_hand)]
    assert ptx_opcodes(results[0]) == ptx_opcodes(results[1])
    assert results[0].resources.registers <= results[1].resources.registers

    # ptxas may keep the phase in a uniform register in one and not in the other.
    ours, theirs = (machine_opcodes(result, tmp_path) for result in results)
    assert ours.total() <= theirs.total()
    for opcode in ("SYNCS", "UTMALDG", "HGMMA", "BRA", "BAR"):
        assert ours[opcode] == theirs[opcode] > 0
