"""Emits the code of a copy."""

from __future__ import annotations

import functools
from dataclasses import replace

from cudalang.ir.nodes import Operation
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.analysis.late_stores import must_finish
from cudalang.tile.device import copies, cp_async, registers, tensor_memory
from cudalang.tile.device.memory import Part, Window
from cudalang.tile.lowering.access import (
    columns_of,
    load_as,
    register_layout,
    run,
    view_of,
    write,
)
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import OWN_WARP, WARP, Team
from cudalang.tile.recording.program import step_of
from cudalang.tile.values import Fragment


def expand_copy(analysis: Analysis, op: Operation, step: steps.Copy, team: Team) -> None:
    source, destination = step.source, step.destination
    own, wanted = register_layout(source, team), register_layout(destination, team)
    if isinstance(source, Fragment) and own is not None:
        layout = wanted or own
        if op in analysis.warp_writers and analysis.structure.is_in_loop(op):
            run(copies.finish_reading, OWN_WARP)
        if any(split.writer is op for split in analysis.split_barriers):
            run(copies.wait_for_next_phase, *analysis.own_barriers[op])
        write(team, destination, load_as(team, source.buffer, layout, range(len(layout.shape))), layout)
    elif own is not None:
        write(team, destination, run(tensor_memory.load, team, columns_of(source), own), own)
    elif wanted is not None:
        write(team, destination, run(registers.load_registers, team, view_of(source), wanted), wanted)
    elif analysis.methods[op] != "tma":
        by = cp_async.load if analysis.methods[op] == "cp_async" else copies.copy_by_threads
        run(by, team, view_of(source), view_of(destination))
        finish_load(analysis.methods[op], step, team)
    elif isinstance(destination, Window):
        _store_with_tma(analysis, op, step, team)
    else:
        _load_with_tma(analysis, op, step, team)


def _store_with_tma(analysis: Analysis, op: Operation, step: steps.Copy, team: Team) -> None:
    tile, window = view_of(step.source), step.destination
    parts = [(tile, window)]
    if (store := analysis.warp_stores.get(op)) is not None:
        first = store.layout.first_element(run(team.warp) * WARP)
        corners = [tuple(a + b for a, b in zip(first, corner, strict=True)) for corner in store.corners]
        parts = [
            (
                replace(tile, part=Part(at, store.box, (1, 1))),
                replace(window, origin=window.index(at), shape=store.box),
            )
            for at in corners
        ]
        team = OWN_WARP
        run(team.sync)
    order = must_finish(op, analysis), analysis.last_origins.get(op), op in analysis.late_stores
    run(copies.store_with_tma, team, window, parts, *order)


def _load_with_tma(analysis: Analysis, op: Operation, step: steps.Copy, team: Team) -> None:
    may_change = not analysis.structure.is_unchanging(step_of(op).source.array._address)
    start = functools.partial(run, copies.load_on_barrier, team, step.source, view_of(step.destination))
    if step.barrier is not None:
        start(step.barrier.pointer(), may_change, step.barrier.buffer.in_leader)
    else:
        start(analysis.own_barriers[op][0], may_change, False)
        for load in analysis.awaited_loads[op]:
            run(copies.wait_for_next_phase, *analysis.own_barriers[load])
        finish_load("tma", step, team)


def finish_load(method: str, step: steps.Copy, team: Team) -> None:
    """Emit what follows the wait for a load to a shared tile."""
    if method != "vector" and step.source.fill is not None:
        run(copies.fill_outside, team, step.source, view_of(step.destination))
