"""The tile layer's pass: analyse, allocate, then rewrite the kernel without tile operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.ir import hir
from cudalang.ir.context import current
from cudalang.ir.nodes import Function, Operation, Region
from cudalang.ops.copies.tensor_map import TensorMap
from cudalang.ops.memory.allocation import allocate_shared
from cudalang.passes.dead_code import remove_dead_code
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.analysis.lifetimes import Pool
from cudalang.tile.device import rings, tensor_memory
from cudalang.tile.device.memory import TMA_ALIGNMENT
from cudalang.tile.device.scratch import new_scratch
from cudalang.tile.lowering.access import layout_of, run
from cudalang.tile.lowering.rewriter import Rewriter
from cudalang.tile.lowering.roles import add_producer_warps, split_roles
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import (
    WARP,
    BarrierBuffer,
    FragmentBuffer,
    SharedBuffer,
    Team,
    TensorBuffer,
    place,
)
from cudalang.tile.recording.program import program, team_of

_MIN_TENSOR_COLUMNS, _MAX_TENSOR_COLUMNS = 32, 512
_MAX_FRAGMENT_REGISTERS = 1024


def lower_tiles(function: Function) -> None:
    remove_dead_code(function)
    analysis = Analysis(function, program())
    original, function.body = function.body, Region()
    with current().inside(function.body):
        _emit_kernel(function, analysis, original)


def _emit_kernel(function: Function, analysis: Analysis, original: Region) -> None:
    ctx, tiles = current(), analysis.tiles
    ctx.location = function.location._replace(caller=function.location)
    specialized = [ring for ring in analysis.rings if ring.is_specialized]
    if specialized:
        add_producer_warps(function, [ring.loop for ring in specialized])
    # The barriers that the kernel asked for are set up first, wherever it did so.
    hoisted = [buffer.memory._address.op for buffer in tiles.buffers if isinstance(buffer, BarrierBuffer)]
    for region in original.nested():
        region.operations = [op for op in region.operations if op not in hoisted]
    function.body.operations += hoisted
    free_tensor_memory = _allocate(analysis)
    ends = bool(original.operations) and isinstance(original.operations[-1], hir.Return)
    body = original.operations[: -1 if ends else None]
    if specialized:
        split_roles(analysis, body, ends)
    else:
        Rewriter(analysis).emit(body)
    if ends or specialized:
        free_tensor_memory()
        ctx.append(hir.Return())
    maps = [
        TensorMap(slot.result, None) for slot in function.slots if isinstance(slot, hir.TensorMapParameter)
    ]
    if maps:
        start = function.location._replace(caller=function.location)
        tiles.prologue += ctx.built(start, run, _prefetch, maps)
    function.body.operations[:0] = tiles.prologue


def _prefetch(maps: list[TensorMap]) -> None:
    """Or else each first copy would wait for its own map, after the one before it."""
    if cl.linear_thread_index() == 0:
        for tensor_map in maps:
            cl.prefetch_tensor_map(tensor_map)


def _initialize(barriers: Any, arrivals: int) -> None:
    if cl.linear_thread_index() == 0:
        for at in range(barriers.shape[0]):
            cl.mbarrier_initialize(barriers.pointer(at), arrivals)


def _allocate(analysis: Analysis) -> Callable[[], None]:
    """Emit the kernel's prologue, and return a function that emits its epilogue."""
    ctx, tiles = current(), analysis.tiles
    for buffer in tiles.buffers:
        ctx.location = buffer.location
        if isinstance(buffer, FragmentBuffer):
            buffer.memory = None if buffer.is_computed else _registers_for(buffer)
        elif isinstance(buffer, SharedBuffer) and buffer not in analysis.pool.offsets:
            shape = buffer.count, buffer.panels.pitch
            buffer.memory = allocate_shared(shape, buffer.dtype, alignment=TMA_ALIGNMENT)
            buffer.memory._adopt_name(buffer.name or "tile")
        elif isinstance(buffer, BarrierBuffer):
            run(_initialize, buffer.memory, buffer.arrivals)
    ctx.location = ctx.function.location._replace(caller=ctx.function.location)
    tiles.scratch = {team: new_scratch() for team in analysis.hazards}
    if analysis.pool.offsets:
        _allocate_pool(analysis.pool)
    for op in analysis.steps:
        if analysis.is_lone_tma_load(op) or analysis.instruction_of(op) == "tcgen05":
            analysis.own_barriers[op] = _new_barrier(op, arrivals=1, parity=0)
        elif analysis.is_repeated_tma_store(op):
            origin = analysis.steps[op].destination.origin
            analysis.last_origins[op] = cl.local_array(len(origin), origin[0].dtype)
            analysis.last_origins[op].pointer().store(cl.Vector.fill(0, len(origin), origin[0].dtype))
    for _, writer, _ in analysis.split_barriers:  # the first wait has nothing to wait for
        analysis.own_barriers[writer] = _new_barrier(writer, team_of(writer).size // WARP, parity=1)
    for ring in analysis.rings:
        ctx.location, stages = ring.loop.location, ring.loop.stages
        ring.barriers = ctx.call(pipeline.create, stages, *ring.agents(), synchronize=False)
        ring.positions = run(rings.new_positions)
    has_user_barriers = any(isinstance(buffer, BarrierBuffer) for buffer in tiles.buffers)
    if analysis.rings or analysis.own_barriers or has_user_barriers:
        run(pipeline.sync)
    return _allocate_tensor_memory(analysis)


def _new_barrier(op: Operation, arrivals: int, parity: int) -> tuple[Any, Any]:
    """Return an mbarrier, and a local array with the parity that this thread waits for next."""
    current().location = op.location
    barrier, phase = allocate_shared(1, cl.mbarrier), cl.local_array(1, cl.int32)
    phase[0] = parity
    run(_initialize, barrier, arrivals)
    return barrier.pointer(), phase


def _allocate_pool(pool: Pool) -> None:
    current().location = next(iter(pool.offsets)).location
    memory = allocate_shared(pool.bytes, cl.uint8, alignment=TMA_ALIGNMENT)
    memory._adopt_name(" or ".join(dict.fromkeys(buffer.name or "tile" for buffer in pool.offsets)))
    for buffer, offset in pool.offsets.items():
        start = cl.bitcast(memory.pointer(offset), cl.pointer_dtype(buffer.dtype, "SHARED"))
        buffer.memory = cl.Array.from_parts(start, (buffer.count, buffer.panels.pitch))


def _registers_for(buffer: FragmentBuffer) -> cl.Array:
    count = layout_of(buffer).register_count
    if count > _MAX_FRAGMENT_REGISTERS:
        raise cl.InvalidValueError(
            f"each thread would hold {count:,} elements of {buffer.label()}, laid out {buffer.reason}",
            f"The limit is {_MAX_FRAGMENT_REGISTERS:,}. Use a smaller tile, more threads, or a shared tile.",
        )
    return cl.local_array(count, buffer.dtype, alignment=4)


def _cta_group(analysis: Analysis) -> str:
    products = {op: step for op, step in analysis.steps.items() if analysis.instruction_of(op) == "tcgen05"}
    paired = [op for op, step in products.items() if isinstance(step, steps.Tcgen05Gemm) and step.paired]
    single = [op for op in products if op not in paired]
    if paired and single:
        raise cl.InvalidValueError(
            "the hardware allows one kind of product in a kernel, "
            f"but this uses two CTAs and {place(single[0].location)} one",
            location=paired[0].location,
        )
    return "CTA_2" if paired else "CTA_1"


def _allocate_tensor_memory(analysis: Analysis) -> Callable[[], None]:
    ctx, block = current(), analysis.tiles.block
    if helpers := ctx.function.bounds.helper_threads:
        block = Team(0, block.size + helpers, analysis.barrier_ids.spare())
    buffers = [buffer for buffer in analysis.tiles.buffers if isinstance(buffer, TensorBuffer)]
    if not buffers:
        return lambda: None
    bounds = ctx.function.bounds
    if not bounds.max_registers_per_thread:  # or ptxas may spill, to fit more blocks than tensor memory does
        bounds.min_blocks_per_sm = bounds.min_blocks_per_sm or 1
    needed, ctx.location = sum(buffer.count * buffer.columns for buffer in buffers), buffers[-1].location
    if needed > _MAX_TENSOR_COLUMNS:
        raise cl.InvalidValueError(
            f"the tiles need {needed} columns of tensor memory, but a block has {_MAX_TENSOR_COLUMNS}"
        )
    columns, group = max(1 << (needed - 1).bit_length(), _MIN_TENSOR_COLUMNS), _cta_group(analysis)
    start = following = run(tensor_memory.allocate, block, columns, group)
    for buffer in buffers:
        buffer.memory, following = following, following + buffer.count * buffer.columns
    return lambda: run(tensor_memory.free, block, start, columns, group)
