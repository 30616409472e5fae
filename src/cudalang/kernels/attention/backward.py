"""The gradients of attention, in tiles.

A block keeps a tile of keys, and has its scores as keys by queries, so that the weights and their gradients
are left operands in its registers. It adds its part of the queries' gradient to a workspace, in no fixed
order. A second kernel can compute that gradient instead, in a fixed order, at the cost of two more products.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang import tile
from cudalang.kernels.attention.problem import Band, Corner, Scoring, Tiling, find_tile

ROWS = 32  # of a block that only passes over its rows
_LOG2_E = math.log2(math.e)


def count_summaries(scoring: Scoring) -> int:
    """Of each query. `summarize_rows` writes two, and `corrections` the third."""
    return 2 if scoring.function is None else 3


def _loaded(array: Any, shape: Any, origin: Any, **options: Any) -> Any:
    result = tile.fragment(shape, cl.float32)
    tile.copy(array, result, origin=origin, **options)
    return result


@cl.kernel(thread_count=256)
def summarize_rows(
    out: Any,
    d_out: Any,
    lse: Any,
    d_lse: Any,
    summaries: Any,
    dq_sums: Any,
    tickets: Any,
    slots: Any,
    width: cl.Constant[int],
    is_modified: cl.Constant[bool],
) -> None:
    """Write each query's logarithm of its sum, and the mean of its weights' gradients.

    The base is 2, unless a function modifies the scores: a mask of float32's least value would overflow.
    It also clears `dq_sums` and `tickets`, unless they are None.
    """
    if tickets is not None and cl.block_index(0) == cl.thread_index(0) == 0:
        tickets[0] = 0
    sequence, head, top = find_tile(out, out, slots, ROWS)
    x, y = (_loaded(sequence.rows(each, head), (ROWS, width), (top, 0)) for each in (out, d_out))
    means = tile.reduce(x * y, axis=1)
    if d_lse is not None:
        means -= _loaded(sequence.rows(d_lse, head), ROWS, top)
    logs = _loaded(sequence.rows(lse, head), ROWS, top, fill=-math.inf)
    # Infinity gives weights of zero, to a row that sees no key and to those past the sequence's end.
    tile.copy(
        cl.where(logs == -math.inf, math.inf, logs if is_modified else logs * _LOG2_E),
        summaries,
        origin=(head, 0, sequence.base + top),
    )
    tile.copy(means, summaries, origin=(head, 1, sequence.base + top))
    if dq_sums is not None:
        tile.clear(x)
        tile.copy(x, dq_sums, origin=(head, sequence.base + top, 0))


def _differentiate(
    scores: Any, d_weights: Any, summary: Callable[..., Any], corner: Corner, band: Band, scoring: Scoring
) -> None:
    """Turn the products into weights, and the weights' gradients into those of the scaled products."""
    slopes = None if scoring.function is None else tile.fragment(scores.shape, cl.float32)
    for i, j in tile.parallel(*scores.shape):
        if slopes is None:
            scores[i, j] = scores[i, j] * (scoring.scale * _LOG2_E) - summary(0, i, j)
        else:
            score, slopes[i, j] = corner.modified(scores[i, j], i, j, scoring)
            # Past the last query, the function's result may be NaN.
            log = summary(0, i, j)
            scores[i, j] = -math.inf if log == math.inf else (score - log) * _LOG2_E - summary(2, i, j)
    corner.hide(scores, band, -math.inf)
    tile.copy(cl.exp2(scores, flush_to_zero=True), scores)
    for i, j in tile.parallel(*scores.shape):
        gradient = scores[i, j] * (d_weights[i, j] - summary(1, i, j))
        if slopes is not None:  # a hidden score's may be NaN
            gradient = gradient * slopes[i, j] if scores[i, j] != 0 else 0
        d_weights[i, j] = gradient


def _store(values: Any, array: Any, top: Any) -> None:
    staged = tile.shared(values.shape, array.dtype)
    tile.copy(values, staged)
    tile.copy(staged, array, origin=(top, 0))


