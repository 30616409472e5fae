"""Chooses the kernel and the tiling for softmax and the norms."""

from __future__ import annotations

from typing import Any, NamedTuple

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.rows.dealing import LINE_VECTORS, WARP, RowTiling
from cudalang.kernels.rows.kernels import MAX_WARPS, in_registers, in_shared_memory, in_two_passes
from cudalang.kernels.rows.layout import rows_of

_MAX_BLOCKS = 8  # in a cluster


class _Plan(NamedTuple):
    kernel: cl.Kernel
    tiling: RowTiling
    threads: int  # of one block, that share a row
    rows: int = 1  # in one block
    blocks: int = 1  # that share a row


def _plan(width: int, vector: int, ragged: bool, has_clusters: bool, most_blocks: int) -> _Plan:
    """Small blocks, so that some of those on a multiprocessor are loading while others compute."""
    vectors = max(width // vector - ragged, 1)
    if vectors <= 16:
        return _Plan(in_registers, RowTiling(vector, 4, 4, ragged, "warp"), 4, 32)
    warps = cl.cdiv(vectors, 4 * WARP)
    if warps == 1:
        return _Plan(in_registers, RowTiling(vector, 4, WARP, ragged, "warp"), WARP, 4)
    if warps <= 8:
        return _Plan(
            in_registers, RowTiling(vector, 4, WARP, ragged, "block"), warps * WARP, max(4 // warps, 1)
        )
    warps = cl.cdiv(vectors, 8 * WARP)
    blocks = min(cl.cdiv(warps, 8), most_blocks) if has_clusters else 1
    scope = "cluster" if blocks > 1 else "block"
    if warps > MAX_WARPS // _MAX_BLOCKS * blocks:
        return _Plan(in_two_passes, RowTiling(vector, 4, WARP, ragged, scope), 512, 1, blocks)
    threads = cl.cdiv(warps, blocks) * WARP
    skewed = ragged and blocks * threads * 8 >= vectors + LINE_VECTORS - 1  # if there is room for it
    kernel = in_shared_memory if vector > 1 and has_clusters else in_registers
    return _Plan(kernel, RowTiling(vector, 8, WARP, ragged, scope, skewed), threads, 1, blocks)


def scale_rows(stream: Any, x: Any, out: Any, op: Any, *weights: Any) -> None:
    if operands.is_empty(x):
        return
    rows = rows_of((x, out), weights)
    has_clusters = cl.get_compute_capability(stream) >= (9, 0)
    for most_blocks in range(_MAX_BLOCKS, 0, -1):
        plan = _plan(x.shape[-1], rows.vector, rows.ragged, has_clusters, most_blocks)
        for fits, layout in rows.layouts():
            if fits and _launch_if_it_fits(stream, plan, rows.count, (x, out, op, layout, plan.tiling)):
                return


def _launch_if_it_fits(stream: Any, plan: _Plan, rows: Any, arguments: tuple[Any, ...]) -> bool:
    blocks, threads = cl.cdiv(rows, plan.rows) * plan.blocks, (plan.threads, plan.rows)
    if plan.blocks == 1:
        cl.launch(stream, blocks, threads, plan.kernel, arguments)
    elif operands.resident_clusters(stream, plan.kernel, arguments, threads, plan.blocks):
        cl.launch(stream, blocks, threads, plan.kernel, arguments, block_in_cluster_count=plan.blocks)
    else:
        return False
    return True
