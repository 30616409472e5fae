"""Matrix multiplication on Hopper: a persistent kernel in which one thread feeds the others through TMA.

Each consumer warpgroup owns 64 rows of a tile. The blocks of a cluster work on tiles above each other, and
each loads its share of B for all of them. The matrices of a batch follow each other in one sequence of tiles.

The tensor cores keep only 13 bits of a sum of fp8 products. So each step of those starts from zero, and
ordinary additions promote it to float32 while the other warpgroup multiplies.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels.matmul import batches
from cudalang.kernels.matmul.epilogue import apply_epilogue, sum_type
from cudalang.kernels.matmul.rings import SLAB, Operand, map_of, start_step
from cudalang.layouts.mma import WARP_ROWS
from cudalang.layouts.shared_tiles import BANK_ROW, Panels

STAGING_BUFFERS = 2
_SHARED_BYTES = 226 * 1024  # a block's, less the mbarriers
_MAX_STAGES = 8


@dataclass(frozen=True)
class WgmmaTiling:
    warpgroups: int
    columns: int
    cluster: int
    overlap_stores: bool = False  # store each tile during the first steps of the next
    strips: int = 0  # for fp8: a step is promoted in this many parts, so that one fits beside the sums

    @property
    def rows(self) -> int:
        return self.warpgroups * SLAB

    @property
    def chunks(self) -> int:
        return int(cl.cdiv(self.columns, SLAB))

    @property
    def stages(self) -> int:
        staging = self.rows * BANK_ROW * STAGING_BUFFERS
        return min((_SHARED_BYTES - staging) // ((self.rows + self.chunks * SLAB) * BANK_ROW), _MAX_STAGES)


def _staged_chunk(width: int, dtype: cl.DType) -> Panels:
    return Panels.of((WARP_ROWS, width), dtype, swizzled=width == SLAB)


@dataclass(frozen=True)
class Staging:
    """Stores a warp's 16 rows of a tile through shared memory and TMA, in chunks of 64 columns or fewer."""

    maps: dict[int, Any]  # by a chunk's width
    buffers: Any

    @staticmethod
    def of(out: Any, tiling: WgmmaTiling) -> Staging:
        maps = {
            width: map_of(out, (width, WARP_ROWS), 1, swizzle=_staged_chunk(width, out.dtype).swizzle)
            for width in (SLAB, tiling.columns % SLAB or SLAB)
        }
        shape = (tiling.rows // WARP_ROWS, STAGING_BUFFERS, WARP_ROWS * SLAB)
        return Staging(maps, cl.shared_array(shape, out.dtype, dynamic=True, alignment=1024))

    def store(
        self, warp: Any, values: Any, chunk: int, batch: tuple[Any, ...], row: Any, column: Any
    ) -> None:
        chunks, lane = cl.cdiv(len(values), SLAB // 2), cl.lane_index()
        values = values[chunk * SLAB // 2 : (chunk + 1) * SLAB // 2]
        width, buffer = 2 * len(values), self.buffers[warp, chunk % STAGING_BUFFERS]
        # After an odd number of chunks, the next tile's first goes to the buffer that was used last.
        cl.copy_async_bulk_wait_group(0 if chunk == 0 and chunks % 2 else 1, read=True)
        cl.syncwarp()
        for part in cl.static_iter(range(width // 16)):
            piece = _staged_chunk(width, values.dtype).swizzled_chunk(2 * part + lane // 16, lane % 8)
            address = buffer.pointer(lane % 16 * width + piece * 8)
            cl.store_matrix(address, values[8 * part : 8 * part + 8], shape="M8N8")
        cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
        cl.syncwarp()
        if cl.elect_sync():
            corner = (column + chunk * SLAB, row + warp * WARP_ROWS, *batch)
            cl.copy_async_bulk_tensor_shared_to_global(buffer.pointer(), self.maps[width], corner)
        cl.copy_async_bulk_commit_group()


@cl.kernel(
    thread_count=lambda tiling: 128 * (tiling.warpgroups + 1),
    block_in_cluster_count=lambda tiling: tiling.cluster,
    min_blocks_per_sm=1,
)
def gemm(
    a: Any,
    b: Any,
    out: Any,
    epilogue_args: tuple[Any, ...],
    epilogue: cl.Constant[Any],
    k_major: cl.Constant[tuple[bool, bool]],
    tiling: cl.Constant[WgmmaTiling],
    staged: cl.Constant[bool],
) -> None:
    left = Operand.of(a, 1, k_major[0], tiling.rows, 1, tiling.stages)
    right = Operand.of(b, 0, k_major[1], tiling.columns, tiling.cluster, tiling.stages)
    staging = Staging.of(out, tiling) if staged else None
    consumers, producers = pipeline.warp_roles(4 * tiling.warpgroups, 4)
    if producers.elect():
        cl.prefetch_tensor_map(left.tensor_map)
        cl.prefetch_tensor_map(right.tensor_map)
    source = pipeline.Tma(left.stage_bytes, right.stage_bytes, multicast=tiling.cluster > 1)
    ring = pipeline.create(tiling.stages, source, pipeline.Wgmma(tiling.warpgroups))
    height, width = cl.int32(out.shape[-2]), cl.int32(out.shape[-1])
    grid = pipeline.TileScheduler(
        cl.cdiv(height, tiling.rows * tiling.cluster), cl.cdiv(width, tiling.columns)
    )
    stack = tuple(cl.int32(size) for size in out.shape[:-2])
    schedule = pipeline.TileScheduler(batches.product((*stack, grid.rows)), grid.columns)
    steps = cl.cdiv(cl.int32(a.shape[-1]), left.tiles.shape[2])
    # All of the above overlaps the end of the previous kernel in the stream.
    cl.grid_dependency_control_launch_dependents()
    cl.grid_dependency_control_wait()

    def corner(index: Any) -> tuple[tuple[Any, ...], Any, Any]:
        *batch, within = batches.unravel(index, (*stack, grid.rows * grid.columns))
        down, across = grid.tile(within)
        row = (down * tiling.cluster + cl.block_in_cluster_index(0)) * tiling.rows
        return tuple(batch), row, across * tiling.columns

    def produce() -> None:
        state = ring.start()
        for index in schedule.indices():
            batch, row, column = corner(index)
            in_a, in_b = batches.place_in(a, batch), batches.place_in(b, batch)
            for step in cl.range(steps, unroll=1):
                stage = ring.acquire(state)
                left.load(stage, in_a, row, step)
                right.load(stage, in_b, column, step)
                state = state.advance()
        ring.producer_tail(state)

    def multiply(acc: Any, stage: pipeline.Stage, accumulate: Any, column: int = 0) -> Any:
        return start_step(acc, (left, right), stage, (consumers.warpgroup_index * SLAB, column), accumulate)

    def promote(sums: Any, stage: pipeline.Stage) -> Any:
        span = tiling.columns // tiling.strips
        strips: list[Any] = []
        for first in cl.static_iter(range(0, tiling.columns, span)):
            product = cl.wgmma_wait_group(0, multiply(cl.wgmma_accumulator(span), stage, False, first))
            if first + span == tiling.columns:
                ring.release(stage)
            strips = [*strips, sums[first // 2 :][: span // 2] + product]
        return cl.Vector(*strips)

    def store_all(values: Any, batch: tuple[Any, ...], row: Any, column: Any) -> None:
        assert staging is not None
        for chunk in cl.static_iter(range(tiling.chunks)):
            staging.store(consumers.warp_index, values, chunk, batch, row, column)

    def consume() -> None:
        state, overlapped = ring.start(), tiling.chunks if tiling.overlap_stores else 0
        unstored = cl.Vector.fill(out.dtype(0), tiling.columns // 2)
        unstored_index = -1
        for index in schedule.indices():
            if tiling.strips:
                acc: Any = cl.Vector.fill(0.0, tiling.columns // 2)
            else:
                acc = cl.wgmma_accumulator(tiling.columns, sum_type(a.dtype))
            previous = state
            batch, row, column = corner(max(unstored_index, 0))
            # Before the first tile, the stores go outside the matrix, where TMA drops them.
            row = cl.where(unstored_index < 0, height, row)
            # One loop for all steps: ptxas takes about 25 ms for each wgmma in the code.
            for step in range(max(steps, 1)):
                if tiling.strips:
                    acc = promote(acc, ring.wait(state))
                else:
                    acc = multiply(acc, ring.wait(state), step > 0)
                    cl.wgmma_wait_group(1)
                    if step > 0:
                        ring.release(previous)
                previous, state = state, state.advance()
                if staging is not None and step < overlapped:
                    for chunk in cl.static_iter(range(overlapped)):
                        if step == chunk:
                            staging.store(consumers.warp_index, unstored, chunk, batch, row, column)
            batch, row, column = corner(index)
            rows, columns = cl.wgmma_coordinates(tiling.columns)
            rows, columns = rows + row + consumers.warpgroup_index * SLAB, columns + column
            if not tiling.strips:
                acc = cl.wgmma_wait_group(0, acc)
                ring.release(previous)
            values = apply_epilogue(epilogue, epilogue_args, acc, rows, columns, (height, width))
            values = values.astype(out.dtype)
            if overlapped:
                unstored, unstored_index = values, index
            elif staged:
                store_all(values, batch, row, column)
            else:
                for value, i, j in zip(values, rows, columns, strict=True):
                    if i < height and j < width:
                        out[(*batch, i, j)] = value
        if overlapped and unstored_index >= 0:
            store_all(unstored, *corner(unstored_index))
        cl.copy_async_bulk_wait_group(0, read=True)

    if consumers.active:
        if tiling.warpgroups > 1:
            cl.setmaxregister_increase(240 if tiling.warpgroups == 2 else 160)
        consume()
    else:
        if tiling.warpgroups > 1:
            cl.setmaxregister_decrease(24 if tiling.warpgroups == 2 else 32)
        if producers.elect():
            produce()
