"""Finds the arguments that a kernel may write through."""

from __future__ import annotations

from collections.abc import Iterator

from cudalang.dtypes import Kind
from cudalang.ir.dataflow import incoming_values
from cudalang.ir.nodes import Function, Operation, Value
from cudalang.isa.instruction import Effects, flat_operands


def _written_addresses(op: Operation) -> Iterator[Value]:
    """The addresses that `op` writes, and those that it lets out of our sight."""
    if op.opcode == "store":
        yield from op.operands
    elif op.opcode in ("inline_ptx", "external"):
        yield from op.operands
    elif op.opcode == "intrinsic" and (form := op.attributes["form"]).row.writes:
        for operand, value in zip(flat_operands(form.inputs), op.operands, strict=True):
            if operand.name in form.row.writes or operand.dtype.kind is not Kind.POINTER:
                yield value


def _may_hold_address(value: Value) -> bool:
    return value.dtype.bitwidth == 64 and value.dtype.format is None


def written_arguments(function: Function) -> set[int]:
    incoming = incoming_values(function)
    pending = [value for op in function.body.walk() for value in _written_addresses(op)]
    seen: set[Value] = set()
    written = set()
    while pending:
        value = pending.pop()
        if value in seen or value.op is None or not _may_hold_address(value):
            continue
        seen.add(value)
        op = value.op
        if "argument" in op.attributes:
            written.add(op.attributes["argument"])
        elif op.regions:
            pending += incoming.get(value, ())
        elif op.opcode != "load" and not (
            op.opcode == "intrinsic" and op.attributes["form"].row.effects & Effects.MEMORY
        ):
            pending += op.operands
    return written
