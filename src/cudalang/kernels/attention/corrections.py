"""Finds what rounding took from a row's logarithm, where a mask such as -1e9 has made it large."""

from __future__ import annotations

import math
from typing import Any

import cudalang as cl
from cudalang import tile
from cudalang.kernels.attention.problem import Band, Corner, Scoring, Tiling, find_tile

QUERIES, KEYS, THREADS = 64, 32, 128
_LARGE = 2.0**12  # below it, a logarithm's rounding changes a weight by less than float16's does


@cl.kernel(thread_count=THREADS)
def correct_logs(
    q: Any, k: Any, summaries: Any, slots: Any, band: Band, scoring: Scoring, tiling: cl.Constant[Tiling]
) -> None:
    """The third summary is the logarithm, in base 2, of the sum of the weights that the first one gives."""
    q_tile, k_tile = tile.shared((QUERIES, tiling.width), q.dtype), tile.shared((KEYS, tiling.width), k.dtype)
    scores = tile.fragment((QUERIES, KEYS), cl.float32)
    logs, totals = tile.fragment(QUERIES, cl.float32), tile.fragment(QUERIES, cl.float32)
    sequence, head, top = find_tile(q, q, slots, QUERIES)
    queries, keys = sequence.rows(q, head), sequence.rows(k, head // (q.shape[1] // k.shape[1]))
    tile.copy(summaries, logs, origin=(head, 0, sequence.base + top))
    tile.clear(totals)
    if tile.reduce(cl.where(logs == math.inf, 0, abs(logs)), "max") >= _LARGE:
        first, steps = band.key_steps(top, tiling, len(queries), len(keys))
        tile.copy(queries, q_tile, origin=(top, 0))
        for step in range(steps):
            corner = Corner(sequence, head, top, (first + step) * KEYS, (len(queries), len(keys)))
            tile.copy(keys, k_tile, origin=(corner.start, 0))
            tile.gemm(q_tile, k_tile.T, scores, clear_accum=True)
            for i, j in tile.parallel(QUERIES, KEYS):
                scores[i, j] = corner.score(scores[i, j], i, j, scoring) - logs[i]
            corner.hide(scores, band, -math.inf)
            totals += tile.reduce(cl.exp(scores), axis=1)
    tile.copy(cl.where(totals > 0, cl.log2(totals), 0), summaries, origin=(head, 2, sequence.base + top))
