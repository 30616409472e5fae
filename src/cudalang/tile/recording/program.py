"""Records tile operations in the HIR. They are expanded once the whole kernel is known."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import cudalang as cl
from cudalang.ir import hir
from cudalang.ir.context import IRContext, current
from cudalang.ir.nodes import Operation, Region, Value
from cudalang.tile.recording.buffers import WARP, Buffer, FragmentBuffer, Team, place
from cudalang.tile.recording.slices import View

_Buffer = TypeVar("_Buffer", bound=Buffer)


class Program:
    """The tiles of one kernel."""

    def __init__(self, ctx: IRContext) -> None:
        shape = ctx.function.bounds.thread_count
        if shape is None or math.prod(shape) % WARP:
            raise cl.TypeCheckingError(
                "tiles need a block of whole warps whose size is known at compile time",
                "Declare it, as in @cl.kernel(thread_count=128).",
            )
        self.block = Team(0, math.prod(shape), 0)
        # By region, since each path out of a `with tile.team(…)` leaves it on its own.
        self._teams: dict[Region, Team] = {}
        self.buffers: list[Buffer] = []
        self.scratch: dict[Team, Any] = {}  # a pointer to each team's, once memory is allocated
        self.prologue: list[Operation] = []  # goes before all else that lowering emits
        self._warp: Any = None
        self.fragments: dict[Value, FragmentBuffer] = {}  # by the handle that variables carry

    def warp(self) -> Any:
        """The warp's index in the block. It is read once, since a shuffle in a loop delays the products."""
        if self._warp is None:
            with current().inside(Region()) as region:
                self._warp = cl.warp_index(uniform=True)
            self.prologue += region.operations
        return self._warp

    def describe_largest(self) -> str | None:
        """Name the fragment that takes the most registers, for a warning of spills."""
        sizes = {x: x.words for x in self.fragments.values() if x.memory is not None and not x.tensor_memory}
        if not sizes:
            return None
        largest = max(sizes, key=lambda buffer: sizes[buffer])
        made = f" ({place(largest.location)})" if largest.name else ""
        return f"{largest.label()}{made}, with {sizes[largest]} registers, is laid out {largest.reason}"

    @property
    def team(self) -> Team:
        region: Region | None = current().region
        while region is not None and region not in self._teams:
            region = region.parent
        return self.block if region is None else self._teams[region]

    def switch_team(self, team: Team) -> None:
        self._teams[current().region] = team

    def add(self, buffer: _Buffer) -> _Buffer:
        self.buffers.append(buffer)
        return buffer


def program() -> Program:
    ctx = current()
    tiles: Program = ctx.function.tiles or Program(ctx)
    ctx.function.tiles = tiles
    return tiles


class _HandleDType(cl.DType):
    """The type of the HIR value by which a variable names a fragment."""


@functools.cache
def handle_dtype(shape: tuple[int, ...], dtype: cl.DType) -> cl.DType:
    return _HandleDType(f"Fragment[{dtype}, {' × '.join(map(str, shape))}]", 32, cl.dtypes.Kind.OPAQUE)


def is_handle(value: Value) -> bool:
    return isinstance(value.dtype, _HandleDType)


def map_values(item: Any, change: Callable[[Value], Value]) -> Any:
    """A copy of a step, or of one of its fields, with each HIR value replaced."""
    if isinstance(item, Value):
        return change(item)
    if isinstance(item, cl.Scalar):
        return cl.Scalar(change(item.value))
    if isinstance(item, cl.Pointer):
        return cl.Pointer(change(item._address))
    if isinstance(item, cl.Array):
        extents, steps = map_values((item._extents, item._steps), change)
        return cl.Array(change(item._address), extents, steps, item._index_dtype)
    if type(item) is tuple:
        return tuple(map_values(part, change) for part in item)
    if getattr(item, "holds_values", False):
        changed = {x.name: map_values(getattr(item, x.name), change) for x in dataclasses.fields(item)}
        return dataclasses.replace(item, **changed)
    return item


def values_in(item: Any) -> list[Value]:
    """List the HIR values that a step, or one of its fields, holds."""
    found: list[Value] = []

    def note(value: Value) -> Value:
        found.append(value)
        return value

    map_values(item, note)
    return found


def record(step: Any, results: Sequence[cl.DType] = ()) -> Operation:
    """Append a tile operation, whose operands are the HIR values that `step` holds."""
    afterwards: list[Any] = []
    step = _without_views(step, step, afterwards)
    op = current().append(hir.Tile(step=step, team=program().team), values_in(step), results)
    for later in filter(None, afterwards):
        record(later)
    return op


def _without_views(item: Any, step: Any, afterwards: list[Any]) -> Any:
    """Replace each view of a fragment with a whole fragment, so that no operation needs to know of views."""
    if type(item) is tuple:
        return tuple(_without_views(part, step, afterwards) for part in item)
    if isinstance(getattr(item, "view", None), View):
        item, later = item._stand_in(step)
        afterwards.append(later)
    elif getattr(item, "holds_values", False):
        fields = {x.name: getattr(item, x.name) for x in dataclasses.fields(item)}
        return dataclasses.replace(
            item, **{k: _without_views(x, step, afterwards) for k, x in fields.items()}
        )
    return item


def step_of(op: Operation) -> Any:
    return op.step if isinstance(op, hir.Tile) else None


def team_of(op: Operation) -> Any:
    """The `Team` of a tile operation or of one of the tile layer's loops, or else None."""
    return op.team if isinstance(op, hir.Tile | hir.For) else None


def is_parallel(op: Operation) -> TypeGuard[hir.For]:
    return isinstance(op, hir.For) and op.parallel is not None


def is_collective(op: Operation) -> bool:
    """Whether its whole team must execute it together."""
    return op.step.is_collective if isinstance(op, hir.Tile) else is_parallel(op)
