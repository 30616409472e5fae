"""Where the results and region arguments of structured operations get their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from cudalang.ir.nodes import Function, Operation, Value

_Node = TypeVar("_Node")
FOR_BOUNDS = 3  # a `for` has its start, stop and step before the values that it carries


def carried_arguments(loop: Operation) -> list[Value]:
    return loop.regions[0].arguments[1:] if loop.opcode == "for" else loop.regions[0].arguments


def incoming_values(function: Function) -> dict[Value, list[Value]]:
    incoming: dict[Value, list[Value]] = defaultdict(list)

    def connect(destinations: list[Value], sources: list[Value]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            incoming[destination].append(source)

    for op in function.body.walk():
        if op.opcode == "for":
            connect(carried_arguments(op), op.operands[FOR_BOUNDS:])
            connect(op.results, carried_arguments(op))
        elif op.opcode == "loop":
            connect(carried_arguments(op), op.operands)
        elif (target := op.attributes.get("target")) is not None:
            connect(carried_arguments(target) if op.opcode == "continue" else target.results, op.operands)
    return incoming


def reachable(starts: Iterable[_Node], successors: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    found = set(starts)
    pending = list(found)
    while pending:
        pending += (new := set(successors.get(pending.pop(), ())) - found)
        found |= new
    return found
