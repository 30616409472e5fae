"""The recorded tile operations. Each says which tiles it reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from cudalang.layouts.index_maps import IndexMap, whole


@dataclass(frozen=True, eq=False)
class Step:
    holds_values: ClassVar[bool] = True
    is_collective: ClassVar[bool] = True  # whether the whole team must reach it together

    def __str__(self) -> str:
        return type(self).__name__

    def reads(self) -> tuple[Any, ...]:
        return ()

    def writes(self) -> tuple[Any, ...]:
        return ()

    def tiles(self) -> tuple[Any, ...]:
        return (*self.reads(), *self.writes())


@dataclass(frozen=True, eq=False)
class Allocate(Step):
    """Gives a new fragment's handle."""

    is_collective = False


@dataclass(frozen=True, eq=False)
class Coordinates(Step):
    """Gives the indices of a parallel loop."""

    is_collective = False


@dataclass(frozen=True, eq=False)
class JoinTeam(Step):
    """Marks where a team's threads start to work together, and so can meet at a barrier."""


@dataclass(frozen=True, eq=False)
class PrintLayout(Step):
    is_collective = False
    fragment: Any


@dataclass(frozen=True, eq=False)
class Fill(Step):
    tile: Any
    value: Any

    def writes(self) -> tuple[Any, ...]:
        return (self.tile,)


@dataclass(frozen=True, eq=False)
class Arange(Step):
    tile: Any

    def writes(self) -> tuple[Any, ...]:
        return (self.tile,)


@dataclass(frozen=True, eq=False)
class Insert(Step):
    """Writes `source` to a part of a fragment."""

    source: Any
    destination: Any
    index_map: IndexMap  # of the destination to the source

    def reads(self) -> tuple[Any, ...]:
        return (self.source, self.destination)

    def writes(self) -> tuple[Any, ...]:
        return (self.destination,)


@dataclass(frozen=True, eq=False)
class Map(Step):
    function: Callable[..., Any]  # of HIR values
    operands: tuple[Any, ...]
    result: Any
    is_partial: bool  # whether it divides or branches, and so must not be given arbitrary values

    def reads(self) -> tuple[Any, ...]:
        return self.operands

    def writes(self) -> tuple[Any, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class Copy(Step):
    source: Any
    destination: Any
    method: str | None = None
    barrier: Any = None
    lengths: tuple[Any, ...] = ()  # each axis on which an array might be longer than the tile, and its length

    def reads(self) -> tuple[Any, ...]:
        listed = (getattr(side, "rows", None) for side in (self.source, self.destination))
        return (self.source, *filter(None, listed))

    def writes(self) -> tuple[Any, ...]:
        return (self.destination,)


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    source: Any
    op: Any
    propagate_nan: bool
    dtype: Any  # in which the elements are combined
    axis: int | None
    result: Any  # None if it gives a scalar

    def reads(self) -> tuple[Any, ...]:
        return (self.source,)

    def writes(self) -> tuple[Any, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class Scan(Step):
    source: Any
    op: Any
    dtype: Any  # in which the elements are combined
    axis: int
    reverse: bool
    exclusive: bool
    result: Any

    def reads(self) -> tuple[Any, ...]:
        return (self.source,)

    def writes(self) -> tuple[Any, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class SoftmaxStep(Step):
    scores: Any
    scale: Any
    peak: Any
    total: Any
    sums: tuple[Any, ...]
    weights: Any
    is_split: bool = False  # whether each thread of a row has its own share of the total

    def reads(self) -> tuple[Any, ...]:
        return (self.scores, self.peak, self.total, *self.sums)

    def writes(self) -> tuple[Any, ...]:
        return (self.weights, self.peak, self.total, *self.sums)


@dataclass(frozen=True, eq=False)
class ShareTotal(Step):
    """Splits a softmax's total among a row's threads, or joins their shares. The compiler adds these."""

    holds_values = False  # its tile only names a buffer
    total: Any
    layout: Any  # of the scores
    joins: bool

    def reads(self) -> tuple[Any, ...]:
        return (self.total,)

    def writes(self) -> tuple[Any, ...]:
        return (self.total,)


@dataclass(frozen=True, eq=False)
class Unpack(Step):
    source: Any
    bits: int
    is_fp4: bool
    is_interleaved: bool
    result: Any

    @property
    def index_map(self) -> IndexMap:
        """Map the source to the result."""
        *rows, columns = whole(self.result.shape)
        count = self.source.dtype.bitwidth // self.bits
        words = [
            x // (4 * count) * 4 + x // 2 % 4 if self.is_interleaved else x // count for x in columns.indices
        ]
        return (*rows, columns._replace(indices=tuple(words)))

    def reads(self) -> tuple[Any, ...]:
        return (self.source,)

    def writes(self) -> tuple[Any, ...]:
        return (self.result,)


@dataclass(frozen=True, eq=False)
class Gemm(Step):
    a: Any
    b: Any
    c: Any
    transpose_a: bool
    transpose_b: bool
    clear: Any
    waits: bool  # False if the kernel has a `Wait` for it

    @property
    def depth(self) -> int:
        return int(self.a.shape[0 if self.transpose_a else 1])

    def reads(self) -> tuple[Any, ...]:
        return (self.a, self.b) if self.clear.value.constant else (self.a, self.b, self.c)

    def writes(self) -> tuple[Any, ...]:
        return (self.c,)


@dataclass(frozen=True, eq=False)
class Tcgen05Gemm(Gemm):
    barriers: tuple[Any, ...]
    paired: bool


@dataclass(frozen=True, eq=False)
class Wait(Step):
    """The kernel's own wait for the products into `c`. It only asks for a `Finish`."""

    c: Any

    def reads(self) -> tuple[Any, ...]:
        return (self.c,)


@dataclass(frozen=True, eq=False)
class Finish(Step):
    """Waits until only the newest `running` products are unfinished. The compiler adds these."""

    holds_values = False  # its tiles only name their buffers
    running: int
    operands: tuple[Any, ...]
    results: tuple[Any, ...]

    def reads(self) -> tuple[Any, ...]:
        return (*self.operands, *self.results)

    def writes(self) -> tuple[Any, ...]:
        return self.results


@dataclass(frozen=True, eq=False)
class Read(Step):
    is_collective = False
    tile: Any
    indices: tuple[Any, ...]

    def reads(self) -> tuple[Any, ...]:
        return (self.tile,)


@dataclass(frozen=True, eq=False)
class Address(Step):
    """Gives a pointer to an element of a shared tile, through which the kernel may read or write."""

    is_collective = False
    tile: Any
    indices: tuple[Any, ...]

    def writes(self) -> tuple[Any, ...]:
        return (self.tile,)


@dataclass(frozen=True, eq=False)
class Write(Step):
    is_collective = False
    tile: Any
    indices: tuple[Any, ...]
    value: Any

    def writes(self) -> tuple[Any, ...]:
        return (self.tile,)
