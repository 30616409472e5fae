"""Splits a block into groups of warps that do different work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.pipeline.agents import WARP, WARPGROUP

_WARPS_IN_GROUP = WARPGROUP // WARP


@dataclass(frozen=True)
class Role:
    """Consecutive warps of a block. Its indices count from its own first thread."""

    first_warp: cl.Constant[int]
    warps: cl.Constant[int]
    barrier_id: cl.Constant[int]
    warp_in_block: Any

    @property
    def active(self) -> Any:
        """Whether this thread has the role."""
        return cl.uint32(self.warp_index) < self.warps

    @property
    def thread_count(self) -> int:
        return self.warps * WARP

    @property
    def thread_index(self) -> Any:
        return cl.linear_thread_index() - self.first_warp * WARP

    @property
    def warp_index(self) -> Any:
        return self.warp_in_block - self.first_warp

    @property
    def warpgroup_index(self) -> Any:
        cl.static_assert(
            self.first_warp % _WARPS_IN_GROUP == 0, "a warpgroup starts at a multiple of four warps"
        )
        return self.warp_index // _WARPS_IN_GROUP

    def elect(self) -> Any:
        """True in one thread of the role. Whole warps make this call."""
        return self.warp_index == 0 and (
            cl.elect_sync() if cl.current_target().major >= 9 else cl.lane_index() == 0
        )

    def sync(self) -> None:
        """Wait for the role's other threads."""
        cl.barrier_sync_block(self.thread_count, self.barrier_id, aligned=True)


def warp_roles(*warps: int) -> tuple[Role, ...]:
    """Roles of these numbers of warps, in order from the block's first. Every thread makes this call.

    They take the block's barriers from 15 downwards, leaving the low ones to you.
    """
    cl.static_assert(0 < len(warps) < 16, "a block has 1 to 15 roles")
    cl.static_assert(
        all(type(count) is int and count > 0 for count in warps), "warps are positive compile-time ints"
    )
    threads: Any = cl.linear_thread_count()
    cl.static_assert(
        type(threads) is not int or threads >= sum(warps) * WARP,
        f"the roles need {sum(warps) * WARP} threads, but the block has {threads}",
    )
    warp = cl.warp_index(uniform=True)
    return tuple(Role(sum(warps[:at]), count, 15 - at, warp) for at, count in enumerate(warps))
