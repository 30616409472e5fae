"""Chooses the tiles of a product on Hopper, by estimating the time that each candidate would take."""

from __future__ import annotations

import dataclasses
import functools

from cudalang import cdiv
from cudalang.kernels.gemm_wgmma import Tiling

# Cycles for one step of K when every multiprocessor is busy, by warpgroups and columns, on an H100.
_STEP_CYCLES = {
    (2, 256): 1024,
    (2, 224): 935,
    (2, 208): 880,
    (2, 192): 795,
    (2, 176): 755,
    (2, 160): 705,
    (2, 128): 570,
    (3, 192): 1160,
    (3, 128): 810,
    (2, 64): 490,
    (1, 128): 430,
    (1, 64): 250,
}
# Multicast saves a few percent of a long product, and starting a cluster costs as much of a short one.
_WRONG_CLUSTER_SIZE = 1.04


@functools.lru_cache(maxsize=4096)
def choose_tiling(m: int, n: int, steps: int, multiprocessors: int, may_overlap: bool) -> Tiling:
    def waves(tiling: Tiling) -> int:
        return int(cdiv(count_tiles(tiling, m, n), multiprocessors // tiling.cluster))

    def cycles(tiling: Tiling) -> float:
        penalty = 1 if (tiling.cluster > 1) == (waves(tiling) > 1) else _WRONG_CLUSTER_SIZE
        return waves(tiling) * (steps + 1) * _STEP_CYCLES[tiling.warpgroups, tiling.columns] * penalty

    best = min((Tiling(*shape, cluster) for shape in _STEP_CYCLES for cluster in (2, 1)), key=cycles)
    overlap = may_overlap and best.warpgroups < 3 and steps >= best.chunks and waves(best) > 1
    return dataclasses.replace(best, overlap_stores=overlap)


def count_tiles(tiling: Tiling, m: int, n: int) -> int:
    """Each is the work of one cluster."""
    return int(cdiv(m, tiling.rows * tiling.cluster) * cdiv(n, tiling.columns))
