"""Copies HIR into the current region, expanding tile operations and the tile layer's loops on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cudalang as cl
from cudalang.ir import build
from cudalang.ir.context import current
from cudalang.ir.dataflow import FOR_BOUNDS, carried_arguments
from cudalang.ir.nodes import LOOPS, Operation, Value
from cudalang.tile import expansion, steps
from cudalang.tile.analysis import Analysis
from cudalang.tile.buffers import FragmentBuffer
from cudalang.tile.device import rings
from cudalang.tile.expansion import EXPANSIONS, run, view_of
from cudalang.tile.handles import moves_at
from cudalang.tile.pipelining import Ring
from cudalang.tile.program import is_handle, map_values, step_of
from cudalang.tile.slicing import Slice

_TILE_ATTRIBUTES = ("stages", "specialized", "team")


class Rewriter:
    """With a `part`, it emits only that slice, as a producer; otherwise everything, as a consumer."""

    def __init__(self, found: Analysis, part: Slice | None = None, outer: Rewriter | None = None) -> None:
        self.found, self.part = found, part
        self.values: dict[Value, Value] = dict(outer.values) if outer else {}
        self.copies: dict[Operation, Operation] = dict(outer.copies) if outer else {}

    def value(self, value: Value) -> Value:
        return self.values.get(value, value)

    def emit(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            if self.part is None or op in self.part.operations:
                current().location = op.location
                self._emit_one(op)

    def _emit_one(self, op: Operation) -> None:
        found, consumed = self.found, [] if self.part else self.found.rings
        for team in () if self.part else found.hazards.barriers.get(op, ()):
            run(team.sync)
        self._release([ring for ring in consumed if op in ring.early_exits])
        self._move_fragments(op)
        if op in found.ring_of:
            self._use_ring(found.ring_of[op], op)
        elif op.opcode == "tile":
            self.expand(op, map_values(step_of(op), self.value))
        elif "parallel" in op.attributes:
            _ParallelLoop(self, op).emit_all()
        else:
            self.clone(op)
        self._release([ring for ring in consumed if op is ring.last_use])

    def expand(self, op: Operation, step: Any) -> None:
        results = EXPANSIONS[type(step)](self.found, op, step, op.attributes["team"])
        self.values.update(zip(op.results, results or (), strict=True))

    def _move_fragments(self, op: Operation) -> None:
        moves = moves_at(op, self.found.tiles)
        if self.part is not None:
            needed = {self.found.tiles.fragments[value] for value in self.part.values if is_handle(value)}
            moves = [move for move in moves if move[1] in needed]
        loaded = [
            expansion.load_as(to.team, source, expansion.layout_of(to), range(len(to.shape)))
            for source, to in moves
        ]
        for (_, destination), values in zip(moves, loaded, strict=True):
            expansion.store(destination, values)

    def _keeps(self, value: Value) -> bool:
        return not is_handle(value) and (self.part is None or value in self.part.values)

    def _passed(self, operands: Sequence[Value], destinations: Sequence[Value]) -> list[Value]:
        return [
            self.value(operand) for operand, to in zip(operands, destinations, strict=True) if self._keeps(to)
        ]

    def _twin(self, value: Value, op: Operation) -> Value:
        twin = self.values[value] = Value(value.dtype, op)
        twin.low, twin.high, twin.multiple = value.low, value.high, value.multiple
        twin.origin = value.origin and self.copies.get(value.origin, value.origin)
        return twin

    def clone(self, op: Operation) -> None:
        ctx = current()
        if (target := op.attributes.get("target")) is not None:
            copy = self.copies[target]
            if op.opcode == "continue" and copy.opcode == "block":  # one iteration stands alone
                ctx.append("break", target=copy)
            else:
                destinations = carried_arguments(target) if op.opcode == "continue" else target.results
                deciding = carried_arguments(target) if target.opcode == "for" else destinations
                ctx.append(op.opcode, self._passed(op.operands, deciding), target=copy)
        elif op.regions:
            self._clone_structured(op)
        else:
            copy = self.copies[op] = ctx.append(
                op.opcode, [self.value(operand) for operand in op.operands], **op.attributes
            )
            copy.results = [self._twin(result, copy) for result in op.results]

    def _clone_structured(self, op: Operation) -> None:
        ctx, own = current(), {"if": 1, "for": FOR_BOUNDS}.get(op.opcode, 0)
        carried = carried_arguments(op) if op.opcode in LOOPS else []
        operands = [*map(self.value, op.operands[:own]), *self._passed(op.operands[own:], carried)]
        prefetching = (
            []
            if self.part
            else [ring for ring in self.found.rings if ring.loop is op and not ring.is_specialized]
        )
        ahead = op.attributes.get("stages", 1) - 1
        for iteration in range(ahead if prefetching else 0):
            self._prefetch(op, prefetching, build.constant(iteration, operands[1].dtype))
        attributes = {name: value for name, value in op.attributes.items() if name not in _TILE_ATTRIBUTES}
        copy = self.copies[op] = ctx.append_structured(op.opcode, operands, len(op.regions), **attributes)
        outside = ctx.region
        for region, ctx.region in zip(op.regions, copy.regions, strict=True):
            ctx.region.arguments = [
                self._twin(x, copy) for x in region.arguments if x not in carried or self._keeps(x)
            ]
            if prefetching:
                self._prefetch(op, prefetching, build.binary("add", ctx.region.arguments[0], ahead))
            self.emit(region.operations)
        ctx.region, ctx.location = outside, op.location
        deciding = carried if op.opcode == "for" else op.results
        copy.results = [
            self._twin(result, copy)
            for result, by in zip(op.results, deciding, strict=True)
            if self._keeps(by)
        ]
        for ring in prefetching:
            if ring.shares:
                run(
                    rings.finish_producing,
                    ring.barriers,
                    ring.positions,
                    ring.producers(self.found.tiles.block),
                    ring.method,
                )

    def _prefetch(self, loop: Operation, filled: list[Ring], index: Value) -> None:
        producer = Rewriter(
            self.found, Slice(self.found.structure, [op for ring in filled for op in ring.copies], loop), self
        )
        producer.values[loop.regions[0].arguments[0]] = index
        build.when(
            build.compare("lt", index, self.value(loop.operands[1])), lambda: producer.emit_iteration(loop)
        )

    def emit_iteration(self, loop: Operation) -> None:
        ctx = current()
        outside, self.copies[loop] = ctx.region, ctx.append_structured("block")
        ctx.region = self.copies[loop].regions[0]
        self.emit(loop.regions[0].operations)
        ctx.region = outside

    def _use_ring(self, ring: Ring, op: Operation) -> None:
        if op is not ring.copies[-1]:
            return
        loads = [step_of(copy) for copy in ring.copies]
        if self.part is None:
            fenced = ring.method == "cp_async" and not ring.only_wgmma_reads
            stage = run(
                rings.wait,
                ring.barriers,
                ring.positions,
                fenced and any(x.destination.buffer.is_used_asynchronously for x in loads),
            )
            for load in loads:
                load.destination.buffer.stage = stage
            return
        stage = ring.positions[rings.PRODUCER, 0]
        described = [
            (map_values(load.source, self.value), view_of(load.destination, stage), ring.shares.get(copy, 1))
            for copy, load in zip(ring.copies, loads, strict=True)
        ]
        run(
            rings.produce,
            ring.barriers,
            ring.positions,
            ring.producers(self.found.tiles.block),
            ring.method,
            described,
        )

    def _release(self, finished: list[Ring]) -> None:
        for ring in finished:
            run(rings.release, ring.barriers, ring.positions)


class _ParallelLoop(Rewriter):
    """Emits the body once for each element that the thread holds."""

    def __init__(self, outer: Rewriter, loop: Operation) -> None:
        super().__init__(outer.found, None, outer)
        layout = outer.found.inference.site_of[loop].layout
        assert layout is not None
        self._loop, self._layout, self._team = loop, layout, loop.attributes["team"]
        thread = run(self._team.thread)
        self._first, self._offset = layout.first_element(thread), layout.offsets()[0]
        self._is_first_copy = cl.bool_(layout.is_first_copy(thread))

    def emit_all(self) -> None:
        loop, found = self._loop, self.found
        inside = list(loop.regions[0].walk())
        if any(op.attributes.get("target", loop) not in (loop, *inside) for op in inside):
            raise cl.TypeCheckingError("a parallel loop cannot be left with `break` or `return`")
        if loop.results:
            raise cl.TypeCheckingError(
                "a variable is passed from one iteration of a parallel loop to another, or out of it",
                "To combine elements, use tile.reduce.",
            )
        members = found.inference.site_of[loop].members
        lodgers = {
            member.buffer: expansion.load(member.buffer) for member in members if member.buffer.tensor_memory
        }
        for buffer, values in lodgers.items():
            buffer.memory.pointer().store(values)
        # Threads that hold copies each need their own results, but memory is changed only by the first.
        everyone = build.constant(True, cl.bool_)
        build.when(
            everyone if any(member.is_written for member in members) else self._guard(), self._emit_elements
        )
        for buffer in lodgers:
            expansion.store(buffer, cl.Vector(buffer.memory.pointer().load(count=buffer.memory.shape[0])))

    def _guard(self) -> Value:
        first = self._is_first_copy
        return first.value if isinstance(first, cl.Scalar) else build.constant(True, cl.bool_)

    def _emit_elements(self) -> None:
        for self._offset in self._layout.offsets():
            self.emit_iteration(self._loop)

    def expand(self, op: Operation, step: Any) -> None:
        axes = self.found.inference.local_axes.get(op)
        if isinstance(step, steps.Coordinates):
            indices = [
                cl.Vector(first + offset).elements[0]
                for first, offset in zip(self._first, self._offset, strict=True)
            ]
            self.values.update(zip(op.results, indices, strict=True))
        elif (
            axes is not None
            and expansion.layout_of(step.tile.buffer).threads == self._layout.projected(axes).threads
        ):
            register = self._register(step.tile.buffer, tuple(self._offset[axis] for axis in axes))
            if isinstance(step, steps.Write):
                register.store(step.value)
            else:
                self.values[op.result] = register.load().value
        elif isinstance(step, steps.Write):
            build.when(self._guard(), lambda: Rewriter.expand(self, op, step))
        else:
            super().expand(op, step)

    def _register(self, buffer: FragmentBuffer, offset: tuple[int, ...]) -> Any:
        return buffer.memory.pointer(expansion.layout_of(buffer).offsets().index(offset))

    def clone(self, op: Operation) -> None:
        guard = self._guard()
        if guard.constant is not None or not _changes_memory(op):
            super().clone(op)
        elif any(operand in op.results for user in self._loop.regions[0].walk() for operand in user.operands):
            raise cl.TypeCheckingError(
                "several threads run this iteration, so the result of an atomic cannot be used"
            )
        else:
            build.when(guard, lambda: Rewriter.clone(self, op))


def _changes_memory(op: Operation) -> bool:
    if op.opcode == "store":
        return op.operands[0].origin is None or op.operands[0].origin.opcode != "local"
    if op.opcode == "intrinsic":
        return bool(op.attributes["form"].row.writes)
    return op.opcode == "external" and op.attributes["symbol"] == "vprintf"
