"""The memory behind tiles, and the threads that work on it. Lowering fills in what is decided late."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.errors import Location
from cudalang.ir.context import current
from cudalang.tile.layout import Layout, Shape

WARP = 32
WARPGROUP = 128


class Team(NamedTuple):
    """The consecutive threads that execute a tile operation together."""

    first: int
    size: int
    barrier_id: int

    def thread(self) -> Any:
        return (cl.linear_thread_index() - self.first) % self.size  # tells the compiler its range

    def warp(self) -> Any:
        return cl.warp_index(uniform=True) - self.first // WARP

    def elect(self) -> Any:
        if cl.current_target().major < 9:
            return self.thread() == 0
        return self.warp() == 0 and cl.elect_sync()

    def sync(self) -> None:
        cl.barrier_sync_block(self.size, self.barrier_id, aligned=True)


@dataclass(eq=False)
class Buffer:
    shape: Shape  # of one tile
    dtype: cl.DType
    count: int = 1  # of tiles
    name: str | None = None
    location: Location | None = field(default_factory=lambda: current().location)
    memory: Any = None

    def label(self) -> str:
        return (
            f"'{self.name}'" if self.name else f"the tile made at {self.location and self.location.brief()}"
        )


@dataclass(eq=False)
class FragmentBuffer(Buffer):
    team: Team = field(default=Team(0, 0, 0))
    layout: Layout | None = None
    reason: tuple[str, Location | None] = ("", None)  # what decided the layout, and where
    tensor_memory: TensorBuffer | None = None  # where it lives instead of in registers


@dataclass(eq=False)
class SharedBuffer(Buffer):
    swizzled: bool = False
    is_used_asynchronously: bool = (
        False  # by TMA or a tensor core, so that threads' writes need a proxy fence
    )
    stage: Any = None  # the current one, while a pipelined loop that multi-buffers it is lowered


@dataclass(eq=False)
class TensorBuffer(Buffer):
    @property
    def columns(self) -> int:
        """Of one tile: each 128 rows lie beside the previous ones."""
        return self.shape[0] // WARPGROUP * self.shape[1]


@dataclass(eq=False)
class BarrierBuffer(Buffer):
    arrivals: int = 1
    in_leader: bool = False  # a pair of blocks uses the even one's
