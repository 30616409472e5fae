"""Finds the fragments that pass through a shared tile on their way to an array, and need no barrier there.

If each warp holds whole boxes of the tile, it writes them and stores them by itself, while the others go on.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

from cudalang.ir.nodes import Operation
from cudalang.layouts.fragments import Digit, Layout, Shape
from cudalang.layouts.matrices import is_padded, thread_bits
from cudalang.layouts.shared_tiles import SWIZZLE_ROWS, Panels
from cudalang.tile.analysis.late_stores import must_finish
from cudalang.tile.analysis.overlap import keeps_to_a_grid
from cudalang.tile.device.memory import Window
from cudalang.tile.recording import steps
from cudalang.tile.recording.program import step_of, team_of
from cudalang.tile.values import Fragment

if TYPE_CHECKING:
    from cudalang.tile.analysis.decisions import Analysis


class WarpStore(NamedTuple):
    writer: Operation  # the copy of the fragment to the tile
    layout: Layout
    box: Shape
    corners: list[Shape]  # of a warp's boxes, from its first element


def find_warp_stores(analysis: Analysis) -> dict[Operation, WarpStore]:
    found = {}
    for op, method in analysis.methods.items():
        if method == "tma" and isinstance(step_of(op).destination, Window):
            writer = _only_writer(op, analysis)
            if writer is not None and _needs_no_order(op, analysis):
                layout = step_of(writer).source.buffer.layout
                if boxes := _boxes_of_a_warp(layout, step_of(op).source.buffer.panels):
                    found[op] = WarpStore(writer, layout, *boxes)
    return found


def _only_writer(store: Operation, analysis: Analysis) -> Operation | None:
    """The copy of a fragment that fills the store's tile, if the tile has no other use."""
    structure, tile = analysis.structure, step_of(store).source
    writer, *others = structure.writers[tile.buffer] or [store]
    step = step_of(writer)
    if others or structure.readers[tile.buffer] != [store] or tile.buffer.count > 1:
        return None
    if not isinstance(step, steps.Copy) or not isinstance(step.source, Fragment):
        return None
    is_whole = tile.part is None and step.destination.part is None
    return writer if is_whole and team_of(writer) == team_of(store) == analysis.tiles.block else None


def _needs_no_order(store: Operation, analysis: Analysis) -> bool:
    """Whether no element of the array is accessed by two warps, in an order that matters."""
    if must_finish(store, analysis):
        return False
    is_once = not analysis.is_repeated_tma_store(store)
    return is_once or keeps_to_a_grid(step_of(store).destination, analysis.structure.can_vary)


def _boxes_of_a_warp(layout: Layout, panels: Panels) -> tuple[Shape, list[Shape]] | None:
    """The shape and the corners of the boxes that make up a warp's elements, if TMA can copy them."""
    lanes, warps = thread_bits(layout)
    if len(layout.shape) != 2 or any(digit.axis is None for digit in (*lanes, *warps)):
        return None
    box, apart = [1, 1], list[Digit]()
    for digit in sorted((*lanes, *layout.registers), key=lambda digit: digit.stride):
        if digit.axis is not None and digit.stride == box[digit.axis]:
            box[digit.axis] *= digit.size
        elif digit in lanes:
            return None
        else:
            apart.append(digit)
    if is_padded(layout) or not panels.swizzled or box[0] % SWIZZLE_ROWS or box[1] % panels.width:
        return None
    starts = [
        [sum(x) for x in itertools.product(*digits)]
        for digits in ([range(0, d.size * d.stride, d.stride) for d in apart if d.axis == a] for a in (0, 1))
    ]
    return tuple(box), list(itertools.product(*starts))
