"""Gives a buffer to each fragment variable that depends on a branch or a loop."""

from __future__ import annotations

import dataclasses

import cudalang as cl
from cudalang.ir.dataflow import carried_arguments, incoming_values
from cudalang.ir.nodes import LOOPS, Function, Operation, Value
from cudalang.tile.buffers import FragmentBuffer
from cudalang.tile.program import Program, is_handle, step_of
from cudalang.tile.values import Fragment


def resolve_handles(function: Function, tiles: Program) -> None:
    """A variable that is the same fragment on every path stays that fragment. Any other becomes a copy."""
    incoming = {value: sources for value, sources in incoming_values(function).items() if is_handle(value)}
    aliases: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        return root(aliases[value]) if value in aliases else value

    def reached(value: Value, seen: set[Value]) -> set[Value]:
        if value in seen or value not in incoming:
            return {value} - incoming.keys()
        seen.add(value)
        return set().union(*(reached(source, seen) for source in incoming[value]))

    for _ in incoming:
        for value in incoming.keys() - aliases.keys():
            for sources in ({root(source) for source in incoming[value]} - {value}, reached(value, set())):
                if len(sources) == 1:
                    aliases.setdefault(value, *sources)
    for value in [value for value in incoming if value not in aliases]:
        model = min((tiles.fragments[source] for source in reached(value, set())), key=tiles.buffers.index)
        tiles.fragments[value] = tiles.add(dataclasses.replace(model, layout=None))
    tiles.fragments.update({value: tiles.fragments[root(value)] for value in aliases})
    _check_copies(function, tiles)


def moves_at(op: Operation, tiles: Program) -> list[tuple[FragmentBuffer, FragmentBuffer]]:
    """The copies, each from a source to a destination, that entering a loop or jumping makes."""
    target = op if op.opcode in LOOPS else op.attributes.get("target")
    if target is None:
        return []
    destinations = carried_arguments(target) if op.opcode in (*LOOPS, "continue") else target.results
    pairs = zip(op.operands[len(op.operands) - len(destinations) :], destinations, strict=True)
    buffers = [
        (tiles.fragments[source], tiles.fragments[handle]) for source, handle in pairs if is_handle(handle)
    ]
    return [(source, destination) for source, destination in buffers if source is not destination]


def _check_copies(function: Function, tiles: Program) -> None:
    """Refuse where a copy could be told from Python's second name for one object."""
    order = list(function.body.walk())
    position = {op: at for at, op in enumerate(order)}
    made = {
        tiles.fragments[value]: position[value.op]
        for value in reversed(tiles.fragments)
        if value.op in position and (value.op.opcode != "for" or value not in value.op.results)
    }
    for op in order:
        moves = moves_at(op, tiles)
        for source, destination in moves:
            target = op.attributes.get("target", op)
            repeats = op.opcode == "continue" and made[source] < position[target]
            if op is target or repeats:
                later = order[position[target] + 1 :]
            else:
                later = order[
                    position[target] + 1 + sum(len(list(region.walk())) for region in target.regions) :
                ]
            is_replaced = any(source is other for _, other in moves)
            used = [
                x for x in later if any(is_handle(v) and tiles.fragments[v] is source for v in x.operands)
            ]
            if (used and not is_replaced) or sum(source is other for other, _ in moves) > 1:
                _refuse_writes(
                    [*target.regions[0].walk(), *later] if op.opcode == "continue" else later,
                    {source, destination},
                    op,
                )


def _refuse_writes(operations: list[Operation], buffers: set[FragmentBuffer], move: Operation) -> None:
    for op in operations:
        for tile in step_of(op).writes() if step_of(op) else ():
            if isinstance(tile, Fragment) and tile.buffer in buffers:
                raise cl.TypeCheckingError(
                    f"{tile.buffer.label()} is changed here, but whether it is also another variable's fragment "
                    f"depends on the branch or loop at {move.location and move.location.brief()}",
                    "Give each variable a fragment of its own, and tile.copy into it.",
                    op.location,
                )
