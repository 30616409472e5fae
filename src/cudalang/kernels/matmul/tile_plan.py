"""What the products that are written in tiles share: their configuration, and how they store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import tile


@dataclass(frozen=True)
class TilePlan:
    rows: int
    columns: int
    stages: int
    specialized: bool  # extra warps issue the loads
    staged: bool  # the result goes through shared memory and TMA

    @property
    def threads(self) -> int:
        return 2 * self.rows  # a warpgroup for each 64 rows


def store(sums: Any, out: Any, origin: tuple[Any, ...], plan: TilePlan) -> None:
    if plan.staged:
        staging = tile.shared(sums.shape, out.dtype)
        tile.copy(sums, staging)
        tile.copy(staging, out, origin=origin)
    else:
        tile.copy(sums, out, origin=origin)


def launch_persistent(stream: Any, tiles: Any, kernel: cl.Kernel, arguments: tuple[Any, ...]) -> None:
    cl.launch(stream, min(tiles, cl.device_properties(stream).multiprocessor_count), None, kernel, arguments)
