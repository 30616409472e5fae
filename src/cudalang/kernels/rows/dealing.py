"""Deals a row out to lanes, then warps, then the blocks of a cluster, in pieces of up to 16 bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl

WARP = 32
LINE_VECTORS = 8  # of 16 bytes, in a cache line


@dataclass(frozen=True)
class RowTiling:
    """The compile-time part of a launch. The numbers of warps and blocks to a row are not in it."""

    vector: int  # elements in one access
    pieces: int  # vectors that a thread holds
    lanes: int  # of one warp that share a row
    ragged: bool  # rows may start and end between multiples of 16 bytes
    scope: str  # what shares a row: "warp", "block" or "cluster"
    skewed: bool = False  # the first lanes stay idle, so that each warp's accesses start on a cache line


@dataclass(frozen=True)
class RowAxes:
    """Where the rows of some arrays are. Strides count elements."""

    rows: Any
    width: int
    axes: tuple[tuple[Any, ...], ...]  # a size and each array's stride; the innermost first
    steps: tuple[Any, ...]  # each array's stride along a row


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of a row that one thread loads or stores at once."""

    column: Any
    length: cl.Constant[int]
    exists: Any

    def load(self, row: Any, step: Any, fill: float) -> cl.Vector:
        source, alignment = row + self.column * step, min(16, self.length * row.pointee_dtype.itemsize)
        return cl.Vector(source.load(count=self.length, alignment=alignment, mask=self.exists, fill=fill))

    def store(self, row: Any, step: Any, values: cl.Vector) -> None:
        target, dtype = row + self.column * step, row.pointee_dtype
        if self.exists:
            target.store(values.astype(dtype), alignment=min(16, self.length * dtype.itemsize))


@dataclass(frozen=True)
class Row:
    """One row of each array, as one of the threads that share it sees it."""

    starts: tuple[Any, ...]
    index: Any
    width: Any  # 0 past the last row
    steps: tuple[Any, ...]
    tiling: cl.Constant[RowTiling]

    @property
    def source(self) -> Any:
        """The row of the first array, whose address decides where the pieces start."""
        return self.starts[0]

    def head(self) -> Any:
        """How many elements of a ragged row lie before its first aligned vector."""
        return -self._address() // self.source.pointee_dtype.itemsize % self.tiling.vector

    def _address(self) -> Any:
        return cl.int32(cl.bitcast(self.source, cl.int64))

    def pieces(self, start: Any = 0) -> Any:
        """This thread's pieces, when the row's threads begin at vector number `start`."""
        vector, lanes, each = self.tiling.vector, self.tiling.lanes, self.tiling.pieces
        thread, count, head, ends = thread_in_row(self.tiling), self.width // vector, 0, []
        if self.tiling.ragged:
            # Aligned vectors cover the middle of the row. What they leave at its ends goes one by one.
            head, count = self.head(), max(count - 1, 0)
            spare = [start + thread + offset for offset in cl.static_iter(range(0, 2 * vector, lanes))]
            columns = [cl.where(index < head, index, index + count * vector) for index in spare]
            ends = [Piece(column, 1, column < self.width) for column in columns]
        first = start + thread // lanes * lanes * each + thread % lanes
        if self.tiling.skewed:
            first -= (self._address() + head * self.source.pointee_dtype.itemsize) // 16 % LINE_VECTORS
        indices = [first + i * lanes for i in cl.static_iter(range(each))]
        return [
            Piece(head + index * vector, vector, cl.uint32(index) < cl.uint32(count)) for index in indices
        ] + ends

    def load(self, pieces: Any, padding: float = 0.0, array: int = 0) -> Any:
        return [piece.load(self.starts[array], self.steps[array], padding) for piece in pieces]

    def store(self, piece: Piece, values: cl.Vector, array: int = -1) -> None:
        piece.store(self.starts[array], self.steps[array], values)


def own_row(arrays: Any, layout: RowAxes, tiling: RowTiling) -> Row:
    """This thread's row, if each block or cluster takes as many as it has threads on its second axis."""
    group = cl.cluster_index(0) if tiling.scope == "cluster" else cl.block_index(0)
    return row_at(cl.int64(group) * cl.thread_count(1) + cl.thread_index(1), arrays, layout, tiling)


def row_at(index: Any, arrays: Any, layout: RowAxes, tiling: RowTiling) -> Row:
    starts, rest = [array.pointer() for array in arrays], index
    width = cl.where(index < layout.rows, layout.width, 0)
    for size, *strides in layout.axes[:-1]:
        rest, position = divmod(rest, size)
        starts = [start + position * stride for start, stride in zip(starts, strides, strict=True)]
    starts = [start + rest * stride for start, stride in zip(starts, layout.axes[-1][1:], strict=True)]
    steps = layout.steps if tiling.vector == 1 else (1,) * len(arrays)
    return Row(tuple(starts), index, width, steps, tiling)


def start_loading_columns(array: Any, piece: Piece, tiling: RowTiling, default: float) -> Any:
    """Start loading a piece of an array with one element for each column, or None for all `default`.

    Returns a function that gives the elements.
    """
    if array is None:
        return lambda: cl.Vector.fill(cl.float32(default), piece.length)
    if tiling.ragged and piece.length > 1:
        return _load_unaligned(array, piece)
    loaded = piece.load(array.pointer(), array.strides[0], 0.0)
    return lambda: loaded


def _load_unaligned(array: Any, piece: Piece) -> Any:
    """Loads the two aligned vectors around a piece, and returns a function that cuts it out of them."""
    length, shift = piece.length, piece.column % piece.length
    around = [Piece(piece.column - shift + at, length, piece.exists) for at in (0, length)]
    loaded = cl.Vector(*[each.load(array.pointer(), 1, 0.0) for each in around])

    def cut() -> Any:
        pair = loaded
        for distance in (4, 2, 1):
            if distance < length and shift & distance:
                pair = cl.Vector(pair[distance:], pair[:distance])
        return pair[:length]

    return cut


def thread_in_row(tiling: RowTiling) -> Any:
    rank = cl.block_rank_in_cluster() if tiling.scope == "cluster" else 0
    return rank * cl.thread_count(0) + cl.thread_index(0)
