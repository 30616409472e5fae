"""Warpgroups hand the tensor cores round. Each waits at its own barrier, where the one before it arrives."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.tile.recording.buffers import WARPGROUP, Team


def _barrier_of(team: Team, ids: tuple[int, ...], ahead: int) -> Any:
    group, chosen = team.warp() // 4, ids[ahead % len(ids)]
    for other in cl.static_iter(range(1, len(ids))):
        chosen = cl.where(group == other, ids[(other + ahead) % len(ids)], chosen)
    return chosen


def take(team: Team, ids: tuple[int, ...]) -> None:
    cl.barrier_sync_block(2 * WARPGROUP, _barrier_of(team, ids, 0), aligned=True)


def give(team: Team, ids: tuple[int, ...]) -> None:
    cl.barrier_arrive_block(2 * WARPGROUP, _barrier_of(team, ids, 1), aligned=True)


def begin(team: Team, ids: tuple[int, ...]) -> None:
    """Give the first warpgroup the turn."""
    if team.warp() // 4 == len(ids) - 1:
        give(team, ids)


def end(team: Team, ids: tuple[int, ...]) -> None:
    """Leave no arrival behind."""
    if team.warp() // 4 == 0:
        take(team, ids)
