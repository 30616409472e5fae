"""The shapes of real kernels: each must give NumPy's answer, and ptxas must keep its wgmmas asynchronous."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import cudalang as cl
from support import array, compile_for, machine_code, run, zeros

pytestmark = pytest.mark.filterwarnings("error:ptxas")
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B
STAGES = 3
BF16 = cl.bfloat16


def descriptor(tile, leading=16):
    return cl.WgmmaSharedMemoryDescriptor(tile, leading, 1024, swizzle_mode=SWIZZLE).encode()


def store(out, first_row, values):
    rows, columns = cl.wgmma_coordinates(2 * len(values))
    for i in cl.static_iter(range(len(values))):
        out[first_row + rows[i], columns[i]] = values[i]


@cl.kernel(thread_count=384, min_blocks_per_sm=1)
def gemm(a, b, out, split: cl.Constant[int], from_zeros: cl.Constant[bool]):
    """out = a @ b.T in tiles of 128 × 256, with `split` accumulators in each of two consumer warpgroups."""
    a_map = cl.tensor_map_tiled(a, (64, 128), order="F", swizzle=SWIZZLE)
    b_map = cl.tensor_map_tiled(b, (64, 256), order="F", swizzle=SWIZZLE)
    a_tiles = cl.shared_array((STAGES, 128, 64), BF16, dynamic=True, alignment=1024)
    b_tiles = cl.shared_array((STAGES, 256, 64), BF16, dynamic=True, alignment=1024)
    full, empty = cl.shared_array(STAGES, cl.mbarrier), cl.shared_array(STAGES, cl.mbarrier)
    if cl.thread_index(0) == 0:
        for stage in cl.static_iter(range(STAGES)):
            cl.mbarrier_initialize(full.pointer(stage), 1)
            cl.mbarrier_initialize(empty.pointer(stage), 256)
        cl.fence_proxy_bidirectional("ASYNC")
    cl.syncthreads()
    group, steps, n = cl.warp_index(uniform=True) // 4, a.shape[1] // 64, 256 // split
    stage = phase = 0
    if group == 2:
        cl.setmaxregister_decrease(40)
        if cl.thread_index(0) == 256:
            for row in range(cl.block_index(0) * 128, a.shape[0], cl.block_count(0) * 128):
                for k in range(steps):
                    cl.mbarrier_wait_parity(empty.pointer(stage), phase ^ 1)
                    landed = full.pointer(stage)
                    cl.mbarrier_arrive_expect_transaction(landed, (128 + 256) * 128)
                    load = cl.copy_async_bulk_tensor_global_to_shared
                    load(a_map, (64 * k, row), a_tiles.pointer(stage), landed)
                    load(b_map, (64 * k, 0), b_tiles.pointer(stage), landed)
                    stage, phase = (0, phase ^ 1) if stage == STAGES - 1 else (stage + 1, phase)
    else:
        cl.setmaxregister_increase(232)
        a_first, b_first = descriptor(a_tiles.pointer((0, 64 * group))), descriptor(b_tiles)
        for row in range(cl.block_index(0) * 128, a.shape[0], cl.block_count(0) * 128):
            start = cl.Vector.fill(0.0, n // 2) if from_zeros else n
            sums = tuple(cl.wgmma_accumulator(start) for _ in cl.static_iter(range(split)))
            previous = 0
            for k in range(steps):
                cl.mbarrier_wait_parity(full.pointer(stage), phase)
                a_stage, b_stage = a_first + cl.uint32(stage * 1024), b_first + cl.uint32(stage * 2048)
                sums = cl.wgmma_fence(*sums) if split > 1 else (cl.wgmma_fence(*sums),)
                for j in cl.static_iter(range(4)):
                    more = from_zeros or j > 0 or k > 0
                    sums = tuple(
                        cl.wgmma(acc, a_stage + 2 * j, b_stage + 2 * j + 8 * n * i, BF16, accumulate=more)
                        for i, acc in enumerate(sums)
                    )
                cl.wgmma_commit_group()
                cl.wgmma_wait_group(1)
                if k > 0:
                    cl.mbarrier_arrive(empty.pointer(previous))
                previous = stage
                stage, phase = (0, phase ^ 1) if stage == STAGES - 1 else (stage + 1, phase)
            values = cl.wgmma_wait_group(0, *sums)
            cl.mbarrier_arrive(empty.pointer(previous))
            store(out, row + 64 * group, cl.Vector(*values) if split > 1 else values)


@dataclasses.dataclass(frozen=True)
class Softmax:
    """The running maximum and sum of a thread's two rows."""

    peak: cl.Vector
    total: cl.Vector

    def update(self, scores):
        peak = cl.maximum(self.peak, across_lanes(by_row(scores, "max"), cl.maximum))
        weights = cl.exp2(scores - per_element(peak, len(scores)), flush_to_zero=True)
        scale = cl.exp2(self.peak - peak, flush_to_zero=True)
        return Softmax(peak, self.total * scale + by_row(weights, "add")), weights, scale


def by_row(values, op):
    return cl.Vector(*(cl.Vector(values[at::4], values[at + 1 :: 4]).reduce(op) for at in (0, 2)))


