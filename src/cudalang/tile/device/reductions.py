"""Reduces within each thread, then across lanes, then across warps."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.layouts.fragments import Layout, Shape
from cudalang.ops.values.vector import elementwise, reducer
from cudalang.tile.device import padding
from cudalang.tile.device.scratch import borrow
from cudalang.tile.recording.buffers import WARP, Team

_IDENTITIES = {"add": -0.0, "mul": 1, "bitwise_and": -1, "bitwise_or": 0, "bitwise_xor": 0}


@cl.static_def
def identity(op: Any, dtype: cl.DType, propagate_nan: bool) -> Any:
    """Return the identity element of `op`, for filling padding."""
    if op.name in _IDENTITIES:
        return _IDENTITIES[op.name]
    if dtype.format is None:
        return dtype.min if op.name == "max" else dtype.max
    return (-math.inf if op.name == "max" else math.inf) if propagate_nan else math.nan


@cl.static_def
def _combine(op: Any, propagate_nan: bool, *values: Any) -> Any:
    return functools.reduce(functools.partial(elementwise, reducer(op, propagate_nan)), values)


class Level(NamedTuple):
    """A digit along an axis whose elements are combined."""

    stride: int
    size: int
    place: int = 0  # its weight in the thread's number; 0 for a digit of the register's

    @property
    def is_lane_bit(self) -> bool:
        return self.size == 2 and WARP % (2 * self.place) == 0

    @cl.static_def
    def digit_of(self, thread: Any) -> Any:
        return thread // self.place % self.size


@cl.static_def
def thread_levels(layout: Layout, axes: Sequence[int]) -> list[Level]:
    """List the thread's digits on these axes, with each bit of the lane's number as a digit of its own."""
    levels, place = [], 1
    for size, axis, stride in layout.threads:
        if axis in axes:
            lanes = math.gcd(size, WARP // place) if WARP % place == 0 else 1
            levels += [Level(stride << bit, 2, place << bit) for bit in range(lanes.bit_length() - 1)]
            levels += [Level(stride * lanes, size // lanes, place * lanes)] * (size > lanes)
        place *= size
    return levels


@cl.static_def
def exchange(team: Team, values: Any, level: Level, halvings: Sequence[Level] = ()) -> list[Any]:
    """Return the `values` of each thread that differs from this one only on the level.

    After `halvings`, lanes hold different parts of the values, and each gets all the parts back.
    """
    count, thread = len(values) << len(halvings), team.thread()
    scratch = cl.Array.from_parts(borrow(team, team.size * count, values.dtype), (team.size, count))
    holder = thread - sum(each.digit_of(thread) * each.place for each in halvings)
    part = sum(each.digit_of(thread) * (count >> at) for at, each in enumerate(halvings, 1))
    team.sync()  # an earlier pass through here may still be reading
    (scratch.pointer(holder) + part).store(values)
    team.sync()
    first = holder - level.digit_of(thread) * level.place
    return [
        cl.Vector(scratch.pointer(first + digit * level.place).load(count=count))
        for digit in range(level.size)
    ]


@cl.static_def
def within_thread(
    team: Team, values: Any, layout: Layout, op: Any, propagate_nan: bool, kept: tuple[int, ...]
) -> Any:
    """Combine first the registers that are padding in the same threads, so one selection drops them."""
    groups: dict[Shape, dict[Any, list[Any]]] = {offset: {} for offset in layout.projected(kept).offsets()}
    tests = padding.tests_on(team, layout, [axis for axis in range(len(layout.shape)) if axis not in kept])
    for value, offset, test in zip(values, layout.offsets(), tests, strict=True):
        groups[tuple(offset[axis] for axis in kept)].setdefault(test, []).append(value)

    def combined(elements: Any) -> Any:
        return cl.Vector(*elements).reduce(op, propagate_nan=propagate_nan, reassociate=True)

    def unless_padding(test: Any, total: Any) -> Any:
        nothing = values.dtype(identity(op, values.dtype, propagate_nan))
        return total if test is None else cl.where(cl.Scalar(test), total, nothing)

    totals = [[unless_padding(test, combined(x)) for test, x in group.items()] for group in groups.values()]
    return cl.Vector(*map(combined, totals))


def reduce_registers(
    team: Team, values: Any, layout: Layout, op: Any, propagate_nan: bool, kept: tuple[int, ...]
) -> Any:
    """Reduce over all axes but `kept`. The result has the layout `layout.projected(kept)`."""
    own = within_thread(team, values, layout, op, propagate_nan, kept)
    return across_threads(team, own, layout, op, propagate_nan, kept)


def across_threads(
    team: Team, result: Any, layout: Layout, op: Any, propagate_nan: bool, kept: tuple[int, ...]
) -> Any:
    """Combine what `within_thread` gave each thread."""
    levels = thread_levels(layout, [axis for axis in range(len(layout.shape)) if axis not in kept])
    lane_bits = [level for level in levels if level.is_lane_bit]
    # If shared memory will hand every thread all the results, two lanes can each take half of the work.
    halvings = lane_bits[: (len(result) & -len(result)).bit_length() - 1] if lane_bits != levels else []
    for at, level in cl.static_iter(enumerate(levels)):
        if at < len(halvings):
            is_upper, half = level.digit_of(team.thread()) == 1, len(result) // 2
            lower, upper = result[:half], result[half:]
            own, given = cl.where(is_upper, upper, lower), cl.where(is_upper, lower, upper)
            result = _combine(op, propagate_nan, own, cl.shfl_xor_sync(given, level.place))
        elif level.is_lane_bit:
            result = _combine(op, propagate_nan, result, cl.shfl_xor_sync(result, level.place))
        else:
            parts = exchange(team, result, level, halvings if at == len(lane_bits) else ())
            result = _combine(op, propagate_nan, *parts)
    return result
