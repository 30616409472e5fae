"""Shared tiles and windows of arrays behind one interface: read or write consecutive elements of a row.

Methods that are called for each element and do not branch are `static_def`s, which compile much faster.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, ClassVar

import cudalang as cl
from cudalang.layouts.fragments import Shape
from cudalang.layouts.shared_tiles import CHUNK, MAX_BOX, SWIZZLE_ROWS, Panels
from cudalang.tile.device import updates

MAX_COORDINATE = 2**31 - MAX_BOX  # of a TMA copy. It is aligned, and a box there does not wrap
TMA_ALIGNMENT = 128  # of a box in shared memory


@dataclass(frozen=True)
class Part:
    """The elements of a shared tile that a view covers. The tuples go by the tile's own axes."""

    holds_values: ClassVar[bool] = True
    corner: tuple[Any, ...]
    extents: Shape
    steps: tuple[int, ...]
    is_transposed: bool = False

    @staticmethod
    def whole(shape: Shape) -> Part:
        return Part((0,) * len(shape), shape, (1,) * len(shape))

    @property
    def shape(self) -> Shape:
        return self.extents[::-1] if self.is_transposed else self.extents

    @property
    def is_dense(self) -> bool:
        return not self.is_transposed and max(self.steps) == 1

    @cl.static_def
    def starts_at_multiple(self, axis: int, of: int) -> int:
        """Return the largest factor of `of` that is known to divide the corner's index on `axis`."""
        first = (0, *self.corner)[axis]
        return math.gcd(of, first if isinstance(first, int) else first.value.multiple)

    def known_ranges(self) -> list[range | None]:
        firsts = [first if isinstance(first, int) else first.value.constant for first in self.corner]
        axes = zip(firsts, self.extents, self.steps, strict=True)
        return [None if first is None else range(first, first + n * step, step) for first, n, step in axes]

    @cl.static_def
    def place(self, at: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the row and column in the tile of an element of the view."""
        axes = zip(self.corner, at[:: -1 if self.is_transposed else 1], self.steps, strict=True)
        return (0, *[first + index * step for first, index, step in axes])[-2:]


@dataclass(frozen=True)
class SharedView:
    start: Any  # of the whole tile
    part: Part
    panels: Panels
    needs_fence: bool

    @property
    def shape(self) -> Shape:
        return self.part.shape

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.panels.itemsize

    @property
    def box_rows(self) -> int:
        rows = (1, *self.shape)[-2]
        return rows if rows <= MAX_BOX else math.gcd(rows, MAX_BOX)

    @property
    def dtype(self) -> Any:
        return self.start.pointee_dtype

    @property
    def run(self) -> int:
        part, most = self.part, math.gcd(self.panels.width, self.panels.run, self.shape[-1])
        return 1 if part.is_transposed or part.steps[-1] > 1 else part.starts_at_multiple(-1, most)

    @cl.static_def
    def pointer(self, at: tuple[Any, ...]) -> Any:
        return self.start + self.panels.swizzled_offset(*self.part.place(at))

    @cl.static_def
    def pointer_after(self, at: tuple[Any, Any], distance: tuple[int, int]) -> Any:
        """The pointer to `at + distance`. Whole periods of the swizzle are added last, as a constant."""
        part = self.part
        rows, columns = (
            a * b for a, b in zip(distance[:: -1 if part.is_transposed else 1], part.steps, strict=True)
        )
        (row, column), near = part.place(at), (rows % SWIZZLE_ROWS, columns % self.panels.width)
        pointer = self.start + self.panels.swizzled_offset(row + near[0], column + near[1])
        return pointer + self.panels.offset(rows - near[0], columns - near[1])

    def is_whole(self) -> Any:
        return True

    def read(self, at: tuple[Any, ...], count: int, inside: bool = False) -> Any:
        return cl.Vector(self.pointer(at).load(count=count, alignment=count * self.panels.itemsize))

    def write(self, at: tuple[Any, ...], values: Any, inside: bool = False) -> None:
        self.pointer(at).store(values.astype(self.dtype), alignment=len(values) * self.panels.itemsize)

    def publish(self) -> None:
        """Make this thread's writes visible to TMA and the tensor cores. Call it after the last write."""
        if self.needs_fence:
            cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())


