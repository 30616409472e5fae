"""How attention with few queries is shared out evenly, although only the device may know the lengths.

A unit is up to 16 rows of queries that read one key head. Its keys are cut into steps. The steps of all units
form one line, of which each block takes an equal stretch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels.attention.problem import Band

ROWS = 16  # of a unit


@dataclass(frozen=True)
class Rows:
    """Numbers the queries of a key head, head by head, and cuts them into units."""

    queries: cl.FastDivisor  # of one head
    group: Any  # heads to a key head
    height: Any  # of a unit
    per_key_head: cl.FastDivisor  # units
    per_sequence: cl.FastDivisor

    @staticmethod
    def of(shape: tuple[Any, ...], key_heads: Any, height: Any) -> Rows:
        group = shape[1] // key_heads
        units = cl.cdiv(group * shape[2], height)
        divisors = [cl.FastDivisor(each) for each in (shape[2], units, key_heads * units)]
        return Rows(divisors[0], group, min(height, group * shape[2]), divisors[1], divisors[2])

    def place(self, unit: Any, row: Any) -> tuple[Any, Any, Any]:
        """Return a row's head and query, and whether it exists. If not, it gets the last one's."""
        key_head, rank = divmod(cl.int32(unit), self.per_key_head)
        index, count = cl.int32(rank * self.height + row), cl.int32(self.group * self.queries.value)
        member, query = divmod(min(index, count - 1), self.queries)
        return cl.int32(key_head * self.group + member), query, index < count


@dataclass(frozen=True)
class Work:
    sequences: Any
    lengths: Any  # None unless the keys are paged
    keys: Any  # of each sequence; with lengths, the most that one may have
    band: Band
    rows: Rows
    blocks: cl.FastDivisor
    step: cl.Constant[int]  # keys

    def keys_of(self, sequence: Any) -> tuple[Any, Any]:
        """The first key that the sequence's queries see, and the end of them."""
        if self.lengths is None:
            return 0, cl.int32(min(self.rows.queries.value + self.band.right, self.keys))
        end = self.lengths[sequence]
        assert 0 <= end <= self.keys, "paged_attention: a length is negative, or longer than its row of pages"
        return 0 if self.band.left is None else max(end - 1 - cl.int32(self.band.left), 0), end

    def steps_of(self, sequence: Any) -> Any:
        """In each of its units. Even with no keys there is one, so that a block stores the result."""
        first, end = self.keys_of(sequence)
        return max((end - first + self.step - 1) // self.step, 1)

    def start_of(self, sequence: Any) -> Any:
        """Its place in the line. The whole warp makes this call."""
        if self.lengths is None:
            return cl.int32(sequence * self.steps_of(0) * self.rows.per_sequence.value)
        steps = cl.int32(0)
        for earlier in range(cl.lane_index(), sequence, 32):
            steps += self.steps_of(earlier)
        return cl.int32(cl.warp_reduce(steps) * self.rows.per_sequence.value)

    def stretch(self) -> tuple[Any, Any]:
        """The steps of a block, and of all. The whole warp makes this call."""
        total = self.start_of(self.sequences)
        return cl.int32(total + self.blocks.value - 1) // self.blocks, total

    def sequence_at(self, place: Any) -> tuple[Any, Any]:
        """The sequence that has a place in the line, and its start. The whole warp makes this call."""
        units = cl.int32(self.rows.per_sequence.value)
        if self.lengths is None:
            sequence = place // (units * self.steps_of(0))
            return sequence, self.start_of(sequence)
        first, start = cl.int32(0), cl.int32(0)
        while True:
            own = first + cl.lane_index()
            steps = units * self.steps_of(own) if own < self.sequences else 0
            ends = start + cl.warp_scan(steps)
            passed = cl.int32(cl.warp_reduce(cl.int32(ends <= place)))
            if passed < 32:
                return first + passed, cl.shfl_sync(ends - steps, passed)
            first, start = first + 32, cl.shfl_sync(ends, 31)

    def parts_of(self, sequence: Any, unit: Any) -> tuple[Any, Any]:
        """The first slot of a unit's partial results, and how many there are. One is never stored."""
        steps, stretch = self.steps_of(sequence), self.stretch()[0]
        start = self.start_of(sequence) + unit * steps
        first = start // stretch
        return self.slot(sequence, unit, first), (start + steps - 1) // stretch - first + 1

    def slot(self, sequence: Any, unit: Any, block: Any) -> Any:
        """Units and blocks both rise along the line, so their sum is unique."""
        return cl.int32(sequence * self.rows.per_sequence.value + unit + block)
