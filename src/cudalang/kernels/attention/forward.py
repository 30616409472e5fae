"""Attention in tiles, for any GPU, window, score function and packing. A block takes one tile of queries."""

from __future__ import annotations

import math
from typing import Any

import cudalang as cl
from cudalang import tile
from cudalang.kernels.attention.problem import Band, Corner, Scoring, Tiling, find_tile


@cl.kernel(thread_count=lambda tiling: tiling.threads)
def attention_forward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    slots: Any,
    band: Band,
    scoring: Scoring,
    tiling: cl.Constant[Tiling],
    is_scaled_first: cl.Constant[bool],
) -> None:
    """Without `is_scaled_first` the scale is positive, so that it leaves a hidden score at minus infinity."""
    width, height, depth = tiling.width, tiling.queries, tiling.keys
    q_tile, out_tile = tile.shared((height, width), q.dtype), tile.shared((height, width), q.dtype)
    k_tile, v_tile = tile.shared((depth, width), k.dtype), tile.shared((depth, width), v.dtype)
    scores, result = tile.fragment((height, depth), cl.float32), tile.fragment((height, width), cl.float32)
    peak, total = tile.fragment(height, cl.float32), tile.fragment(height, cl.float32)
    sequence, head, top = find_tile(q, q, slots, height, backwards=True)
    queries = sequence.rows(q, head)
    keys, values = (sequence.rows(x, head // (q.shape[1] // k.shape[1])) for x in (k, v))
    first, steps = band.key_steps(top, tiling, len(queries), len(keys))
    tile.copy(queries, q_tile, origin=(top, 0))
    tile.clear(result)
    tile.clear(total)
    tile.fill(peak, -math.inf)
    for step in tile.pipelined(steps, warp_specialize=tiling.is_specialized):
        corner = Corner(sequence, head, top, (first + step) * depth, (len(queries), len(keys)))
        tile.copy(keys, k_tile, origin=(corner.start, 0))
        tile.gemm(q_tile, k_tile.T, scores, clear_accum=True)
        tile.copy(values, v_tile, origin=(corner.start, 0))
        if is_scaled_first:
            for i, j in tile.parallel(height, depth):
                scores[i, j] = corner.score(scores[i, j], i, j, scoring)
        corner.hide(scores, band, -math.inf)
        scale = 1.0 if is_scaled_first else scoring.scale
        tile.gemm(tile.softmax_step(scores, peak, total, result, scale=scale, dtype=v.dtype), v_tile, result)
    tile.copy(result * cl.where(total == 0, 0, cl.rcp(total, approx=True))[:, None], out_tile)
    tile.copy(out_tile, sequence.rows(out, head), origin=(top, 0))
    if lse is not None:
        tile.copy(peak + cl.log(total, approx=True), sequence.rows(lse, head), origin=top)