@dataclass(frozen=True)
class Window:
    """The tile of `array` that starts at `origin` and spans `axes`. It may overhang the array."""

    holds_values: ClassVar[bool] = True
    array: Any
    origin: tuple[Any, ...]
    axes: tuple[int, ...]
    shape: Shape
    fill: Any = None  # what is read outside the array, in the tile's type; None for zero
    reduction: str | None = None  # how a write is combined with what is there
    rows: Window | None = None  # of an array that says which row of `array` each of the tile's is

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def run(self) -> int:
        return self.aligned_run()

    @cl.static_def
    def aligned_run(self) -> int:
        """Return how many elements one access can move, given the known alignment of array and origin."""
        inner, array = self.axes[-1], self.array
        if array._steps[inner].constant != 1 or (self.rows is not None and len(self.axes) == 1):
            return 1
        others = [step.multiple for axis, step in enumerate(array._steps) if axis != inner]
        in_elements = min(array._address.multiple, CHUNK) // array.dtype.itemsize
        return max(math.gcd(in_elements, self.origin[inner].value.multiple, self.shape[-1], *others), 1)

    @cl.static_def
    def index(self, at: tuple[Any, ...]) -> tuple[Any, ...]:
        moves = dict(zip(self.axes, at, strict=True))
        return tuple(first + moves.get(axis, 0) for axis, first in enumerate(self.origin))

    @cl.static_def
    def contains(self, at: tuple[Any, ...], extents: Shape) -> Any:
        spans = dict(zip(self.axes[::-1], extents[::-1], strict=False))
        pairs = enumerate(zip(self.index(at), self.array.shape, strict=True))
        inside = [(index >= 0) & (index <= size - spans.get(axis, 1)) for axis, (index, size) in pairs]
        return functools.reduce(operator.and_, inside)

    def is_whole(self) -> Any:
        """Whether accesses may say `inside`. Those to gathered rows ignore it, and test each run."""
        return self.rows is not None or self.contains((0,) * len(self.shape), self.shape)

    def line(self, at: tuple[Any, ...]) -> Window:
        """A window without `rows` that has the same row at `at`."""
        if self.rows is None:
            return self
        return self.at_row(self.rows.listed(at[0], self.array.shape[self.axes[0]]) - at[0])

    def listed(self, place: Any, row_count: Any) -> Any:
        """Read a number from a list of rows. It is -1 past the list's ends, or if there is no such row."""
        is_inside = self.contains((place,), (1,))
        row = cl.where(is_inside, self.pointer((place,)).load(mask=is_inside), -1)
        return cl.where((row >= 0) & (row < row_count), row, -1)  # now it fits the array's indices

    @cl.static_def
    def at_row(self, row: Any) -> Window:
        """The window without `rows` that starts at this row."""
        origin = tuple(x.dtype(row) if axis == self.axes[0] else x for axis, x in enumerate(self.origin))
        return dataclasses.replace(self, origin=origin, rows=None)

    @cl.static_def
    def pointer(self, at: tuple[Any, ...]) -> Any:
        return self.array.pointer(self.index(at))

    def read(self, at: tuple[Any, ...], count: int, inside: bool = False) -> Any:
        if self.rows is not None:
            return self.line(at).read(at, count)
        values = self._load(at, count, inside)
        if self.fill is None:
            return values
        values = values.astype(self.fill.dtype)
        return values if inside else cl.where(self.contained(at, count), values, self.fill)

    @cl.static_def
    def contained(self, at: tuple[Any, ...], count: int) -> Any:
        return cl.Vector(*[self.contains(moved(at, step), (1,)) for step in range(count)])

    def _load(self, at: tuple[Any, ...], count: int, inside: bool) -> Any:
        if inside or self.contains(at, (count,)):
            return cl.Vector(self.pointer(at).load(count=count, alignment=count * self.dtype.itemsize))
        places = [moved(at, step) for step in range(count)]
        return cl.Vector(*[self.pointer(place).load(mask=self.contains(place, (1,))) for place in places])

    def write(self, at: tuple[Any, ...], values: Any, inside: bool = False) -> None:
        values = values.astype(self.dtype)
        if self.rows is not None:
            self.line(at).write(at, values)
        elif inside or self.contains(at, (len(values),)):
            self._store(at, values)
        elif len(values) > 1 and self.contains(at, (1,)):  # a run is aligned, so only its end can be cut off
            for step in cl.range(len(values) - 1, unroll=1):
                if self.contains(moved(at, step), (1,)):
                    self._store(moved(at, step), cl.Vector(values[step]))

    def _store(self, at: tuple[Any, ...], values: Any) -> None:
        if self.reduction is None:
            self.pointer(at).store(values, alignment=len(values) * self.dtype.itemsize)
        else:
            updates.update(self.reduction, self.pointer(at), values)

    def publish(self) -> None:
        pass


@dataclass(frozen=True)
class Repeated:
    """A source whose every element is `value`."""

    value: Any
    run: int = CHUNK

    def read(self, at: tuple[Any, ...], count: int, inside: bool = False) -> Any:
        return cl.Vector.fill(self.value, count)


@cl.static_def
def moved(at: tuple[Any, ...], columns: Any) -> tuple[Any, ...]:
    return (*at[:-1], at[-1] + columns)