def per_element(rows, length):
    return cl.Vector(*(rows[i // 2 % 2] for i in cl.static_iter(range(length))))


def across_lanes(values, combine):
    for distance in (1, 2):
        values = combine(values, cl.shfl_xor_sync(values, distance))
    return values


def issue_scores(q, keys):
    scores = cl.wgmma_fence(cl.wgmma_accumulator(128))
    for j in cl.static_iter(range(8)):
        step = j // 4 * 1024 + j % 4 * 2
        scores = cl.wgmma(scores, q + step, keys + step, BF16, accumulate=j > 0)
    cl.wgmma_commit_group()
    return scores


def issue_output(output, weights, values):
    acc, weights = cl.wgmma_fence(cl.wgmma_accumulator(output), weights)
    for j in cl.static_iter(range(8)):
        acc = cl.wgmma(acc, weights[8 * j : 8 * j + 8], values + 128 * j, BF16, transpose_b=True)
    cl.wgmma_commit_group()
    return acc


@cl.kernel(thread_count=256, min_blocks_per_sm=1)
def attention(q, k, v, out):
    """Base-2 softmax attention for 128 queries and up to 384 keys, of 128 features."""
    tiles = cl.shared_array((7, 2, 128, 64), BF16, dynamic=True, alignment=1024)
    landed, steps = cl.shared_array(1, cl.mbarrier).pointer(), k.shape[0] // 128
    maps = tuple(cl.tensor_map_tiled(x, (64, 128), order="F", swizzle=SWIZZLE) for x in (q, k, v))
    if cl.thread_index(0) == 0:
        cl.mbarrier_initialize(landed, 1)
        cl.fence_proxy_bidirectional("ASYNC")
        cl.mbarrier_arrive_expect_transaction(landed, (1 + 2 * steps) * 32768)
        for source, first, count in zip(maps, (0, 1, 4), (1, steps, steps), strict=True):
            for at in range(2 * count):
                tile = tiles.pointer((first + at // 2, at % 2))
                cl.copy_async_bulk_tensor_global_to_shared(source, (at % 2 * 64, at // 2 * 128), tile, landed)
    cl.syncthreads()
    cl.mbarrier_wait_parity(landed, 0)
    row = cl.warp_index(uniform=True) // 4 * 64
    queries, keys = descriptor(tiles.pointer((0, 0, row))), descriptor(tiles.pointer(1))
    values = descriptor(tiles.pointer(4), leading=16384)
    softmax, output = Softmax(cl.Vector.fill(-1e30, 2), cl.Vector.fill(0.0, 2)), cl.Vector.fill(0.0, 64)
    softmax, first, _ = softmax.update(cl.wgmma_wait_group(0, issue_scores(queries, keys)))
    weights = first.astype(BF16)
    for _ in range(1, steps):
        keys += 2048
        scores = issue_scores(queries, keys)
        acc = issue_output(output, weights, values)
        softmax, following, scale = softmax.update(cl.wgmma_wait_group(1, scores))
        output = cl.wgmma_wait_group(0, acc) * per_element(scale, 64)
        weights = following.astype(BF16)
        values += 2048
    output = cl.wgmma_wait_group(0, issue_output(output, weights, values))
    store(out, row, output * per_element(cl.rcp(across_lanes(softmax.total, cl.add)), 64))


def gemm_operands():
    random = np.random.default_rng(1)
    a, b = (array(random.integers(-4, 5, (256, 256)), BF16) for _ in range(2))
    return a, b, zeros((256, 256), cl.float32)


def attention_operands():
    random = np.random.default_rng(2)
    q, k, v = (array(random.normal(0, 0.6, (rows, 128)), BF16) for rows in (128, 384, 384))
    return q, k, v, zeros((128, 128), cl.float32)


def assert_asynchronous(result, tmp_path, group_sizes):
    """Each group is one run of HGMMAs, between which only descriptors are prepared, without carries."""
    assert result.resources.spill_store_bytes == result.resources.local_bytes == 0
    code = machine_code(result, tmp_path)
    multiplies = [at for at, line in enumerate(code) if "HGMMA" in line]
    assert len(multiplies) == sum(group_sizes)
    closing = [count for count, at in enumerate(multiplies, 1) if "gsb0" in code[at]]
    assert closing == list(itertools.accumulate(group_sizes))
    for first, last in itertools.pairwise([0, *closing]):
        between = "\n".join(code[multiplies[first] : multiplies[last - 1]])
        assert not re.search(r"WARPGROUP|\bMOV R\d+, R\d|IMAD\.MOV\S* R\d+, RZ, RZ, R\d|IADD3\.X", between)
    return "\n".join(code)


VARIANTS = pytest.mark.parametrize(("split", "from_zeros"), [(1, False), (2, True)])


@VARIANTS
def test_gemm_stays_asynchronous(split, from_zeros, tmp_path):
    result = compile_for("sm_90a", gemm, *gemm_operands(), split, from_zeros)
    assert_asynchronous(result, tmp_path, [4 * split])


def test_attention_stays_asynchronous(tmp_path):
    code = assert_asynchronous(compile_for("sm_90a", attention, *attention_operands()), tmp_path, [8] * 4)
    beside_the_second_product = code.split("gsb0, 0x1")[1].split("gsb0, 0x0")[0]
    assert beside_the_second_product.count("MUFU.EX2") >= 64


@VARIANTS
@pytest.mark.needs("sm_90a")
def test_gemm(split, from_zeros):
    a, b, out = gemm_operands()
    run(gemm, a, b, out, split, from_zeros, threads=384)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32).T)


@pytest.mark.needs("sm_90a")
def test_attention():
    *inputs, out = attention_operands()
    run(attention, *inputs, out, threads=256)
    q, k, v = (x.astype(np.float64) for x in inputs)
    weights = np.exp2(q @ k.T)
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=5e-3)
