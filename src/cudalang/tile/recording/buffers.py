"""The memory behind tiles, and the threads that work on it. Lowering fills in what is decided late."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.errors import Location
from cudalang.ir.context import current
from cudalang.layouts.fragments import Layout, Shape
from cudalang.layouts.shared_tiles import Panels

WARP = 32
WARPGROUP = 128


def place(location: Location | None) -> str:
    """The file and line, for a message."""
    return "an unknown line" if location is None else location.brief()


class Reason(NamedTuple):
    """What decided a layout, and where."""

    why: str = ""
    location: Location | None = None

    def __str__(self) -> str:
        return f"{self.why} ({place(self.location)})"


@cl.static_def
def _warp_in_block() -> Any:
    tiles: Any = current().function.tiles
    return tiles.warp()


class Team(NamedTuple):
    """The consecutive threads that execute a tile operation together."""

    first: int
    size: int
    barrier_id: int

    @property
    def threads(self) -> range:
        return range(self.first, self.first + self.size)

    def thread(self) -> Any:
        return (cl.linear_thread_index() - self.first) % self.size  # tells the compiler its range

    def warp(self) -> Any:
        return _warp_in_block() - self.first // WARP

    def elect(self) -> Any:
        if cl.current_target().major < 9:
            return self.thread() == 0
        return self.warp() == 0 and cl.elect_sync()

    def sync(self) -> None:
        cl.barrier_sync_block(self.size, self.barrier_id, aligned=True)


class _OwnWarp(Team):
    def elect(self) -> Any:
        return cl.elect_sync()

    def sync(self) -> None:
        cl.syncwarp()


class _OwnThread(Team):
    def elect(self) -> Any:
        return True


OWN_THREAD = _OwnThread(0, 1, 0)  # for code that one thread has been elected to run
OWN_WARP = _OwnWarp(0, WARP, 0)  # the team of whichever warp runs the code


@dataclass(eq=False)
class Buffer:
    shape: Shape  # of one tile
    dtype: cl.DType
    count: int = 1  # of tiles
    name: str | None = None
    location: Location | None = field(default_factory=lambda: current().location)
    memory: Any = None

    def label(self) -> str:
        return f"'{self.name}'" if self.name else f"the tile made at {place(self.location)}"


@dataclass(eq=False)
class FragmentBuffer(Buffer):
    team: Team = field(default=Team(0, 0, 0))
    layout: Layout | None = None
    reason: Reason = field(default_factory=Reason)
    is_stated: bool = False  # whether the user gave its layout
    preferred: Layout | None = None  # its layout if no use needs another
    is_computed: bool = False  # from its indices wherever it is used, so it is not stored
    formula: Any = None  # of a computed one: gives its elements at a list of places
    # Its elements in other layouts since it was last written, by the region that converted them.
    converted: dict[tuple[Any, Layout], Any] = field(default_factory=dict, init=False)
    tensor_memory: TensorBuffer | None = None  # where it lives instead of in registers

    @property
    def words(self) -> int:
        """How many 32-bit registers it takes in each thread."""
        assert self.layout is not None
        return -(-self.layout.register_count * self.dtype.itemsize // 4)


@dataclass(eq=False)
class SharedBuffer(Buffer):
    swizzled: bool = False
    is_used_asynchronously: bool = False  # by TMA or a tensor core, so threads' writes need a proxy fence

    @property
    def panels(self) -> Panels:
        return Panels.of(self.shape, self.dtype, self.swizzled)

    @property
    def bytes(self) -> int:
        return self.count * self.panels.pitch * self.dtype.itemsize


@dataclass(eq=False)
class TensorBuffer(Buffer):
    @property
    def columns(self) -> int:
        """The columns of tensor memory that one tile takes. Each 128 rows lie beside the previous 128."""
        return self.shape[0] // WARPGROUP * self.shape[1]


@dataclass(eq=False)
class BarrierBuffer(Buffer):
    arrivals: int = 1
    in_leader: bool = False  # a pair of blocks uses the even one's
