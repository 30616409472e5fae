"""Finds the tiles that a loop of products overwrites, whose barrier for that can be split in two.

A warp arrives after its last read in one iteration, and waits before its write in the next. By then the
others have long arrived, so a warpgroup that is ahead stays ahead, and can start its next product.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cudalang.ir import hir
from cudalang.ir.nodes import Operation
from cudalang.tile.analysis.flow import jumps_out_of
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import Buffer, SharedBuffer, Team
from cudalang.tile.recording.program import step_of, team_of
from cudalang.tile.values import Fragment

if TYPE_CHECKING:
    from cudalang.tile.analysis.decisions import Analysis


class SplitBarrier(NamedTuple):
    tile: Buffer
    writer: Operation
    last_reader: Operation


def split_barriers(analysis: Analysis, team: Team, needed_before: set[Operation]) -> list[SplitBarrier]:
    """`needed_before` are the operations that would otherwise get a whole barrier."""
    structure, found = analysis.structure, []
    for tile, (writer, *others) in [each for each in structure.writers.items() if each[1]]:
        loop, step, readers = structure.parent.get(writer), step_of(writer), structure.readers[tile]
        if (
            others
            or writer not in needed_before
            or team_of(writer) != team
            or not _is_straight(loop, analysis)
        ):
            continue
        is_filled = isinstance(step, steps.Copy) and isinstance(step.source, Fragment)
        operations = loop.regions[0].operations if loop else []
        later = operations[operations.index(writer) + 1 :]
        is_multiplied = all(op in later and _is_wgmma(op, analysis) and team_of(op) == team for op in readers)
        if isinstance(tile, SharedBuffer) and is_filled and readers and is_multiplied:
            found.append(SplitBarrier(tile, writer, max(readers, key=later.index)))
    return found


def _is_straight(loop: Operation | None, analysis: Analysis) -> bool:
    """Whether every iteration runs all of the body."""
    if not isinstance(loop, hir.For) or jumps_out_of(loop):
        return False
    return analysis.structure.jumps[loop] == loop.body.operations[-1:]


def _is_wgmma(op: Operation, analysis: Analysis) -> bool:
    return isinstance(step_of(op), steps.Finish) or analysis.instruction_of(op) == "wgmma"
