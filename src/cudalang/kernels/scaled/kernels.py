"""The kernels of `scaled_matmul`. They take B as (N, K), so the rows of both operands run along K."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import pipeline, tile
from cudalang.kernels.matmul.tile_plan import TilePlan, store

BLOCK = 128  # elements of K, and columns of B, that share a scale
FEWEST_SCALES = 4  # TMA copies 16 bytes or more
GRADIENT_ROWS = 64


@cl.kernel(thread_count=lambda plan: plan.threads)
def scaled_gemm(a: Any, b: Any, a_scales: Any, b_scales: Any, out: Any, plan: cl.Constant[TilePlan]) -> None:
    """Both arrays of scales have a row for each block of K, so they load with the stage that needs them."""
    a_tile, b_tile = tile.shared((plan.rows, BLOCK), a.dtype), tile.shared((BLOCK, BLOCK), b.dtype)
    a_scale, b_scale = tile.shared(plan.rows, cl.float32), tile.shared(FEWEST_SCALES, cl.float32)
    sums, part = (tile.fragment((plan.rows, BLOCK), cl.float32) for _ in range(2))
    scales = tile.fragment(plan.rows, cl.float32)
    schedule = pipeline.TileScheduler(cl.cdiv(len(a), plan.rows), cl.cdiv(len(b), BLOCK))
    for index in schedule.indices():
        down, across = schedule.tile(index)
        tile.clear(sums)
        for k in tile.pipelined(len(b_scales), stages=plan.stages, warp_specialize=plan.specialized):
            tile.copy(a, a_tile, origin=(plan.rows * down, BLOCK * k))
            tile.copy(b, b_tile, origin=(BLOCK * across, BLOCK * k))
            tile.copy(a_scales, a_scale, origin=(k, plan.rows * down))
            tile.copy(b_scales, b_scale, origin=(k, across // FEWEST_SCALES * FEWEST_SCALES))
            tile.gemm(a_tile, b_tile.T, part, clear_accum=True)
            tile.copy(a_scale, scales)
            sums += part * (scales * b_scale[across % FEWEST_SCALES])[:, None]
        store(sums, out, (plan.rows * down, BLOCK * across), plan)


@cl.kernel(thread_count=256)
def copy_scales(sources: tuple[Any, Any], copies: tuple[Any, Any]) -> None:
    """One launch copies both arrays, because a launch takes longer than the copying."""
    k, part = divmod(cl.block_index(0), cl.block_count(0) // len(copies[0]))
    at = part * 256 + cl.thread_index(0)
    for source, copy in zip(sources, copies, strict=True):
        if at < copy.shape[1]:
            copy[k, at] = source[k, at]


@cl.kernel(thread_count=128)
def scale_gradients(
    a: Any, b: Any, a_scales: Any, b_scales: Any, grad: Any, of_a_scales: Any, of_b_scales: Any
) -> None:
    """A block takes some rows and one block of K. `of_b_scales` has a part for each block of rows."""
    down, k = divmod(cl.block_index(0), len(b_scales))
    top = GRADIENT_ROWS * down
    a_tile, b_tile = tile.shared((GRADIENT_ROWS, BLOCK), a.dtype), tile.shared((BLOCK, BLOCK), b.dtype)
    part, weights = (tile.fragment((GRADIENT_ROWS, BLOCK), cl.float32) for _ in range(2))
    scales, sums = (tile.fragment(GRADIENT_ROWS, cl.float32) for _ in range(2))
    tile.copy(a, a_tile, origin=(top, BLOCK * k))
    tile.copy(a_scales[:, k], scales, origin=top)
    tile.clear(sums)
    for across in tile.pipelined(b_scales.shape[1], stages=2):
        tile.copy(b, b_tile, origin=(BLOCK * across, BLOCK * k))
        tile.copy(grad, weights, origin=(top, BLOCK * across))
        tile.gemm(a_tile, b_tile.T, part, clear_accum=True)
        by_row = tile.reduce(part * weights, "add", axis=1)
        sums += by_row * b_scales[k, across]
        total = tile.reduce(by_row * scales, "add")
        if cl.thread_index(0) == 0:
            of_b_scales[down, k * b_scales.shape[1] + across] = total
    tile.copy(sums, of_a_scales[:, k], origin=top)
