"""Copies HIR into the current region, expanding tile operations and the tile layer's loops on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cudalang as cl
from cudalang.ir import build, hir
from cudalang.ir.context import current
from cudalang.ir.nodes import Operation, Value
from cudalang.tile.analysis.array_checks import check_arrays
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.analysis.handles import moves_at
from cudalang.tile.analysis.pipelining import Ring
from cudalang.tile.analysis.slicing import Slice, array_accesses, tile_at
from cudalang.tile.device import copies, cp_async, products, rings, turns
from cudalang.tile.lowering.access import layout_of, load, load_as, run, store, view_of
from cudalang.tile.lowering.copies import finish_load
from cudalang.tile.lowering.expansion import EXPANSIONS
from cudalang.tile.lowering.formulas import define_formula, defines_formula
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import OWN_WARP, Buffer, Team
from cudalang.tile.recording.program import is_handle, is_parallel, map_values, step_of, team_of, values_in
from cudalang.tile.shared_tiles import SharedTile


class Rewriter:
    """Emits every operation, for the consumers. Given a `part`, it emits only those, for the producers."""

    def __init__(self, analysis: Analysis, part: Slice | None = None, outer: Rewriter | None = None) -> None:
        self.analysis, self.part = analysis, part
        self.values: dict[Value, Value] = dict(outer.values) if outer else {}
        self.clones: dict[Operation, Operation] = dict(outer.clones) if outer else {}
        self.stages: dict[Buffer, Any] = dict(outer.stages) if outer else {}  # of the tiles that rings fill
        self.known_rows: dict[Operation, Any] = outer.known_rows if outer else {}  # of gathers

    def value(self, value: Value) -> Value:
        return self.values.get(value, value)

    def emit(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            if self.part is None or op in self.part.operations:
                current().location = op.location
                self._emit_one(op)

    def _emit_one(self, op: Operation) -> None:
        analysis, consumed = self.analysis, [] if self.part else self.analysis.rings
        hazards = {} if self.part else analysis.hazards
        self._meet({team: op in each.before for team, each in hazards.items()}, op in analysis.drains_before)
        if not self.part and isinstance(step_of(op), steps.Copy):
            check_arrays(op, self.value, analysis.divergence)
        self._release([ring for ring in consumed if op in ring.early_exits])
        self._move_fragments(op)
        for sums in () if self.part else analysis.first_sums.get(op, ()):
            store(sums, products.set_now(load(sums)))
        self._pass_turns(op, (turns.begin, "scope"), (turns.take, "loop"))
        if op in analysis.ring_of:
            self._use_ring(analysis.ring_of[op], op)
        elif isinstance(op, hir.Tile):
            self.expand(op, self.step_of(op))
        elif is_parallel(op):
            from cudalang.tile.lowering.parallel_loops import ParallelLoop  # it imports this

            ParallelLoop(self, op).emit_all()
        else:
            self.clone(op)
        self._pass_turns(op, (turns.give, "loop"), (turns.end, "scope"))
        for ring in (ring for ring in consumed if op in (ring.late_release, ring.last_release)):
            done = ring.loop.index if op is ring.late_release else ring.loop.control[1]
            run(rings.release_previous, ring.barriers, ring.positions, cl.Scalar(self.value(done)))
        self._release([ring for ring in consumed if op is ring.last_use])
        for split in (each for each in analysis.split_barriers if op is each.last_reader):
            run(copies.arrive_for_warp, analysis.own_barriers[split.writer][0])
        if op in analysis.warps_drain_after and not self.part:
            run(copies.finish_reading, OWN_WARP)
        self._meet({team: op in each.after for team, each in hazards.items()}, op in analysis.drains_after)

    def _pass_turns(self, op: Operation, *actions: tuple[Callable[..., None], str]) -> None:
        """Emit each action for the turns that have `op` in the field that it names."""
        for action, field in () if self.part else actions:
            for each in self.analysis.turns:
                if getattr(each, field) is op:
                    run(action, each.loop.team, each.barrier_ids)

    def _meet(self, needs_barrier: dict[Team, bool], drains: bool) -> None:
        """With `drains`, the block's barrier also waits until its late stores have read their tiles."""
        for team, is_needed in needs_barrier.items():
            if drains and team == self.analysis.tiles.block:
                run(copies.finish_reading, team)
            elif is_needed:
                run(team.sync)

    def step_of(self, op: Operation) -> Any:
        """Return the operation's step, with the emitted values and at the pipelines' current stages."""
        step = map_values(step_of(op), self.value)
        staged = {
            name: replace(tile, index=self.stages[tile.buffer])
            for name, tile in vars(step).items()
            if isinstance(tile, SharedTile) and tile.buffer in self.stages
        }
        return replace(step, **staged)

    def expand(self, op: Operation, step: Any) -> None:
        expansion = define_formula if defines_formula(step) else EXPANSIONS[type(step)]
        results = expansion(self.analysis, op, step, team_of(op))
        self.values.update(zip(op.results, results or (), strict=True))

    def _move_fragments(self, op: Operation) -> None:
        moves = moves_at(op, self.analysis.tiles)
        if self.part is not None:
            needed = {self.analysis.tiles.fragments[value] for value in self.part.values if is_handle(value)}
            moves = [move for move in moves if move[1] in needed]
        loaded = [load_as(to.team, source, layout_of(to), range(len(to.shape))) for source, to in moves]
        for (_, destination), values in zip(moves, loaded, strict=True):
            store(destination, values)

    def _keeps(self, value: Value) -> bool:
        return not is_handle(value) and (self.part is None or value in self.part.values)

    def _passed(self, operands: Sequence[Value], destinations: Sequence[Value]) -> list[Value]:
        return [self.value(x) for x, to in zip(operands, destinations, strict=True) if self._keeps(to)]

    def twin(self, value: Value, op: Operation) -> Value:
        twin = self.values[value] = Value(value.dtype, op)
        twin.low, twin.high, twin.multiple = value.low, value.high, value.multiple
        twin.exact = value.exact and self.value(value.exact)
        twin.origin = value.origin and self.clones.get(value.origin, value.origin)
        return twin

    def clone(self, op: Operation) -> None:
        ctx = current()
        if isinstance(op, hir.Jump):
            target: Any = self.clones[op.target]
            if isinstance(op, hir.Continue) and isinstance(target, hir.Block):  # one iteration stands alone
                ctx.append(hir.Yield(target=target))
            else:
                deciding = op.target.carried if isinstance(op.target, hir.For) else op.receivers
                ctx.append(type(op)(target=target), self._passed(op.operands, deciding))
        elif isinstance(op, hir.Structured):
            self._clone_structured(op)
        else:
            copy = self.clones[op] = ctx.append(type(op)(**op.attributes()), [*map(self.value, op.operands)])
            copy.results = [self.twin(result, copy) for result in op.results]
            for origin, is_write in array_accesses(op):
                if is_write and (pointed := tile_at(origin)) is not None:
                    run(pointed._view().publish)

    def _clone_structured(self, op: hir.Structured) -> None:
        ctx, carried = current(), op.carried if isinstance(op, hir.Loop) else []
        operands = [*map(self.value, op.control), *self._passed(op.operands[op.control_count :], carried)]
        consumed = [] if self.part else self.analysis.rings
        prefetched = [ring for ring in consumed if ring.loop is op and not ring.is_specialized]
        for ring in self.analysis.rings:
            is_ours = self.part and ring.copies[0] in self.part.operations
            if ring.loop is op and (is_ours if ring.is_specialized else not self.part):
                self._look_up_rows(ring)
        ahead = prefetched[0].loop.stages - 1 if prefetched else 0
        for iteration in range(ahead):
            self._prefetch(op, prefetched, build.constant(iteration, operands[1].dtype))
        plain = hir.For(unroll=op.unroll) if isinstance(op, hir.For) else type(op)(**op.attributes())
        copy = self.clones[op] = ctx.append_structured(plain, operands)
        for region, twin in zip(op.regions, copy.regions, strict=True):
            kept = [value for value in region.arguments if value not in carried or self._keeps(value)]
            twin.arguments = [self.twin(value, copy) for value in kept]
            with ctx.inside(twin):
                if prefetched:
                    self._prefetch(op, prefetched, build.binary("add", twin.arguments[0], ahead))
                self.emit(region.operations)
        ctx.location = op.location
        pairs = zip(op.results, carried if isinstance(op, hir.For) else op.results, strict=True)
        copy.results = [self.twin(result, copy) for result, by in pairs if self._keeps(by)]
        for ring in prefetched:
            if ring.shares:  # a block may not exit while its peers can still release stages to it
                self.as_producer(rings.finish_producing, ring)

    def _look_up_rows(self, ring: Ring) -> None:
        """Read a gather's rows before its loop. Inside, each load would queue behind the copies in flight."""
        for copy in ring.copies:
            source, tile = step_of(copy).source, step_of(copy).destination
            if ring.method != "cp_async" or source.rows is None:
                continue
            listed = source.rows, source.array.shape[source.axes[0]]
            if (
                needed := self.analysis.structure.invariant_sources(values_in(listed), ring.loop)
            ) is not None:
                early = Rewriter(self.analysis, self.part, self)
                for op in needed:
                    early.clone(op)
                runs = source.shape, math.gcd(source.run, tile._view().run)
                rows = map_values(listed, early.value)
                self.known_rows[copy] = run(cp_async.look_up_rows, ring.producers, *rows, *runs)

    def as_producer(self, function: Callable[..., None], ring: Ring, *arguments: Any) -> None:
        run(function, ring.barriers, ring.positions, ring.producers, ring.method, *arguments)

    def _prefetch(self, loop: Operation, filled: list[Ring], index: Value) -> None:
        """Emit the copies of iteration `index`, if the loop has one, and what they depend on."""
        part = Slice(self.analysis.structure, [op for ring in filled for op in ring.copies], loop)
        producer = Rewriter(self.analysis, part, self)
        producer.values[loop.regions[0].arguments[0]] = index
        exists = build.compare("lt", index, self.value(loop.operands[1]))
        build.when(exists, lambda: producer.emit_iteration(loop))

    def emit_iteration(self, loop: Operation, operations: Sequence[Operation] | None = None) -> None:
        """Emit the loop's body once, or only the `operations` that end it."""
        ctx = current()
        self.clones[loop] = ctx.append_structured(hir.Block())
        with ctx.inside(self.clones[loop].regions[0]):
            self.emit(loop.regions[0].operations if operations is None else operations)

    def _use_ring(self, ring: Ring, op: Operation) -> None:
        if op is not ring.copies[-1]:
            return
        loads = [step_of(copy) for copy in ring.copies]
        if self.part is None:
            # A wgmma consumer has the pipeline's own fence.
            is_unfenced = ring.method == "cp_async" and not ring.only_wgmma_reads
            needs_fence = is_unfenced and any(x.destination.buffer.is_used_asynchronously for x in loads)
            stage = run(rings.wait, ring.barriers, ring.positions, needs_fence)
            self.stages.update({load.destination.buffer: stage for load in loads})
            for copy in ring.copies:
                finish_load(ring.method, self.step_of(copy), team_of(op))
            return
        stage = ring.positions[rings.PRODUCER, 0]
        described = []
        for copy, step in zip(ring.copies, loads, strict=True):
            source, destination = map_values(step.source, self.value), replace(step.destination, index=stage)
            described.append(
                (source, view_of(destination), ring.shares.get(copy, 1), self.known_rows.get(copy))
            )
        self.as_producer(rings.produce, ring, described)

    def _release(self, finished: list[Ring]) -> None:
        for ring in finished:
            if ring.late_release is None:
                run(rings.release, ring.barriers, ring.positions, ring.is_surely_read)
            else:
                run(rings.move_on, ring.barriers, ring.positions)
