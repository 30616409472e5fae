"""What attention's tile kernels share: where the sequences are, which keys a query sees, and its scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cudalang as cl
from cudalang import tile
from cudalang.ops.math.derivative import with_derivative

SLOT = 128  # rows; a sequence takes whole slots in a workspace, so no tile there holds two sequences
SMALLEST_SCALE = 2.0**-149  # as good as zero, but keeps a hidden key's score at minus infinity
_HEADS_TOGETHER = 4  # whose longest blocks start first. More would not stay in L2


class Tiling(NamedTuple):
    width: int  # dim, rounded up
    queries: int
    keys: int
    threads: int
    is_specialized: bool


@dataclass(frozen=True)
class Sequence:
    """One of a dense batch, or of those that are packed into the rows of a batch of one."""

    index: Any
    span: tuple[Any, Any] | None  # its rows, if it is packed
    base: Any  # its first row in a workspace

    def rows(self, array: Any, head: Any) -> Any:
        return array[self.index, head] if self.span is None else array[0, head, self.span[0] : self.span[1]]


def count_tiles(x: Any, slots: Any, height: int) -> Any:
    """The tiles in the slots of one head. Some may be empty."""
    return (cl.cdiv(x.shape[2], SLOT) if slots is None else len(slots)) * (SLOT // height)


def find_tile(x: Any, q: Any, slots: Any, height: int, backwards: bool = False) -> tuple[Sequence, Any, Any]:
    """Return the sequence, the head and the first row of this block's tile of `x`."""
    count, all_heads = count_tiles(x, slots, height), x.shape[0] * x.shape[1]
    together = min(all_heads & -all_heads, _HEADS_TOGETHER)
    rank, member = divmod(cl.block_index(0), together)
    group, rank = divmod(rank, count)
    batch, head = divmod(group * together + member, x.shape[1])
    first = (count - 1 - rank if backwards else rank) * height
    if slots is None:
        return Sequence(batch, None, batch * cl.cdiv(q.shape[2], SLOT) * SLOT), head, first
    index, start, end = (slots[first // SLOT, at] for at in range(3))
    base = first_slot(index, start) * SLOT
    return Sequence(index, (start, end), base), head, first - base


def first_slot(index: Any, start: Any) -> Any:
    return start // SLOT + index


@cl.kernel(thread_count=128)
def fill_slots(starts: Any, tokens: Any, slots: Any) -> None:
    """Give each slot its sequence's index, start and end. A warp takes each sequence."""
    if (index := cl.block_index(0) * 4 + cl.warp_index()) < len(starts) - 1:
        start, end = starts[index], starts[index + 1]
        is_whole = starts[0] == 0 and starts[len(starts) - 1] == tokens
        is_valid = is_whole and 0 <= start <= end <= tokens
        assert is_valid, "packed_attention: 'starts' must rise from 0 to the number of tokens"
        for slot in range(first_slot(index, start) + cl.lane_index(), first_slot(index + 1, end), 32):
            slots[slot, 0], slots[slot, 1], slots[slot, 2] = index, start, end


@dataclass(frozen=True)
class Band:
    """Query i sees keys i - left to i + right. A `left` of None has no limit."""

    left: Any
    right: Any

    def key_steps(self, top: Any, tiling: Tiling, queries: Any, keys: Any) -> tuple[Any, Any]:
        """The first tile of keys that a tile of queries sees, and how many."""
        first = 0 if self.left is None else max(top - self.left, 0) // tiling.keys
        end = min(min(top + tiling.queries, queries) + self.right, keys) if top < queries else 0
        return first, cl.cdiv(end, tiling.keys) - first

    def query_steps(self, start: Any, tiling: Tiling, queries: Any, keys: Any) -> tuple[Any, Any]:
        """The first tile of queries that sees a tile of keys, and how many."""
        first = max(start - self.right, 0) // tiling.queries
        end = queries if self.left is None else min(start + tiling.keys + self.left, queries)
        return first, cl.cdiv(end if start < keys else 0, tiling.queries) - first

    def shows(self, query: Any, key: Any, keys: Any) -> Any:
        is_reached = key <= min(query + self.right, keys - 1)
        return is_reached if self.left is None else is_reached & (key >= query - self.left)


@dataclass(frozen=True)
class Scoring:
    scale: float
    arguments: tuple[Any, ...]
    function: cl.Constant[Any]  # score_mod, or None


@dataclass(frozen=True)
class Corner:
    """Where a tile of scores lies. Its rows are queries, or keys if `is_transposed`."""

    sequence: Sequence
    head: Any
    top: Any  # its first query
    start: Any  # its first key
    lengths: tuple[Any, Any]  # of the queries and of the keys
    is_transposed: bool = False

    def place(self, i: Any, j: Any) -> tuple[Any, Any]:
        return (self.top + j, self.start + i) if self.is_transposed else (self.top + i, self.start + j)

    def hide(self, scores: Any, band: Band, filler: float) -> None:
        last_query, last_key = self.place(scores.shape[0] - 1, scores.shape[1] - 1)
        keys = self.lengths[1]
        if not (band.shows(self.top, last_key, keys) & band.shows(last_query, self.start, keys)):
            for i, j in tile.parallel(*scores.shape):
                scores[i, j] = scores[i, j] if band.shows(*self.place(i, j), keys) else filler

    def modified(self, product: Any, i: Any, j: Any, scoring: Scoring) -> tuple[Any, Any]:
        """The score of a product, and its derivative by the scaled product."""
        return with_derivative(scoring.function, product * scoring.scale, *self._arguments(i, j, scoring))

    def score(self, product: Any, i: Any, j: Any, scoring: Scoring) -> Any:
        scaled = product * scoring.scale
        return (
            scaled if scoring.function is None else scoring.function(scaled, *self._arguments(i, j, scoring))
        )

    def _arguments(self, i: Any, j: Any, scoring: Scoring) -> tuple[Any, ...]:
        """Past a sequence's end, the function gets its last place, with which it may index arrays."""
        query, key = (min(at, length - 1) for at, length in zip(self.place(i, j), self.lengths, strict=True))
        return self.sequence.index, self.head, query, key, *scoring.arguments
