"""Arranges the `wgmma` products of a pipelined loop so that arithmetic runs beside them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

from cudalang.ir import hir
from cudalang.ir.nodes import Operation, Region
from cudalang.tile.analysis.flow import jumps_out_of, nested_in
from cudalang.tile.analysis.handles import moves_at
from cudalang.tile.analysis.waits import buffers_of, is_private
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import WARPGROUP, Buffer, FragmentBuffer
from cudalang.tile.recording.program import step_of
from cudalang.tile.shared_tiles import SharedTile
from cudalang.tile.values import Fragment

if TYPE_CHECKING:
    from cudalang.tile.analysis.decisions import Analysis

_ACCUMULATOR_REGISTERS = 192  # of a thread, which leaves the arithmetic some of its own


def _pipelined_loops(body: Region) -> list[hir.For]:
    return [op for op in body.walk() if isinstance(op, hir.For) and op.stages]


def start_products_early(body: Region, analysis: Analysis) -> None:
    """Start a product right after the one before it, if only work in registers lies between them."""
    for loop in _pipelined_loops(body):
        operations = loop.body.operations
        products = [op for op in operations if op in analysis.asynchronous]
        running_sums = {step_of(op).c.buffer for op in products if not step_of(op).clear.value.constant}
        for earlier, later in itertools.pairwise(products):
            first, last = operations.index(earlier) + 1, operations.index(later)
            between = operations[first:last]
            own = [
                op
                for op in between
                if isinstance(step_of(op), steps.Allocate) and op.result in later.operands
            ]
            passed = [op for op in between if op not in own]
            sums = running_sums | {step_of(op).c.buffer for op in (earlier, later)}
            fits = sum(each.layout.register_count for each in sums) <= _ACCUMULATOR_REGISTERS
            if fits and step_of(later).waits and all(_can_pass(later, op, analysis) for op in passed):
                operations[first : last + 1] = [*own, later, *passed]


def _can_pass(product: Operation, op: Operation, analysis: Analysis) -> bool:
    step = step_of(product)
    used, written = buffers_of((step.a, step.b, step.c)), set[Buffer]()
    for part in nested_in(op):
        if not is_private(part) or not set(part.results).isdisjoint(product.operands):
            return False
        if (other := step_of(part)) is not None:
            if step.c.buffer in buffers_of(other.reads()) or isinstance(other, steps.Gemm | steps.Wait):
                return False
            written |= buffers_of(other.writes())
        elif isinstance(part, hir.Jump | hir.Loop) and analysis.moves_fragments(part):
            return False
    is_in_registers = all(isinstance(buffer, FragmentBuffer) for buffer in written)
    return is_in_registers and written.isdisjoint(used) and not jumps_out_of(op)


class Turns(NamedTuple):
    """Warpgroups take turns to start a loop's last products and the next iteration's first ones.

    The arithmetic of one then runs beside the products of another, as in FlashAttention-3.
    """

    loop: hir.For
    scope: Operation  # that loop or one around it, in which the turn keeps going round
    first: Operation  # the product with which a turn starts
    last: Operation  # and the one, in the next iteration, with which it ends
    barrier_ids: tuple[int, ...]  # at which each warpgroup waits for its turn


def plan_turns(body: Region, analysis: Analysis) -> list[Turns]:
    plans: list[Turns] = []
    for loop in _pipelined_loops(body):
        operations, groups = loop.body.operations, loop.team.size // WARPGROUP
        busy = [at for at, op in enumerate(operations) if not _may_be_in_a_turn(op, analysis)]
        if not busy or groups < 2 or not loop.specialized or loop.stages < 2 or jumps_out_of(loop):
            continue
        leading, trailing = (
            [op for op in part if op in analysis.asynchronous]
            for part in (operations[: busy[0]], operations[busy[-1] :])
        )
        products = [op for op in loop.body.walk() if op in analysis.inference.products]
        is_straight = analysis.structure.jumps[loop] == operations[-1:]
        if leading and trailing and products == leading + trailing and is_straight:
            ids = tuple(analysis.barrier_ids.spare() for _ in range(groups))
            plans.append(Turns(loop, _outermost_loop(loop, analysis), trailing[0], leading[-1], ids))
    return plans


def _outermost_loop(loop: Operation, analysis: Analysis) -> Operation:
    """So that the first warpgroup can start the loop again while the last is still finishing it."""
    outer = analysis.structure.parent.get(loop)
    if not isinstance(outer, hir.Loop) or jumps_out_of(outer):
        return loop
    ends_kernel = any(isinstance(op, hir.Return) for op in nested_in(outer))
    return loop if ends_kernel else _outermost_loop(outer, analysis)


def _may_be_in_a_turn(op: Operation, analysis: Analysis) -> bool:
    """A warpgroup that has the turn must not wait for another, as at a barrier, and should not compute."""
    step = step_of(op)
    if any(op in each.before or op in each.after for each in analysis.hazards.values()):
        return False
    if op in analysis.asynchronous:
        wanted = analysis.inference.products[op].operand_layout
        return isinstance(step.a, SharedTile) or analysis.holds_as(step.a, wanted)
    if step is not None:
        return isinstance(step, steps.Allocate) or op in analysis.ring_of
    keeps_layouts = all(source.layout == to.layout for source, to in moves_at(op, analysis.tiles))
    return not op.regions and (is_private(op) or isinstance(op, hir.Continue)) and keeps_layouts


def find_pins(body: Region, analysis: Analysis) -> dict[Operation, list[FragmentBuffer]]:
    """For each wait and each start of a turn, the fragments that must have been computed by then.

    libNVVM moves arithmetic to its first use, which would put it after the product that it should overlap.
    """
    pins, turn_starts = {}, {each.first for each in analysis.turns}
    for region in body.nested():
        written: set[Buffer] = set()
        for at, op in enumerate(region.operations):
            step = step_of(op)
            if isinstance(step, steps.Finish) or op in turn_starts:
                used = [x for later in region.operations[at:] for x in _fragments_read_by(later, analysis)]
                pins[op] = [buffer for buffer in dict.fromkeys(used) if buffer in written]
            if op in pins or op in analysis.asynchronous:
                written = set()
            elif step is not None:
                written |= buffers_of(step.writes())
    return pins


def _fragments_read_by(op: Operation, analysis: Analysis) -> list[FragmentBuffer]:
    read = step.reads() if (step := step_of(op)) else ()
    moved = [source for source, _ in moves_at(op, analysis.tiles)]
    return [*(tile.buffer for tile in read if isinstance(tile, Fragment)), *moved]
