"""Scans one digit of an axis at a time: the totals of each digit are scanned by the digits above it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.layouts.fragments import Layout, Shape
from cudalang.ops.values.vector import elementwise, reducer
from cudalang.tile.device import padding
from cudalang.tile.device.conversions import pick
from cudalang.tile.device.reductions import Level, exchange, thread_levels
from cudalang.tile.recording.buffers import Team


@cl.static_def
def scan_registers(
    team: Team, values: Any, layout: Layout, axis: int, op: Any, identity: Any, reverse: bool, exclusive: bool
) -> Any:
    levels = [Level(digit.stride, digit.size) for digit in layout.registers if digit.axis == axis]
    levels = sorted([*levels, *thread_levels(layout, [axis])], key=lambda level: level.stride)
    combine = functools.partial(elementwise, reducer(op, propagate_nan=op.name in ("max", "min")))
    scan = _Scan(team, axis, combine, identity, reverse)
    return scan.through(levels, padding.replace(team, values, layout, identity), layout.offsets(), exclusive)


@dataclass(frozen=True)
class _Scan:
    team: Team
    axis: int
    combine: Callable[[Any, Any], Any]
    identity: Any
    reverse: bool

    def through(self, levels: Sequence[Level], values: Any, offsets: list[Shape], exclusive: bool) -> Any:
        """Scan `values`, each of which is the total of the digits below these levels."""
        if not levels:
            return self._nothing(values) if exclusive else values
        if not levels[0].place:
            return self._in_registers(levels, values, offsets, exclusive)
        before, total = self._across_threads(levels[0], values)
        before = self.combine(self.through(levels[1:], total, offsets, exclusive=True), before)
        return before if exclusive else self.combine(before, values)

    def _nothing(self, like: Any) -> Any:
        return cl.Vector.fill(like.dtype(self.identity), len(like), like.dtype)

    def _in_registers(
        self, levels: Sequence[Level], values: Any, offsets: list[Shape], exclusive: bool
    ) -> Any:
        stride, size, _ = levels[0]
        digits = [offset[self.axis] // stride % size for offset in offsets]
        order = range(size)[:: -1 if self.reverse else 1]
        groups = [[at for at, digit in enumerate(digits) if digit == value] for value in order]
        running = list(itertools.accumulate((pick(values, group) for group in groups), self.combine))
        carry = self.through(levels[1:], running[-1], [offsets[at] for at in groups[0]], exclusive=True)
        parts = [carry] * exclusive + [self.combine(carry, each) for each in running[: size - exclusive]]
        results = dict(zip(itertools.chain(*groups), cl.Vector(*parts).elements, strict=True))
        return cl.Vector.of([results[at] for at in range(len(values))])

    def _across_threads(self, level: Level, values: Any) -> tuple[Any, Any]:
        """Return the total of the threads that come before this one on the level, and that of all."""
        own = level.digit_of(self.team.thread())
        if level.is_lane_bit:
            other = cl.shfl_xor_sync(values, level.place)
            is_second = own == int(not self.reverse)
            return cl.where(is_second, other, self._nothing(values)), self.combine(values, other)
        before = total = self._nothing(values)
        theirs = list(enumerate(exchange(self.team, values, level)))
        for digit, each in theirs[:: -1 if self.reverse else 1]:
            before, total = cl.where(own == digit, total, before), self.combine(total, each)
        return before, total
