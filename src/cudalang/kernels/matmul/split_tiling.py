"""Chooses the tiles of a product that splits K on Hopper, by estimating each candidate's time."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.kernels.matmul.rings import SLAB
from cudalang.kernels.matmul.split import SplitTiling
from cudalang.layouts.shared_tiles import BANK_ROW

_TALLEST = {64: 256, 128: 256, 192: 192, 256: 128}  # by columns: the most rows whose sums fit in registers
_TALLEST_FP8 = {64: 128, 128: 128}
_WHOLE_SM, _HALF_SM = 220, 108  # kibibytes
_MULTIPROCESSORS = 132
_RESIDENT = {2: 66, 3: 39, 4: 30, 6: 17, 8: 15}  # by size: the clusters that fit on that many at once
_FEW_TILES = 44  # with more, clusters fill the GPU as well as a workspace does

# Nanoseconds, fitted to 300 drawn shapes on an H200 with a cold L2.
_PER_PRODUCT, _PER_STEP = 0.87 / 64, 26  # on the tensor cores, for each of a tile's elements in a step
_PER_ROW, _PER_COLUMN = 0.6, 1.5  # on the way from L2, in a step
_PER_BYTE = 1 / 4800  # from memory
_PER_RESULT, _PER_WAVE = 15 / 64, 420
_FOR_CLUSTER, _FOR_WORKSPACE = 540, 2900
_PER_CYCLE, _FOR_UNSPLIT = 0.69, 1400  # of the kernel in wgmma.py
_NOT_HIDDEN = 0.31  # the share of the shorter of multiplying and reading that adds to the longer


class Split(NamedTuple):
    tiling: SplitTiling
    parts: Any  # of K
    is_in_cluster: Any
    nanoseconds: Any


def may_split(m: Any, n: Any, steps: Any) -> Any:
    """Whether the estimates are worth making. It also keeps the grid within its limits."""
    return steps >= 4 and min(m, n) <= 1024 and max(m, n) < 2**21 and m * n <= 2**24


def choose_split(m: Any, n: Any, steps: Any, multiprocessors: int, is_fp8: bool) -> Split:
    best = Split(SplitTiling(8, SLAB, _WHOLE_SM), 1, True, math.inf)
    tallest = _TALLEST_FP8 if is_fp8 else _TALLEST
    fewest, previous = cl.cdiv(m, tallest[SLAB]), 0
    for attempt in range(4 if m > SLAB else 1):
        down = fewest + attempt if attempt < 2 else cl.cdiv(m, 128 if attempt == 2 else SLAB)
        share = cl.cdiv(m, down)
        granule = 8 if share <= 32 else 16
        rows = cl.cdiv(share, granule) * granule
        for columns, most_rows in cl.static_iter(tallest.items()):
            if rows <= most_rows and rows != previous:
                for candidate in _candidates(m, n, steps, multiprocessors, rows, columns):
                    best = candidate if candidate.nanoseconds < best.nanoseconds else best
        previous = rows
    return best


def _candidates(
    m: Any, n: Any, steps: Any, multiprocessors: int, rows: Any, columns: int
) -> tuple[Split, Split]:
    """With a cluster for each tile, and with a workspace."""
    tiles, cluster = cl.cdiv(m, rows) * cl.cdiv(n, columns), 1
    for size, resident in cl.static_iter(_RESIDENT.items()):
        cluster = (
            size if tiles <= resident * multiprocessors // _MULTIPROCESSORS and steps >= 2 * size else cluster
        )
    waves = cl.cdiv(tiles, multiprocessors)
    tiling = SplitTiling(rows, columns, _HALF_SM if waves > 1 and max(rows, columns) <= 128 else _WHOLE_SM)
    step = max(rows * (columns * _PER_PRODUCT), rows * _PER_ROW + columns * _PER_COLUMN) + _PER_STEP
    ending = rows * (columns * _PER_RESULT) + _PER_WAVE

    def time(parts: Any) -> Any:
        return _with_reading(waves * cl.cdiv(steps, parts) * step, m, n, steps) + waves * ending

    parts = min(multiprocessors // tiles, steps)
    apart = time(parts) + _FOR_WORKSPACE if tiles <= _FEW_TILES and parts > 1 else math.inf
    together = time(cluster) + (_FOR_CLUSTER if cluster > 1 else 0)
    return Split(tiling, cluster, True, together), Split(tiling, parts, False, apart)


def is_quicker(split: Split, unsplit_cycles: Any, m: Any, n: Any, steps: Any) -> Any:
    """With 128 rows or fewer it nearly always is, since the other kernel's tiles would be partly empty."""
    return (
        m <= 128 or split.nanoseconds < _with_reading(unsplit_cycles * _PER_CYCLE, m, n, steps) + _FOR_UNSPLIT
    )


def _with_reading(multiplying: Any, m: Any, n: Any, steps: Any) -> Any:
    reading = (m + n) * steps * (BANK_ROW * _PER_BYTE)
    return max(multiplying, reading) + _NOT_HIDDEN * min(multiplying, reading)
