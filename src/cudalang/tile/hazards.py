"""Places a barrier wherever a tile operation needs what other threads did to the same memory."""

from __future__ import annotations

from collections import defaultdict

from cudalang.ir.nodes import LOOPS, Operation, Region
from cudalang.tile import steps
from cudalang.tile.buffers import Buffer, Team
from cudalang.tile.device.memory import Window
from cudalang.tile.program import step_of
from cudalang.tile.values import SharedTile

Access = tuple[Team, object, bool]  # who, which memory, and whether it is written


class Hazards:
    def __init__(self, body: Region, ordered_by_rings: set[Buffer], methods: dict[Operation, str]) -> None:
        self.barriers: dict[Operation, set[Team]] = defaultdict(set)  # needed before each operation
        self._exempt, self._methods = ordered_by_rings, methods
        self._jumping: dict[tuple[Operation, bool], set[Access]] = defaultdict(set)
        self._flow(body, set())

    def _accesses(self, op: Operation) -> set[Access]:
        step = step_of(op)
        if step is None:
            return {
                access
                for region in op.regions
                for inner in region.operations
                for access in self._accesses(inner)
            }
        if isinstance(step, steps.AsyncGemm) or getattr(step, "barrier", None) is not None:
            return set()  # the user's barriers order these
        found = set()
        for tiles, is_write in ((step.reads(), False), (step.writes(), True)):
            for tile in tiles:
                if isinstance(tile, Window):
                    found.add((op.attributes["team"], tile.array.address.origin, is_write))
                elif isinstance(tile, SharedTile) and tile.buffer not in self._exempt:
                    found.add((op.attributes["team"], tile.buffer, is_write))
        return found

    def _flow(self, region: Region, pending: set[Access]) -> set[Access]:
        """Follow the accesses that no barrier has ordered yet."""
        for op in region.operations:
            if "target" in op.attributes:
                self._jumping[op.attributes["target"], op.opcode == "continue"] |= pending
            elif (
                op.regions
                and "parallel" not in op.attributes
                and any(_is_collective(x) for r in op.regions for x in r.walk())
            ):
                pending = self._flow_through(op, pending)
            else:
                # Per-thread code may diverge inside, so it counts as one operation.
                pending = self._step(op, pending)
                for jump in (x for inner in op.regions for x in inner.walk() if "target" in x.attributes):
                    self._jumping[jump.attributes["target"], jump.opcode == "continue"] |= pending
        return pending

    def _flow_through(self, op: Operation, pending: set[Access]) -> set[Access]:
        seen = None
        while seen != (entry := pending | self._jumping[op, True]):
            seen = entry
            for region in op.regions:
                self._flow(region, entry)
        return self._jumping[op, False] | (entry if op.opcode in LOOPS else set())

    def _step(self, op: Operation, pending: set[Access]) -> set[Access]:
        accesses = self._accesses(op)
        for team, memory, is_write in accesses:
            # Two writes to one array are taken to go to different tiles of it.
            clashes = {(team, memory, not is_write), *[(team, memory, True)] * isinstance(memory, Buffer)}
            if clashes & pending:
                self.barriers[op].add(team)
        if self._methods.get(op) == "tma" and isinstance(step_of(op).source, Window):
            # Every thread waits for the load, and so sees it; the next load must wait until all have.
            accesses = {(team, memory, False) for team, memory, _ in accesses}
        return {access for access in pending if access[0] not in self.barriers.get(op, ())} | accesses


def _is_collective(op: Operation) -> bool:
    return "parallel" in op.attributes or (op.opcode == "tile" and step_of(op).is_collective)
