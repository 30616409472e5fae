"""The kernels of `grouped_matmul` and of its gradients."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import pipeline, tile
from cudalang.kernels.matmul.tile_plan import TilePlan, store

ROWS, DEPTH = 128, 64
_LISTERS = 256
GATHERED = (16, 256)  # the tile of `gather_rows`


@cl.kernel(thread_count=_LISTERS)
def list_strips(ends: Any, row_count: Any, strips: Any, count: Any) -> None:
    """Check `ends`, and cut each group into strips of `ROWS` rows: a group, a first row and the group's end.

    The rows after the last end make one more group. It takes one block.
    """
    listed = cl.int32(0)
    for first in range(0, len(ends) + 1, _LISTERS):
        group = first + cl.thread_index(0)
        start = ends[group - 1] if 0 < group <= len(ends) else cl.int32(0)
        end = ends[group] if group < len(ends) else cl.int32(row_count) if group == len(ends) else start
        cl.assert_(
            0 <= start <= end <= row_count,
            "grouped_matmul: 'ends' must rise from 0 to at most the number of rows",
        )
        own = cl.cdiv(end - start, ROWS)
        at = listed + cl.block_scan(own) - own
        listed += cl.block_reduce(own)
        for strip in range(own):
            strips[at + strip, 0], strips[at + strip, 1], strips[at + strip, 2] = (
                group,
                start + strip * ROWS,
                end,
            )
    if cl.thread_index(0) == 0:
        count[0] = listed


@cl.kernel(thread_count=2 * ROWS)
def grouped_gemm(
    a: Any,
    rows: Any,
    b: Any,
    strips: Any,
    count: Any,
    out: Any,
    k_major: cl.Constant[bool],
    plan: cl.Constant[TilePlan],
) -> None:
    """If `k_major`, B is (groups, N, K). A tile may read the next group's rows, but does not store them."""
    a_tile = tile.shared((ROWS, DEPTH), a.dtype)
    b_tile = tile.shared((plan.columns, DEPTH) if k_major else (DEPTH, plan.columns), b.dtype)
    sums = tile.fragment((ROWS, plan.columns), cl.float32)
    schedule = pipeline.TileScheduler(count[0], cl.cdiv(out.shape[1], plan.columns))
    for index in schedule.indices():
        down, across = schedule.tile(index)
        group, top, end, left = strips[down, 0], strips[down, 1], strips[down, 2], across * plan.columns
        steps = cl.cdiv(a.shape[1], DEPTH) if group < len(b) else 0
        tile.clear(sums)
        for k in tile.pipelined(steps, stages=plan.stages, warp_specialize=plan.specialized):
            tile.copy(a, a_tile, origin=(top, k * DEPTH), rows=rows)
            tile.copy(b, b_tile, origin=(group, left, k * DEPTH) if k_major else (group, k * DEPTH, left))
            tile.gemm(a_tile, b_tile, sums, transpose_b=k_major)
        if plan.staged and top + ROWS <= end:
            store(sums, out, (top, left), plan)
        else:
            tile.copy(sums, out[:end], origin=(top, left))


def _from_each_row(matrix: Any) -> Any:
    """View a matrix so that `view[start, i]` is its row `start + i`, and a negative `i` lies outside."""
    shape, strides = (len(matrix), *matrix.shape), (matrix.strides[0], *matrix.strides)
    return cl.Array.from_parts(matrix.pointer(), shape, strides)


@cl.kernel(thread_count=2 * ROWS)
def outer_gemm(a: Any, b: Any, ends: Any, out: Any, plan: cl.Constant[TilePlan]) -> None:
    """`out[group] = a[start:end].T @ b[start:end]`.

    The last step finishes at the group's end. So the first starts before the group, where zeros are loaded
    in place of another group's rows.
    """
    a_tile, b_tile = tile.shared((DEPTH, ROWS), a.dtype), tile.shared((DEPTH, plan.columns), b.dtype)
    sums = tile.fragment((ROWS, plan.columns), cl.float32)
    lefts, rights = _from_each_row(a), _from_each_row(b)
    grid = pipeline.TileScheduler(cl.cdiv(out.shape[1], ROWS), cl.cdiv(out.shape[2], plan.columns))
    for index in pipeline.TileScheduler(len(out) * grid.rows, grid.columns).indices():
        group, within = divmod(index, grid.rows * grid.columns)
        down, across = grid.tile(within)
        top, left = down * ROWS, across * plan.columns
        start = max(ends[group - 1], 0) if group > 0 else cl.int32(0)
        size = max(min(ends[group], len(a)) - start, 0)
        steps = cl.cdiv(size, DEPTH)
        tile.clear(sums)
        for k in tile.pipelined(steps, stages=plan.stages, warp_specialize=plan.specialized):
            tile.copy(lefts, a_tile, origin=(start, size - (steps - k) * DEPTH, top))
            tile.copy(rights, b_tile, origin=(start, size - (steps - k) * DEPTH, left))
            tile.gemm(a_tile.T, b_tile, sums)
        store(sums, out, (group, top, left), plan)


@cl.kernel(thread_count=128)
def gather_rows(a: Any, rows: Any, out: Any) -> None:
    values = tile.fragment(GATHERED, a.dtype)
    down, across = divmod(cl.block_index(0), cl.cdiv(out.shape[1], GATHERED[1]))
    origin = (down * GATHERED[0], across * GATHERED[1])
    tile.copy(a, values, origin=origin, rows=rows)
    tile.copy(values, out, origin=origin)
