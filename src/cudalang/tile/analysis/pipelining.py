"""Decides which copies of a pipelined loop run ahead, and through which ring of buffers."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import cudalang as cl
from cudalang import pipeline
from cudalang.ir import hir
from cudalang.ir.context import current
from cudalang.ir.nodes import Operation, Region, Value
from cudalang.isa.gates import SM80, Gate
from cudalang.layouts.shared_tiles import SWIZZLE_ROWS
from cudalang.tile.analysis.flow import exits_of, jumps_out_of
from cudalang.tile.analysis.slicing import Slice, Structure
from cudalang.tile.analysis.thread_values import intrinsic_of
from cudalang.tile.device.memory import Window
from cudalang.tile.device.products import Product
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import OWN_THREAD, WARP, WARPGROUP, Buffer, Team, place
from cudalang.tile.recording.program import step_of, team_of
from cudalang.tile.shared_tiles import SharedTile

_FAST_MULTICAST = Gate(chips=(90,), families=(100, 110))  # elsewhere ptxas may emulate it
_BLOCK_WIDE = ("llvm.nvvm.barrier.cluster", "llvm.nvvm.griddepcontrol")  # producer warps take part in these


@dataclass(eq=False)
class Ring:
    """Neighbouring copies that fill their tiles' stages together."""

    loop: hir.For
    method: str
    producers: Team
    copies: list[Operation]
    last_use: Operation  # in the copies' region: the stage is released after it
    early_exits: list[hir.Jump] = field(default_factory=list)  # or before these jumps
    shares: dict[Operation, int] = field(default_factory=dict)  # how many blocks split each multicast copy
    only_wgmma_reads: bool = False
    # If a product reads a stage into the next iteration, it is released after one of these instead.
    late_release: Operation | None = None
    last_release: Operation | None = None
    is_surely_read: bool = False  # by a wgmma that is finished when the stage is released
    barriers: Any = None
    positions: Any = None  # a local array of the producer's and the consumer's state

    @property
    def is_specialized(self) -> bool:
        return self.loop.specialized

    def agents(self) -> tuple[Any, Any]:
        consumers, threads = self.loop.team.size, self.producers.size
        consumer: Any = pipeline.Warps(consumers // WARP)
        if self.only_wgmma_reads:
            consumer = pipeline.Wgmma(consumers // WARPGROUP)
        if self.method == "cp_async":
            return pipeline.CpAsync(threads), consumer
        if self.method == "vector":
            return pipeline.Threads(threads), consumer
        sizes = [step_of(op).destination._view().bytes for op in self.copies]
        return pipeline.Tma(*sizes, multicast=bool(self.shares)), consumer


def _is_pipelined(op: Operation) -> TypeGuard[hir.For]:
    return isinstance(op, hir.For) and op.stages > 0


def _is_load(op: Operation) -> bool:
    step = step_of(op)
    if not isinstance(step, steps.Copy) or step.barrier is not None:
        return False
    return isinstance(step.source, Window) and isinstance(step.destination, SharedTile)


def _multicast_blocks() -> int:
    cluster = current().function.bounds.block_in_cluster_count or (1,)
    return math.prod(cluster) if current().supports(_FAST_MULTICAST) else 1


def _addresses_read_by(op: Operation) -> list[Value]:
    return [window.array._address for window in step_of(op).reads()]


class Pipelining:
    def __init__(
        self, structure: Structure, methods: dict[Operation, str], products: dict[Operation, Product]
    ) -> None:
        self._structure, self._methods, self._products = structure, methods, products
        self.rings: list[Ring] = []
        self.block_wide = [op for op in structure.body.walk() if intrinsic_of(op).startswith(_BLOCK_WIDE)]
        for loop in structure.body.walk():
            if _is_pipelined(loop) and current().supports(SM80):
                self._plan(loop, loop.regions[0])
        for ring in self.rings:
            self._finish(ring)
        self._choose_producers([ring for ring in self.rings if ring.is_specialized])

    def _choose_producers(self, specialized: list[Ring]) -> None:
        """TMA gets a warp to itself. Beside busy tensor cores, a warp has too little time for both jobs."""
        taken = WARP * any(ring.method == "tma" for ring in specialized)
        for ring in specialized:
            first = ring.loop.team.size
            if ring.method != "tma":
                ring.producers = Team(first + taken, WARPGROUP - taken, 0)
            else:
                ring.producers = Team(first, WARP, 0) if self.block_wide else OWN_THREAD

    def _plan(self, loop: hir.For, region: Region) -> None:
        ring = None
        for op in region.operations:
            if self._runs_ahead(op, loop, region):
                if ring is None or not self._may_share_a_ring(ring.copies[0], op):
                    self.rings.append(ring := Ring(loop, self._methods[op], team_of(loop), [], op))
                ring.copies.append(op)
            elif op.regions or step_of(op) is not None:
                ring = None
                for inner in () if _is_pipelined(op) else op.regions:
                    self._plan(loop, inner)

    def _may_share_a_ring(self, first: Operation, second: Operation) -> bool:
        """In a cluster, threads that read a multicast ring need a slow fence to release it."""
        tiles = [step_of(op).destination.buffer for op in (first, second)]
        is_read_alike = _multicast_blocks() == 1 or len(set(map(self._only_wgmma_reads, tiles))) == 1
        return self._methods[first] == self._methods[second] and is_read_alike

    def _only_wgmma_reads(self, tile: Buffer) -> bool:
        products = [self._products.get(use) for use in self._structure.readers[tile]]
        return all(each is not None and each.instruction == "wgmma" for each in products)

    def _runs_ahead(self, op: Operation, loop: hir.For, region: Region) -> bool:
        if not _is_load(op):
            return False
        if (problem := self._objection(op, loop, region)) is None:
            together = self._structure.writers[step_of(op).destination.buffer]
            return all(self._reads_nothing_that_changes(each, loop) for each in together)
        current().location = op.location
        if loop.specialized:
            message = f"this copy cannot move to the producer warps: {problem}"
            raise cl.TypeCheckingError(message, location=op.location)
        current().warn(f"this copy does not run ahead: {problem}")
        return False

    def _reads_nothing_that_changes(self, op: Operation, loop: hir.For) -> bool:
        """Whether the kernel writes no array that overlaps what the copy reads. The launch checks this."""
        roots, boundary = ([op, *self.block_wide], None) if loop.specialized else ([op], loop)
        addresses = Slice(self._structure, roots, boundary).addresses
        return all(map(self._structure.is_unchanging, [*_addresses_read_by(op), *addresses]))

    def _objection(self, op: Operation, loop: hir.For, region: Region) -> str | None:
        structure, tile = self._structure, step_of(op).destination.buffer
        writers = structure.writers[tile]
        if team_of(op) != loop.team:
            return "it belongs to a team that has only some of the loop's threads"
        if tile.count > 1:
            return f"{tile.label()} must be a single tile, and not a stack"
        if other := next(
            (each for each in writers if not _is_load(each) or each not in region.operations), None
        ):
            return (
                f"{tile.label()} is also written at {place(other.location)}, so this needs a tile of its own"
            )
        views = [step_of(each).destination for each in writers]
        if not all(a._is_apart_from(b) for a, b in itertools.combinations(views, 2)):
            return f"the copies to {tile.label()} must fill separate parts, with compile-time bounds"
        problems = (self._objection_to_source(each, loop) for each in writers)
        later = set(region.operations[region.operations.index(writers[-1]) + 1 :])
        if not all(later.intersection([use, *structure.ancestors(use)]) for use in structure.readers[tile]):
            return f"{tile.label()} is also used before it, or outside its branch or loop"
        return next(filter(None, problems), None)

    def _objection_to_source(self, op: Operation, loop: hir.For) -> str | None:
        structure, specialized = self._structure, loop.specialized
        array, *rows = _addresses_read_by(op)
        if not structure.is_only_read(array):
            return "the kernel may write to its array"
        if not all(map(structure.is_only_read, rows)):
            return "its rows must be an array that the kernel does not write, and not a fragment"
        if not specialized:  # the producer is a fixed number of iterations ahead, with a stage for each
            if exits_of(loop):
                return "the loop may end early"
            if next(outer for outer in structure.ancestors(op) if isinstance(outer, hir.Loop)) is not loop:
                return "it is in an inner loop"
        obstacle = Slice(structure, [op], None if specialized else loop).obstacle
        if obstacle is loop:
            return "it depends on a variable from the previous iteration"
        return f"it depends on {place(obstacle.location)}, which cannot run ahead" if obstacle else None

    def _finish(self, ring: Ring) -> None:
        structure, first = self._structure, ring.copies[0]
        owner = structure.parent[first]
        siblings = next(region.operations for region in owner.regions if first in region.operations)
        tiles = [step_of(op).destination.buffer for op in ring.copies]
        uses = [use for tile in tiles for use in structure.readers[tile]]
        holders = {outer for use in uses + ring.copies for outer in (use, *structure.ancestors(use))}
        ring.last_use = next(op for op in reversed(siblings) if op in holders)
        for op in siblings[siblings.index(first) : siblings.index(ring.last_use) + 1]:
            ring.early_exits += jumps_out_of(op)
        is_patched = any(step_of(op).source.fill is not None for op in ring.copies)
        ring.only_wgmma_reads = bool(uses) and not is_patched and all(map(self._only_wgmma_reads, tiles))
        blocks = _multicast_blocks()
        for op, tile in zip(ring.copies, tiles, strict=True):
            tile.count = ring.loop.stages
            splits = blocks > 1 and step_of(op).destination._view().box_rows % (SWIZZLE_ROWS * blocks) == 0
            if splits and ring.method == "tma" and Slice(structure, [op]).is_same_in_cluster():
                ring.shares[op] = blocks
