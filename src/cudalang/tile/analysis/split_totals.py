"""Lets each thread keep its own share of a softmax's total through a loop, and adds the shares after it."""

from __future__ import annotations

import dataclasses

from cudalang.ir import hir
from cudalang.ir.nodes import Function, Operation
from cudalang.tile.analysis.flow import jumps_out_of, nested_in
from cudalang.tile.analysis.handles import moves_at
from cudalang.tile.analysis.waits import buffers_of
from cudalang.tile.recording import steps
from cudalang.tile.recording.program import Program, step_of


def split_totals(function: Function, tiles: Program) -> None:
    for region in list(function.body.nested()):
        for loop in [op for op in region.operations if isinstance(op, hir.Loop) and not jumps_out_of(op)]:
            for op in loop.regions[0].operations:
                if isinstance(op, hir.Tile) and _can_split(op, loop, tiles):
                    op.step = dataclasses.replace(op.step, is_split=True)
                    at = region.operations.index(loop)
                    region.operations[at : at + 1] = [_sharing(op, False), loop, _sharing(op, True)]


def _can_split(op: hir.Tile, loop: Operation, tiles: Program) -> bool:
    """Whether it is a softmax step that has the loop's only use of its total, and need not convert it."""
    if not isinstance(op.step, steps.SoftmaxStep):
        return False
    total = op.step.total.buffer
    for other in nested_in(loop):
        used = buffers_of(step_of(other).tiles()) if other is not op and step_of(other) else ()
        if total in used or any(total in move for move in moves_at(other, tiles)):
            return False
    return bool(total.layout == op.step.scores.buffer.layout.projected((0,)))


def _sharing(op: hir.Tile, joins: bool) -> Operation:
    step = steps.ShareTotal(op.step.total, op.step.scores.buffer.layout, joins)
    return hir.Tile(step=step, team=op.team).connect((), (), op.location)
