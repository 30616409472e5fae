"""Products on Hopper with few rows or few tiles. A block takes one part of K for one tile.

The blocks of a cluster add their parts through shared memory. With more parts than that, each block stores
its sums in a workspace, for `partial_sums` to add. It computes the transpose, since `wgmma` has 64 rows but
may have 8 columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels import operands
from cudalang.kernels.matmul import batches, partial_sums
from cudalang.kernels.matmul.epilogue import bind_epilogue, sum_type
from cudalang.kernels.matmul.partial_sums import RUN
from cudalang.kernels.matmul.rings import SLAB, Operand, start_step
from cudalang.layouts.mma import FP8
from cudalang.layouts.shared_tiles import BANK_ROW

LARGEST_CLUSTER = 8


@dataclass(frozen=True)
class SplitTiling:
    rows: int  # of the result, from 8
    columns: int  # 64 for each warpgroup
    kibibytes: int  # of shared memory

    @property
    def warpgroups(self) -> int:
        return self.columns // SLAB

    def stages(self, has_k_major_a: bool) -> int:
        loaded_rows = self.rows if has_k_major_a else int(cl.cdiv(self.rows, SLAB)) * SLAB
        return self.kibibytes * 1024 // ((loaded_rows + self.columns) * BANK_ROW)


@cl.kernel(thread_count=lambda tiling: 128 * tiling.warpgroups + 32)
def split_gemm(
    a: Any,
    b: Any,
    outs: Any,
    epilogue_args: tuple[Any, ...],
    epilogue: cl.Constant[Any],
    k_major: cl.Constant[tuple[bool, bool]],
    tiling: cl.Constant[SplitTiling],
    ranks: cl.Constant[int],
    at_once: cl.Constant[bool],
) -> None:
    """`ranks` is the cluster's size, rounded up to a power of 2. If 1, `outs` has a matrix for each part.

    The grid is parts by tiles down by tiles across. Without clusters the parts come last: L2 serves
    neighbouring blocks that read the same lines at once.
    """
    height, width, dtype, stages = tiling.rows, tiling.columns, sum_type(a.dtype), tiling.stages(k_major[0])
    axes = (2, 0, 1) if ranks == 1 else (0, 1, 2)
    memory = cl.shared_array(tiling.kibibytes * 256, dtype, dynamic=True, alignment=1024)
    of_a = Operand.of(a, 1, k_major[0], height, 1, stages, memory.pointer())
    after_a = memory.pointer(stages * of_a.stage_bytes // 4)
    of_b = Operand.of(b, 0, k_major[1], width, 1, stages, after_a)
    # The sums take the ring's place, with padding against bank conflicts.
    tile = cl.Array.from_parts(memory.pointer(), (height, width), (width + 4, 1))
    consumers, producers = pipeline.warp_roles(4 * tiling.warpgroups, 1)
    if producers.elect():
        cl.prefetch_tensor_map(of_a.tensor_map)
        cl.prefetch_tensor_map(of_b.tensor_map)
    source = pipeline.Tma(of_a.stage_bytes, of_b.stage_bytes)
    ring = pipeline.create(stages, source, pipeline.Wgmma(tiling.warpgroups))
    each, longer = divmod(
        cl.cdiv(cl.int32(a.shape[1]), of_a.tiles.shape[2]), cl.int32(cl.block_count(axes[0]))
    )
    part, top, left = (
        cl.int32(cl.block_index(axis)) * size for axis, size in zip(axes, (1, height, width), strict=True)
    )
    # The last tiles move back to end with the matrix, and store only what is their own.
    back = max(top - of_a.last_start(height), 0), max(left - of_b.last_start(width), 0)
    first, steps = part * each + min(part, longer), each + (part < longer)
    cl.grid_dependency_control_launch_dependents()
    cl.grid_dependency_control_wait()
    sums = cl.Vector.fill(dtype(0), height // 2)
    if consumers.active:
        sums = _multiply((of_b, of_a), ring, steps, consumers.warpgroup_index * SLAB, tiling)
    elif producers.elect():
        state = ring.start()
        for step in cl.range(first, first + steps, unroll=1):
            stage, state = ring.acquire(state), state.advance()
            of_b.load(stage, (), left - back[1], step)
            of_a.load(stage, (), top - back[0], step)
    cl.syncthreads()  # the ring has been read
    if consumers.active:
        for value, column, row in zip(sums, *cl.wgmma_coordinates(height), strict=True):
            tile[row, consumers.warpgroup_index * SLAB + column] = value
    finish, out = bind_epilogue(epilogue, epilogue_args), outs[part if ranks == 1 else 0]
    tile = cl.Array.from_parts(tile.pointer(back), tile.shape, tile.strides)
    if ranks == 1:
        cl.syncthreads()
        _add_over_cluster(tile, out, (top, left), finish, ranks, at_once)
    else:
        cl.barrier_sync_cluster()
        _add_over_cluster(tile, out, (top, left), finish, ranks, at_once)
        cl.barrier_arrive_cluster(memory_order="RELAXED")  # no block may exit while another reads its tile
        cl.barrier_wait_cluster()


def _multiply(pair: Any, ring: pipeline.Pipeline, steps: Any, row: Any, tiling: SplitTiling) -> Any:
    state, dtype = ring.start(), pair[0].tiles.dtype
    if dtype in FP8:  # as in wgmma.py, each step starts from zero
        sums: Any = cl.Vector.fill(0.0, tiling.rows // 2)
        for _ in cl.range(steps, unroll=1):
            product = start_step(cl.wgmma_accumulator(tiling.rows), pair, ring.wait(state), (row, 0), False)
            sums += cl.wgmma_wait_group(0, product)
            ring.release(state)
            state = state.advance()
        return sums
    running, previous = cl.wgmma_accumulator(tiling.rows, sum_type(dtype)), state
    for step in cl.range(max(steps, 1), unroll=1):
        running = start_step(running, pair, ring.wait(state), (row, 0), step > 0)
        cl.wgmma_wait_group(1)
        if step > 0:
            ring.release(previous)
        previous, state = state, state.advance()
    return cl.wgmma_wait_group(0, running)


def _add_over_cluster(tile: Any, out: Any, corner: Any, finish: Any, ranks: int, at_once: bool) -> None:
    """Each block stores a share of the tile. A thread keeps as many loads in flight for any cluster."""
    (top, left), runs, threads = corner, tile.shape[1] // RUN, cl.thread_count(0)
    own, blocks = (0, 1) if ranks == 1 else (cl.block_in_cluster_index(0), cl.block_in_cluster_count(0))
    count, stride = min(cl.int32(len(out)) - top, tile.shape[0]) * runs, cl.int32(blocks * threads)

    def is_inside(index: Any) -> Any:
        return (index < count) & (left + index % runs * RUN < out.shape[1])

    def total(index: Any) -> Any:
        own = tile.pointer((index // runs, index % runs * RUN))
        tiles = (
            [own]
            if ranks == 1
            else [cl.map_shared_to_cluster(own, min(at, blocks - 1)) for at in range(ranks)]
        )
        masks = [is_inside(index) & (2 * at <= ranks or at < blocks) for at in range(ranks)]
        parts = [
            each.load(count=RUN, alignment=16, mask=mask) for each, mask in zip(tiles, masks, strict=True)
        ]
        return sum(parts[1:], parts[0])

    together = LARGEST_CLUSTER // ranks
    for first in cl.range(cl.int32(own * threads + cl.thread_index(0)), count, together * stride, unroll=1):
        indices = [first + at * stride for at in range(together)]
        for index, sums in zip(indices, [total(index) for index in indices], strict=True):
            if is_inside(index):
                partial_sums.store_run(
                    sums, out, top + index // runs, left + index % runs * RUN, finish, at_once
                )


def launch(
    stream: Any,
    a: Any,
    b: Any,
    out: Any,
    k_major: tuple[bool, bool],
    epilogue: cl.Constant[Any],
    epilogue_args: Any,
    tiling: SplitTiling,
    parts: int,
    is_in_cluster: bool,
) -> None:
    """K has at least a step for each part. Parts whose cluster does not fit the GPU use a workspace."""
    tiles = cl.cdiv(out.shape[0], tiling.rows), cl.cdiv(out.shape[1], tiling.columns)
    if is_in_cluster:
        outs, at_once = batches.with_axis(out, 0), partial_sums.has_whole_runs(out)
        ranks = 1 << (parts - 1).bit_length()
        arguments = a, b, outs, epilogue_args, epilogue, k_major, tiling, ranks, at_once
        if parts == 1 or operands.resident_clusters(stream, split_gemm, arguments, None, parts):
            options: Any = {"block_in_cluster_count": parts, "programmatic_dependent_launch": True}
            cl.launch(
                stream, (*tiles, 1) if parts == 1 else (parts, *tiles), None, split_gemm, arguments, **options
            )
            return
    partials = partial_sums.create_partials(out, parts, stream)
    arguments = a, b, partials, (), None, k_major, tiling, 1, True
    cl.launch(stream, (*tiles, parts), None, split_gemm, arguments, programmatic_dependent_launch=True)
    partial_sums.add_partials(stream, partials, out, epilogue, epilogue_args)
