"""Emits the code of each tile operation, once layouts and memory are known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cudalang as cl
from cudalang.ir.nodes import Operation, Value
from cudalang.ops.values.vector import elementwise
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.device import copies, padding, unpacking
from cudalang.tile.device.memory import Repeated
from cudalang.tile.lowering.access import (
    layout_of,
    register_layout,
    replicated_element,
    run,
    store,
    view_of,
    write,
)
from cudalang.tile.lowering.copies import expand_copy
from cudalang.tile.lowering.formulas import expand_arange
from cudalang.tile.lowering.parts import expand_insert, is_in_every_thread, load_part, write_element
from cudalang.tile.lowering.products import expand_finish, expand_gemm, expand_tcgen05_gemm
from cudalang.tile.lowering.reductions import expand_reduce, expand_scan
from cudalang.tile.lowering.softmax import expand_share_total, expand_softmax_step
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import Team
from cudalang.tile.shared_tiles import SharedTile
from cudalang.tile.values import Fragment


def _fill(analysis: Analysis, op: Operation, step: steps.Fill, team: Team) -> None:
    if (layout := register_layout(step.tile, team)) is None:
        run(copies.copy_by_threads, team, Repeated(step.value), view_of(step.tile))
    else:
        write(team, step.tile, cl.Vector.fill(step.value, len(layout.offsets())), layout)


def _map(analysis: Analysis, op: Operation, step: steps.Map, team: Team) -> None:
    layout = layout_of(step.result.buffer)
    operands = [
        load_part(team, x.buffer, layout, x._map_to(layout.shape)) if isinstance(x, Fragment) else x
        for x in step.operands
    ]
    if step.is_partial:
        pad = functools.partial(run, padding.replace, team)
        operands = [pad(x, layout, 1) if isinstance(x, cl.Vector) else x for x in operands]
    store(step.result.buffer, elementwise(step.function, *operands))


def _unpack(analysis: Analysis, op: Operation, step: steps.Unpack, team: Team) -> None:
    layout = layout_of(step.result.buffer)
    words = load_part(team, step.source.buffer, layout, step.index_map)
    options = step.bits, step.is_fp4, step.is_interleaved, step.result.dtype
    store(step.result.buffer, run(unpacking.unpack_registers, team, words, layout, *options))


def _element_pointer(step: steps.Read | steps.Write | steps.Address) -> Any:
    if isinstance(step.tile, Fragment):
        return replicated_element(step.tile.buffer, step.indices)
    return run(view_of(step.tile).pointer, step.indices)


def _read_element(analysis: Analysis, op: Operation, step: steps.Read, team: Team) -> Sequence[Value]:
    if isinstance(step.tile, Fragment) and step.tile.buffer.is_computed:
        elements: Sequence[Value] = step.tile.buffer.formula([step.indices]).elements
        return elements
    return [_element_pointer(step).load().value]


def _write_element(analysis: Analysis, op: Operation, step: steps.Write, team: Team) -> None:
    if isinstance(step.tile, Fragment) and not is_in_every_thread(step.tile.buffer):
        write_element(team, step.tile.buffer, step.indices, step.value)
        return
    _element_pointer(step).store(step.value)
    if isinstance(step.tile, SharedTile):
        run(view_of(step.tile).publish)


def _print_layout(analysis: Analysis, op: Operation, step: steps.PrintLayout, team: Team) -> None:
    buffer = step.fragment.buffer
    print(f"{buffer.label()}: {buffer.layout}, {buffer.reason}")


EXPANSIONS: dict[type, Callable[[Analysis, Operation, Any, Team], Sequence[Value] | None]] = {
    steps.Allocate: lambda analysis, op, step, team: op.results,
    steps.JoinTeam: lambda analysis, op, step, team: None,
    steps.PrintLayout: _print_layout,
    steps.Fill: _fill,
    steps.Arange: expand_arange,
    steps.Insert: expand_insert,
    steps.Map: _map,
    steps.Copy: expand_copy,
    steps.Reduce: expand_reduce,
    steps.Scan: expand_scan,
    steps.SoftmaxStep: expand_softmax_step,
    steps.ShareTotal: expand_share_total,
    steps.Unpack: _unpack,
    steps.Gemm: expand_gemm,
    steps.Tcgen05Gemm: expand_tcgen05_gemm,
    steps.Wait: lambda analysis, op, step, team: None,
    steps.Finish: expand_finish,
    steps.Read: _read_element,
    steps.Address: lambda analysis, op, step, team: [_element_pointer(step)._address],
    steps.Write: _write_element,
}
