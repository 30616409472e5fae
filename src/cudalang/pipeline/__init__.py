"""Rings of stages between producers and consumers, warp roles, and tile scheduling."""

from cudalang.pipeline.agents import CpAsync, Tcgen05, Threads, Tma, Warps, Wgmma
from cudalang.pipeline.ring import Pipeline, Stage, State, create, sync
from cudalang.pipeline.roles import Role, warp_roles
from cudalang.pipeline.scheduling import TileScheduler
from cudalang.pipeline.topology import multicast_mask

__all__ = [
    "CpAsync",
    "Pipeline",
    "Role",
    "Stage",
    "State",
    "Tcgen05",
    "Threads",
    "TileScheduler",
    "Tma",
    "Warps",
    "Wgmma",
    "create",
    "multicast_mask",
    "sync",
    "warp_roles",
]
