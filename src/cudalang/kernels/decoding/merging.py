"""Merges the results that warps and blocks have found for different keys of one query."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels.dependent_launches import allow_next_kernel, can_start_early, wait_for_previous_kernel
from cudalang.tile.device.softmax import LOWEST_PEAK

WARPS = 8  # of a block that merges
LOADS = 6  # that a thread has in flight


@dataclass(frozen=True)
class Partial:
    """Some columns of a row's sum of values, with the weights `2 ** ((score - peak) * factor)`."""

    sums: Any
    peak: Any
    total: Any  # of the weights

    @staticmethod
    def merged(parts: list[Partial], factor: Any) -> Partial:
        peak = cl.Vector(*[part.peak for part in parts]).reduce("max")
        shrinks = [cl.exp2((part.peak - peak) * factor, flush_to_zero=True) for part in parts]
        sums = sum([part.sums * shrink for part, shrink in zip(parts, shrinks, strict=True)])
        return Partial(
            sums, peak, sum([part.total * shrink for part, shrink in zip(parts, shrinks, strict=True)])
        )


@dataclass(frozen=True)
class Slots:
    """Where partial results wait. Both arrays are indexed by slot and row."""

    sums: Any
    statistics: Any  # the peak and the total

    def load(self, slot: Any, row: Any, column: Any, count: int, is_present: Any = True) -> Partial:
        alignment = min(4 * count, 16)
        sums = self.sums.pointer((slot, row, column)).load(count=count, alignment=alignment, mask=is_present)
        peak, total = self.statistics.pointer((slot, row)).load(count=2, alignment=8, mask=is_present)
        return Partial(sums, cl.where(is_present, peak, LOWEST_PEAK), total)

    def store(self, slot: Any, row: Any, column: Any, part: Partial) -> None:
        self.sums.pointer((slot, row, column)).store(part.sums, alignment=min(4 * len(part.sums), 16))
        if column == 0:
            self.statistics.pointer((slot, row)).store(cl.Vector(part.peak, part.total), alignment=8)


@dataclass(frozen=True)
class Results:
    out: Any  # (batch, heads, queries, dim), with rows that start at multiples of 16 bytes
    lse: Any  # or None
    scale: float  # of the scores, which are kept without it; it is positive

    @property
    def factor(self) -> Any:
        return self.scale * math.log2(math.e)

    def store(self, place: tuple[Any, ...], column: Any, part: Partial) -> None:
        if column < self.out.shape[3]:
            values = part.sums * cl.where(part.total == 0, 0.0, cl.rcp(part.total, approx=True))
            self.out.pointer((*place, column)).store(values.astype(self.out.dtype), alignment=2 * len(values))
        if self.lse is not None and column == 0:
            log = part.peak * self.scale + cl.log(part.total, approx=True)
            self.lse[place] = cl.where(part.total == 0, -math.inf, log)


@cl.kernel(thread_count=32 * WARPS)
def merge_blocks(slots: Slots, results: Results, work: Any, team: int, width: cl.Constant[int]) -> None:
    """A team of warps takes each row. `work` has the `rows`, and says where their parts are."""
    count, rows, warp = width // 32, work.rows, cl.warp_index()
    shared = Slots(*[cl.shared_array((WARPS, 1, size), cl.float32, alignment=16) for size in (width, 2)])
    index, member = divmod(cl.block_index(0) * WARPS + warp, team)
    index, row = divmod(index, rows.height)
    sequence, unit = divmod(cl.int32(index), rows.per_sequence)
    (head, query, exists), column = rows.place(unit, row), cl.lane_index() * count
    first, parts = work.parts_of(min(sequence, len(results.out) - 1), unit)
    parts = parts if exists and parts > 1 and sequence < len(results.out) else 0
    allow_next_kernel()
    wait_for_previous_kernel()
    own = Partial(cl.Vector.fill(0.0, count), cl.float32(LOWEST_PEAK), cl.float32(0))
    for start in cl.range(member, parts, LOADS * team, unroll=1):
        places = [start + at * team for at in range(LOADS)]
        loaded = [slots.load(first + at, row, column, count, at < parts) for at in places]
        own = Partial.merged([own, *loaded], results.factor)
    if team > 1:
        shared.store(warp, 0, column, own)
        cl.syncthreads()
        if member == 0:
            others = [shared.load(warp + at, 0, column, count, at < team) for at in range(1, WARPS)]
            own = Partial.merged([own, *others], results.factor)
    if parts > 0 and member == 0:
        results.store((sequence, head, query), column, own)


def create_slots(like: Any, count: Any, rows: Any, width: int, stream: Any) -> Slots:
    return Slots(
        *[cl.empty_like(like, (count, rows, size), cl.float32, stream=stream) for size in (width, 2)]
    )


def merge(stream: Any, slots: Slots, results: Results, work: Any, usual_parts: Any, width: int) -> None:
    team = min(1 << (cl.cdiv(usual_parts, LOADS) - 1).bit_length(), WARPS)
    blocks = cl.cdiv(len(results.out) * work.rows.per_sequence.value * work.rows.height * team, WARPS)
    arguments = slots, results, work, team, width
    cl.launch(
        stream, blocks, None, merge_blocks, arguments, programmatic_dependent_launch=can_start_early(stream)
    )
