"""Splits a kernel between its own threads and the producer warps that `warp_specialize` adds."""

from __future__ import annotations

import functools

import cudalang as cl
from cudalang.ir import build, hir
from cudalang.ir.context import current
from cudalang.ir.nodes import Function, Operation, Region
from cudalang.isa.rows.barrier import BLOCK_REDUCE, BLOCK_SYNC
from cudalang.ops.sync.threads import MAX_THREADS
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.analysis.pipelining import Ring
from cudalang.tile.analysis.slicing import Slice
from cudalang.tile.device import rings
from cudalang.tile.lowering.access import run
from cudalang.tile.lowering.rewriter import Rewriter
from cudalang.tile.recording.buffers import OWN_THREAD, WARP, WARPGROUP, Team
from cudalang.tile.recording.program import program, step_of

# The registers of a wgmma consumer and of a producer, by the number of consumers, and whether threads gather.
_REGISTERS = {
    (256, False): (232, 40),
    (256, True): (216, 72),
    (384, False): (152, 56),
    (384, True): (152, 56),
}


def add_producer_warps(function: Function, loops: list[hir.For]) -> None:
    bounds, block = function.bounds, program().block
    threads = block.size
    has_room = bounds.thread_count == (threads, 1, 1) and threads + WARPGROUP <= MAX_THREADS
    for loop in loops:
        if not has_room or loop.team != block:
            raise cl.InvalidValueError(
                "warp_specialize needs the whole of a one-dimensional block "
                f"of at most {MAX_THREADS - WARPGROUP} threads",
                location=loop.location,
            )
    bounds.thread_count, bounds.helper_threads = (threads + WARPGROUP, 1, 1), WARPGROUP


def split_roles(analysis: Analysis, body: list[Operation], ends: bool) -> None:
    ctx, block = current(), analysis.tiles.block
    filled = [ring for ring in analysis.rings if ring.is_specialized]
    by_tma = [ring for ring in filled if ring.method == "tma"]
    by_threads = [ring for ring in filled if ring not in by_tma]
    uses_wgmma = "wgmma" in map(analysis.instruction_of, analysis.steps)
    may_rebalance = uses_wgmma and not ctx.function.bounds.max_registers_per_thread
    gathers = any(step_of(op).source.rows is not None for ring in by_threads for op in ring.copies)
    registers = _REGISTERS.get((block.size, gathers)) if may_rebalance else None
    if registers:
        ctx.function.bounds.min_blocks_per_sm = 1
    roles = ctx.append_structured(hir.If(), [(analysis.tiles.warp() < block.size // WARP).value])
    with ctx.inside(roles.regions[0]) as consumers:
        if registers:
            cl.setmaxregister_increase(registers[0])
        Rewriter(analysis).emit(body)
        if ends:
            ctx.append(hir.Yield(target=roles))
    _leave_producers_out(consumers, block.size)
    with ctx.inside(roles.regions[1]):
        if registers:
            cl.setmaxregister_decrease(registers[1])
        ctx.location = filled[0].loop.location
        produce = functools.partial(_produce, analysis, body)
        if not by_tma:
            produce(by_threads)
        elif by_tma[0].producers is OWN_THREAD:  # all its values are then uniform, which is much faster
            build.when(run(Team(block.size, WARP, 0).elect).value, lambda: produce(by_tma))
        else:
            build.when((analysis.tiles.warp() == block.size // WARP).value, lambda: produce(by_tma))
        if by_tma and (by_threads or analysis.block_wide):
            build.when((analysis.tiles.warp() > block.size // WARP).value, lambda: produce(by_threads))
        ctx.append(hir.Yield(target=roles))


def _produce(analysis: Analysis, body: list[Operation], filled: list[Ring]) -> None:
    part = Slice(analysis.structure, [*(op for ring in filled for op in ring.copies), *analysis.block_wide])
    if part.obstacle is not None:
        message = "the producer warps would have to repeat this, and cannot"
        raise cl.TypeCheckingError(message, location=part.obstacle.location)
    producer = Rewriter(analysis, part)
    producer.emit(body)
    for ring in filled:
        current().location = ring.loop.location
        producer.as_producer(rings.finish_producing, ring)


def _leave_producers_out(region: Region, threads: int) -> None:
    """A barrier for the whole block becomes one for the threads that the kernel declared."""
    for op in region.walk():
        if hir.is_instruction(op, BLOCK_SYNC, BLOCK_REDUCE) and not op.form.choices["counted"]:
            op.form = op.form.row.form(**{**op.form.choices, "counted": True})
            op.operands.insert(1, build.constant(threads, cl.uint32))
