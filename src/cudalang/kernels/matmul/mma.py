"""Matrix multiplication with `mma_sync`, for the GPUs from Ampere on that have no `wgmma`.

cp.async fills a ring of swizzled tiles several steps ahead. Each warp loads the fragments of its next
products while it computes the current ones. If there are few tiles, several blocks share each one's K.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels import operands
from cudalang.kernels.matmul import batches, partial_sums
from cudalang.kernels.matmul.epilogue import apply_epilogue, sum_type
from cudalang.layouts.mma import FP8, MMA_SHAPES
from cudalang.layouts.shared_tiles import BANK_ROW, CHUNK, SWIZZLE_ROWS, Panels


@dataclass(frozen=True)
class MmaTiling:
    rows: int = 128
    columns: int = 128
    slices: int = 2  # of K in a stage; each is the 32 bytes that one instruction takes
    stages: int = 3  # 48 KiB, so that two blocks fit on the smallest SM
    warp_columns: int = 64

    @property
    def warp_rows(self) -> int:
        return min(self.rows, 64)

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (self.warp_rows * self.warp_columns) * 32


# Leaves registers for products that are added outside the tensor cores.
FP8_TILING = MmaTiling(warp_columns=32)
_FEW_ROWS = 64  # up to which the memory sets the speed, so the ring is deep
_LEAST_DEPTH = 8  # of a part of K, for each of a tile's rows, so that its sums are few beside its operands


@dataclass(frozen=True)
class Operand:
    """A block's rows of A or columns of B. A tile keeps the matrix's own lines, cut into chunks."""

    matrix: Any
    tiles: Any
    panel: Panels  # one for a whole tile, however wide, since neither TMA nor a descriptor reads it
    first: Any
    k_axis: int
    k_major: bool

    @staticmethod
    def of(matrix: Any, k_axis: int, k_major: bool, first: Any, extent: int, tiling: MmaTiling) -> Operand:
        depth = tiling.slices * MMA_SHAPES["mma_sync", matrix.dtype].k
        shape = (extent, depth) if k_major else (depth, extent)
        tiles = cl.shared_array((tiling.stages, *shape), matrix.dtype, dynamic=True, alignment=128)
        panel = Panels(*shape, matrix.dtype.itemsize, width=shape[1], swizzled=True)
        return Operand(matrix, tiles, panel, first, k_axis, k_major)

    def chunk_at(self, stage: Any, line: Any, chunk: Any) -> Any:
        chunk = self.panel.swizzled_chunk(chunk, line % SWIZZLE_ROWS)
        return self.tiles.pointer((stage, line, chunk * self.panel.run))

    def start_copying(self, stage: Any, step: Any) -> None:
        """What lies beyond the matrix becomes zeros."""
        lines, width, run = self.panel.rows, self.panel.columns, self.panel.run
        top, left = (self.first, step * width) if self.k_major else (step * lines, self.first)
        along = self.k_axis if self.k_major else 1 - self.k_axis
        first_line, chunk = divmod(cl.thread_index(0), width // run)
        start = left + chunk * run
        present = max(0, min(self.matrix.shape[along] - start, run)) * self.matrix.dtype.itemsize
        for offset in cl.static_iter(range(0, lines, cl.thread_count(0) * run // width)):
            line = top + first_line + offset
            cl.copy_async_global_to_shared(
                self.chunk_at(stage, first_line + offset, chunk),
                self.matrix.pointer((line, start) if along else (start, line)),
                CHUNK,
                source_bytes=present if line < self.matrix.shape[1 - along] else 0,
                cache_global=True,
            )

    def fragments(self, stage: Any, k_slice: int, first: Any, extent: int) -> tuple[Any, ...]:
        """One slice of a warp's operand, in pieces of 16 rows of A or 8 columns of B."""
        quarter, line = divmod(cl.lane_index(), 8)
        is_a, middle = self.k_axis == 1, self.panel.run // 2
        k_half, half = divmod(quarter, 2) if is_a else divmod(quarter, 2)[::-1]
        pieces: tuple[Any, ...] = ()
        for offset in cl.static_iter(range(0, extent, 16)):
            across, deep = (first + offset) // 8 + half, 2 * k_slice + k_half
            group, chunk = (across, deep) if self.k_major else (deep, across)
            source = self.chunk_at(stage, 8 * group + line, chunk)
            registers = cl.load_matrix(source, shape="M8N8", count=4, transpose=not self.k_major)
            elements = registers.reinterpret_as_vector(self.matrix.dtype, self.panel.run)
            pieces += (elements,) if is_a else (elements[:middle], elements[middle:])
        return pieces


