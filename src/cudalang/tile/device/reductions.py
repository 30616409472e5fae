"""Reduces within each thread, then across lanes, then across warps."""

from __future__ import annotations

import math
from typing import Any

import cudalang as cl
from cudalang.ops.allocation import allocate_shared
from cudalang.tile.buffers import WARP, Team
from cudalang.tile.layout import Layout

_FUNCTION_NAMES = {"max": "maximum", "min": "minimum"}


@cl.static_def
def _exchanges(layout: Layout, kept: tuple[int, ...]) -> tuple[list[int], list[tuple[int, int]]]:
    """The lane distances to combine over, and the place and size of the thread digits that cross warps."""
    distances, crossing, place = [], [], 1
    for size, axis, _ in layout.threads:
        if axis is not None and axis not in kept:
            lanes = math.gcd(size, WARP // place) if WARP % place == 0 else 1
            distances += [place << bit for bit in range(lanes.bit_length() - 1)]
            crossing += [(place * lanes, size // lanes)] * (size > lanes)
        place *= size
    return distances, crossing


@cl.static_def
def _registers_by_result(layout: Layout, kept: tuple[int, ...]) -> list[list[int]]:
    groups: dict[tuple[int, ...], list[int]] = {offset: [] for offset in layout.projected(kept).offsets()}
    for register, offset in enumerate(layout.offsets()):
        groups[tuple(offset[axis] for axis in kept)].append(register)
    return list(groups.values())


def reduce_registers(team: Team, values: Any, layout: Layout, op: Any, kept: tuple[int, ...]) -> Any:
    """The result, in the layout projected on the axes that are `kept`."""
    combine = getattr(cl, _FUNCTION_NAMES.get(op.name, op.name))
    groups = [cl.Vector(*[values[at] for at in group]) for group in _registers_by_result(layout, kept)]
    result = cl.Vector(*[group.reduce(op, reassociate=True) for group in groups])
    distances, crossing = _exchanges(layout, kept)
    for distance in distances:
        result = combine(result, cl.shfl_xor_sync(result, distance))
    if not crossing:
        return result
    scratch, thread = allocate_shared((team.size, len(result)), result.dtype), team.thread()
    for place, size in crossing:
        team.sync()  # an earlier pass through here may still be reading
        scratch.pointer(thread).store(result)
        team.sync()
        first = thread - thread // place % size * place
        result = cl.Vector(scratch.pointer(first).load(count=len(result)))
        for other in range(1, size):
            result = combine(result, scratch.pointer(first + other * place).load(count=len(result)))
    return result
