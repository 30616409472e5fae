"""Chooses the tiles of a product on Hopper, by estimating the time that each candidate would take."""

from __future__ import annotations

import dataclasses
from typing import Any

from cudalang import cdiv, static_def
from cudalang.kernels.matmul.wgmma import WgmmaTiling

# Cycles for one step of K when every multiprocessor of an H100 is busy. By warpgroups and columns:
# the cycles for 16-bit types, those for fp8, and the strips in which a step of fp8 is promoted.
_STEP_CYCLES = {
    (2, 256): (1024, 1150, 2),
    (2, 224): (935, None, 0),
    (2, 208): (880, 890, 1),
    (2, 192): (795, 820, 1),
    (2, 176): (755, 770, 1),
    (2, 160): (705, 720, 1),
    (2, 128): (570, 595, 1),
    (3, 192): (1160, None, 0),
    (3, 160): (None, 920, 2),
    (3, 128): (810, 780, 1),
    (2, 64): (490, 450, 1),
    (1, 128): (430, 455, 1),
    (1, 64): (250, 325, 1),
}
# Multicast saves a few percent of a long product, and starting a cluster costs as much of a short one.
_WRONG_CLUSTER_PERCENT = 104


@static_def
def _candidates(is_fp8: bool, multiprocessors: int) -> tuple[tuple[WgmmaTiling, int], ...]:
    """Each tiling with its cycles. Of two that are equally fast, the earlier is taken."""
    return tuple(
        (WgmmaTiling(warpgroups, columns, cluster, strips=strips if is_fp8 else 0), cost)
        for (warpgroups, columns), (for_halves, for_fp8, strips) in _STEP_CYCLES.items()
        if (cost := for_fp8 if is_fp8 else for_halves)
        for cluster in range(min(2, multiprocessors), 0, -1)
    )


def choose_tiling(
    m: Any,
    n: Any,
    steps: Any,
    multiprocessors: int,
    may_overlap: Any,
    is_fp8: bool,
    largest_cluster: Any,
    matrices: Any = 1,
) -> tuple[WgmmaTiling, Any]:
    """Return the best, and the product's cycles.

    It runs at every call, so candidates share divisions, and an estimate's low bits name its tiling.
    """
    candidates = _candidates(is_fp8, multiprocessors)
    heights = {tiling.rows * tiling.cluster: None for tiling, _ in candidates}
    row_tiles = {height: (m + height - 1) // height for height in heights}
    column_tiles = {width: (n + width - 1) // width * matrices for _, width in _STEP_CYCLES}

    def estimate(rank: int) -> Any:
        tiling, cycles = candidates[rank]
        slots = multiprocessors // tiling.cluster
        waves = (
            row_tiles[tiling.rows * tiling.cluster] * column_tiles[tiling.columns] + (slots - 1)
        ) // slots
        fields = ((tiling.strips * 4 + tiling.warpgroups) * 4 + tiling.cluster) * 512 + tiling.columns
        suits = waves > 1 if tiling.cluster > 1 else waves == 1
        weight = 100 * cycles if suits else _WRONG_CLUSTER_PERCENT * cycles
        return (waves * weight << 20) + (rank << 15 | fields)

    def least(cluster: int) -> Any:
        return min(
            [estimate(rank) for rank, (tiling, _) in enumerate(candidates) if tiling.cluster == cluster]
        )

    fastest = least(1)
    if multiprocessors > 1 and largest_cluster > 1:
        fastest = min(fastest, least(2))
    packed = fastest % (1 << 15)
    best = WgmmaTiling(packed >> 11 & 3, packed & 511, packed >> 9 & 3, strips=packed >> 13)
    has_registers = best.warpgroups < 3 and not (is_fp8 and best.columns > 128)
    has_waves = count_tiles(best, m, n) * matrices > multiprocessors // best.cluster
    overlaps = may_overlap and has_registers and steps >= best.chunks and has_waves
    return dataclasses.replace(best, overlap_stores=overlaps), (fastest >> 20) // 100 * steps


def count_tiles(tiling: WgmmaTiling, m: Any, n: Any) -> Any:
    """Each is the work of one cluster."""
    return cdiv(m, tiling.rows * tiling.cluster) * cdiv(n, tiling.columns)
