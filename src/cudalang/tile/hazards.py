"""Places a barrier wherever a tile operation needs what other threads did to the same memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalang.ir.nodes import Operation, Region
from cudalang.tile import steps
from cudalang.tile.buffers import Buffer, Team
from cudalang.tile.device.memory import Window
from cudalang.tile.flow import Flow, jumps_out_of, nested_in
from cudalang.tile.program import step_of
from cudalang.tile.slicing import array_accesses
from cudalang.tile.values import SharedTile


class Access(NamedTuple):
    team: Team
    memory: Buffer | Operation | None  # a shared tile's buffer, or an array's origin; None if that is unknown
    writer: Operation | None  # None for a read

    def must_follow(self, earlier: Access) -> bool:
        if self.team != earlier.team or not (self.writer or earlier.writer):
            return False
        if isinstance(self.memory, Buffer) or isinstance(earlier.memory, Buffer):
            return self.memory is earlier.memory
        # A store that a loop repeats is taken to go to another tile of its array each time.
        may_overlap = self.memory is earlier.memory or None in (self.memory, earlier.memory)
        return may_overlap and self.writer is not earlier.writer


class Hazards(Flow[Access]):
    """Follows the accesses that no barrier has ordered yet."""

    def __init__(self, body: Region, ordered_by_rings: set[Buffer], methods: dict[Operation, str]) -> None:
        super().__init__()
        self.barriers: dict[Operation, set[Team]] = defaultdict(set)  # needed before each operation
        self._exempt, self._methods = ordered_by_rings, methods
        self.follow(body, set())

    def follow(self, region: Region, facts: set[Access]) -> None:
        for at, op in enumerate(region.operations):
            if "target" in op.attributes:
                self.jump(op, facts)
            elif op.regions and "parallel" not in op.attributes and _has_collective([op]):
                facts = self.through(op, facts)
            else:
                # Per-thread code may diverge, so no barrier goes inside it, or after an exit that it takes.
                rest = region.operations[at:]
                takes_rest = bool(jumps_out_of(op)) and not _has_collective(rest)
                group = rest if takes_rest else [op]
                facts = self._order(group, facts)
                for jump in (jump for member in group for jump in jumps_out_of(member)):
                    self.jump(jump, facts)
                if takes_rest:
                    return

    def _order(self, group: Sequence[Operation], pending: set[Access]) -> set[Access]:
        """Put a barrier before the group if it needs one, and return what is unordered after it."""
        first = group[0]
        accesses = {access for member in group for op in nested_in(member) for access in self._accesses(op)}
        for access in accesses:
            if any(map(access.must_follow, pending)):
                self.barriers[first].add(access.team)
        if self._methods.get(first) == "tma" and isinstance(step_of(first).source, Window):
            # Every thread waits for the load, and so sees it; the next load must wait until all have.
            accesses = {access._replace(writer=None) for access in accesses}
        synchronized = self.barriers.get(first, set())
        return {access for access in pending if access.team not in synchronized} | accesses

    def _accesses(self, op: Operation) -> Iterator[Access]:
        if "parallel" in op.attributes:  # the user cannot know which thread makes its accesses to arrays
            for inner in op.regions[0].walk():
                for origin, is_write in array_accesses(inner):
                    if origin is None or origin.opcode != "local":
                        yield Access(op.attributes["team"], origin, op if is_write else None)
        step = step_of(op)
        if step is None or isinstance(step, steps.AsyncGemm) or getattr(step, "barrier", None) is not None:
            return  # the user's barriers order explicit copies and products
        team = op.attributes["team"]
        for origin, is_write in array_accesses(op):
            yield Access(team, origin, op if is_write else None)
        for tiles, writer in ((step.reads(), None), (step.writes(), op)):
            for tile in tiles:
                if isinstance(tile, SharedTile) and tile.buffer not in self._exempt:
                    yield Access(team, tile.buffer, writer)


def _has_collective(operations: Sequence[Operation]) -> bool:
    return any(
        "parallel" in op.attributes or (op.opcode == "tile" and step_of(op).is_collective)
        for outer in operations
        for op in nested_in(outer)
    )