@cl.kernel(thread_count=lambda tiling: tiling.threads)
def key_gradients(
    q: Any,
    k: Any,
    v: Any,
    d_out: Any,
    summaries: Any,
    dq_sums: Any,
    dk: Any,
    dv: Any,
    slots: Any,
    band: Band,
    scoring: Scoring,
    tiling: cl.Constant[Tiling],
) -> None:
    """With `dq_sums`, it also adds to the queries' gradient. The heads of a key head are summed in order."""
    width, height, depth = tiling.width, tiling.keys, tiling.queries
    k_tile, v_tile = (tile.shared((height, width), k.dtype) for _ in range(2))
    q_tile, do_tile = (tile.shared((depth, width), q.dtype) for _ in range(2))
    summary_tile = tile.shared((count_summaries(scoring), depth), cl.float32)
    scores, d_weights = (tile.fragment((height, depth), cl.float32) for _ in range(2))
    dk_sum, dv_sum = (tile.fragment((height, width), cl.float32) for _ in range(2))
    sequence, key_head, start = find_tile(k, q, slots, height)
    keys, group = sequence.rows(k, key_head), q.shape[1] // k.shape[1]
    lengths = len(sequence.rows(q, 0)), len(keys)
    first, steps = band.query_steps(start, tiling, *lengths)
    tile.copy(keys, k_tile, origin=(start, 0))
    tile.copy(sequence.rows(v, key_head), v_tile, origin=(start, 0))
    tile.clear(dk_sum)
    tile.clear(dv_sum)
    # A stage is held until its step's last product, so two would leave little time for a load.
    stages = 3 if tiling.is_specialized and width == 128 else 2
    for head in cl.range(key_head * group, (key_head + 1) * group, unroll=1):
        for step in tile.pipelined(steps, stages=stages, warp_specialize=tiling.is_specialized):
            corner = Corner(sequence, head, top := (first + step) * depth, start, lengths, is_transposed=True)
            tile.copy(sequence.rows(q, head), q_tile, origin=(top, 0))
            tile.copy(sequence.rows(d_out, head), do_tile, origin=(top, 0))
            tile.copy(summaries, summary_tile, origin=(head, 0, sequence.base + top))
            tile.gemm(k_tile, q_tile.T, scores, clear_accum=True)
            tile.gemm(v_tile, do_tile.T, d_weights, clear_accum=True)
            _differentiate(scores, d_weights, lambda kind, i, j: summary_tile[kind, j], corner, band, scoring)
            d_scores = d_weights.astype(q.dtype)
            if dq_sums is not None:
                tile.copy(d_scores, ds_tile := tile.shared((height, depth), q.dtype))
            tile.gemm(scores.astype(q.dtype), do_tile, dv_sum)
            if dq_sums is not None:
                tile.gemm(
                    ds_tile.T, k_tile, dq := tile.fragment((depth, width), cl.float32), clear_accum=True
                )
            tile.gemm(d_scores, q_tile, dk_sum)
            if dq_sums is not None:
                tile.copy(dq, dq_tile := tile.shared((depth, width), cl.float32))
                tile.copy(dq_tile, dq_sums, origin=(head, sequence.base + top, 0), reduce="add")
    _store(dk_sum * scoring.scale, sequence.rows(dk, key_head), start)
    _store(dv_sum, sequence.rows(dv, key_head), start)


@cl.kernel(thread_count=256)
def round_query_sums(dq_sums: Any, dq: Any, slots: Any, scale: float, width: cl.Constant[int]) -> None:
    sequence, head, top = find_tile(dq, dq, slots, ROWS)
    sums = _loaded(dq_sums, (ROWS, width), (head, sequence.base + top, 0))
    tile.copy(sums * scale, sequence.rows(dq, head), origin=(top, 0))


@cl.kernel(thread_count=lambda tiling: tiling.threads)
def query_gradients(
    q: Any,
    k: Any,
    v: Any,
    d_out: Any,
    summaries: Any,
    dq: Any,
    slots: Any,
    band: Band,
    scoring: Scoring,
    tiling: cl.Constant[Tiling],
) -> None:
    width, height, depth = tiling.width, tiling.queries, tiling.keys
    q_tile, do_tile = (tile.shared((height, width), q.dtype) for _ in range(2))
    k_tile, v_tile = (tile.shared((depth, width), k.dtype) for _ in range(2))
    scores, d_weights = (tile.fragment((height, depth), cl.float32) for _ in range(2))
    dq_sum = tile.fragment((height, width), cl.float32)
    sequence, head, top = find_tile(q, q, slots, height, backwards=True)
    queries = sequence.rows(q, head)
    keys, values = (sequence.rows(x, head // (q.shape[1] // k.shape[1])) for x in (k, v))
    first, steps = band.key_steps(top, tiling, len(queries), len(keys))
    tile.copy(queries, q_tile, origin=(top, 0))
    tile.copy(sequence.rows(d_out, head), do_tile, origin=(top, 0))
    own = [
        _loaded(summaries, height, (head, kind, sequence.base + top))
        for kind in range(count_summaries(scoring))
    ]
    tile.clear(dq_sum)
    for step in tile.pipelined(steps, warp_specialize=tiling.is_specialized):
        corner = Corner(sequence, head, top, (first + step) * depth, (len(queries), len(keys)))
        tile.copy(keys, k_tile, origin=(corner.start, 0))
        tile.copy(values, v_tile, origin=(corner.start, 0))
        tile.gemm(q_tile, k_tile.T, scores, clear_accum=True)
        tile.gemm(do_tile, v_tile.T, d_weights, clear_accum=True)
        _differentiate(scores, d_weights, lambda kind, i, j: own[kind][i], corner, band, scoring)
        tile.gemm(d_weights.astype(q.dtype), k_tile, dq_sum)
    _store(dq_sum * scoring.scale, sequence.rows(dq, head), top)