@cl.kernel(thread_count=lambda tiling: tiling.threads)
def gemm(
    a: Any,
    b: Any,
    out: Any,
    epilogue_args: tuple[Any, ...],
    epilogue: cl.Constant[Any],
    k_major: cl.Constant[tuple[bool, bool]],
    tiling: cl.Constant[MmaTiling],
    in_pairs: cl.Constant[bool],
    span: int | None,
) -> None:
    """With a `span`, `out` has a matrix for each part of K that is so long."""
    mma = MMA_SHAPES["mma_sync", a.dtype]
    grid = pipeline.TileScheduler(cl.cdiv(out.shape[-2], tiling.rows), cl.cdiv(out.shape[-1], tiling.columns))
    *batch, index = batches.unravel(cl.block_index(0), (*out.shape[:-2], grid.rows * grid.columns))
    if span is None:
        a, b, out = (batches.matrix_of(each, tuple(batch)) for each in (a, b, out))
    else:
        start, end = batch[0] * span, min((batch[0] + 1) * span, len(b))
        a, b, out = a[:, start:end], b[start:end], out[batch[0]]
    tile_row, tile_column = grid.tile(index)
    left = Operand.of(a, 1, k_major[0], tile_row * tiling.rows, tiling.rows, tiling)
    right = Operand.of(b, 0, k_major[1], tile_column * tiling.columns, tiling.columns, tiling)
    down, across = divmod(cl.warp_index(), tiling.columns // tiling.warp_columns)
    row, column = tiling.warp_rows * down, tiling.warp_columns * across

    def start_copying(stage: Any, step: Any) -> None:
        left.start_copying(stage, step)
        right.start_copying(stage, step)
        cl.copy_async_commit_group()

    def fragments(stage: Any, k_slice: int) -> tuple[Any, Any]:
        if k_slice == 0:
            cl.copy_async_wait_group(tiling.stages - 2)
            cl.syncthreads()  # the stage has landed, and every warp has read the one before
        return (
            left.fragments(stage, k_slice, row, tiling.warp_rows),
            right.fragments(stage, k_slice, column, tiling.warp_columns),
        )

    for step in range(tiling.stages - 1):
        start_copying(step, step)
    state, free = pipeline.State(tiling.stages), tiling.stages - 1
    current = fragments(0, 0)
    sums = tuple(tuple(cl.Vector.fill(sum_type(a.dtype)(0), 4) for _ in current[1]) for _ in current[0])
    for step in cl.range(cl.cdiv(a.shape[1], mma.k * tiling.slices), unroll=1):
        for k_slice in cl.static_iter(range(1, tiling.slices + 1)):
            if k_slice == tiling.slices:
                state, free = state.advance(), state.index
            following = fragments(state.index, k_slice % tiling.slices)
            if k_slice == 1:
                start_copying(free, step + tiling.stages - 1)
            sums = tuple(
                tuple(_multiply_add(x, y, total) for y, total in zip(current[1], totals, strict=True))
                for x, totals in zip(current[0], sums, strict=True)
            )
            current = following
    cl.copy_async_wait_group(0)

    within = cl.mma_coordinates("c", a.dtype, k=mma.k)
    corners = mma.accumulator((tiling.warp_rows, tiling.warp_columns)).offsets()[:: len(within[0])]
    rows = cl.Vector(*[within[0] + (left.first + row + i) for i, _ in corners])
    columns = cl.Vector(*[within[1] + (right.first + column + j) for _, j in corners])
    values = cl.Vector(*[total for totals in sums for total in totals])
    values = apply_epilogue(epilogue, epilogue_args, values, rows, columns, out.shape).astype(out.dtype)
    for at in cl.static_iter(range(0, len(values), 2)):
        _store_pair(out, rows[at], columns[at], values[at : at + 2], in_pairs)


def _multiply_add(x: Any, y: Any, total: Any) -> Any:
    if x.dtype in FP8:  # Ada's tensor cores keep only 13 bits of a sum of fp8 products
        return total + cl.mma_sync(x, y, cl.Vector.fill(0.0, 4))
    return cl.mma_sync(x, y, total)


def _store_pair(out: Any, row: Any, column: Any, pair: Any, at_once: bool) -> None:
    if row < out.shape[0] and column < out.shape[1]:
        if at_once:
            out.pointer((row, column)).store(pair, alignment=2 * out.dtype.itemsize)
        else:
            out[row, column] = pair[0]
            if column + 1 < out.shape[1]:
                out[row, column + 1] = pair[1]


def launch(
    stream: Any,
    a: Any,
    b: Any,
    out: Any,
    k_major: tuple[bool, bool],
    epilogue: cl.Constant[Any],
    epilogue_args: Any,
) -> None:
    """For a host entry. The lines of `a` and `b` start at multiples of 16 bytes, and no extent is 0."""
    (*batch, m, n), tiling = out.shape, FP8_TILING if a.dtype in FP8 else MmaTiling()
    if m <= _FEW_ROWS:
        tiling = MmaTiling(32 if m <= 32 else 64, slices=4, stages=4, warp_columns=32)
    tiles = batches.product((*batch, cl.cdiv(m, tiling.rows), cl.cdiv(n, tiling.columns)))
    multiprocessors, k = cl.device_properties(stream).multiprocessor_count, a.shape[-1]
    parts = min(2 * multiprocessors // tiles, k // (_LEAST_DEPTH * tiling.rows))
    if not batch and parts > 1:
        span = cl.cdiv(k, parts * BANK_ROW) * BANK_ROW
        partials = partial_sums.create_partials(out, cl.cdiv(k, span), stream)
        cl.launch(
            stream, tiles * len(partials), None, gemm, (a, b, partials, (), None, k_major, tiling, True, span)
        )
        partial_sums.add_partials(stream, partials, out, epilogue, epilogue_args)
    else:
        in_pairs = n % 2 == 0 and operands.has_aligned_rows(out, out.ndim - 1)
        cl.launch(
            stream, tiles, None, gemm, (a, b, out, epilogue_args, epilogue, k_major, tiling, in_pairs, None)
        )
