"""Everything that is decided about a kernel's tiles before any code is emitted for them."""

from __future__ import annotations

from typing import Any

from cudalang.ir.context import current
from cudalang.ir.nodes import Function, Operation
from cudalang.layouts.fragments import Layout
from cudalang.tile.analysis.barrier_ids import BarrierIds
from cudalang.tile.analysis.computed import mark_computed
from cudalang.tile.analysis.copy_methods import choose_method
from cudalang.tile.analysis.divergence import Divergence
from cudalang.tile.analysis.element_accesses import share_scattered_reads
from cudalang.tile.analysis.handles import moves_at, resolve_handles
from cudalang.tile.analysis.hazards import Hazards
from cudalang.tile.analysis.inference import Inference
from cudalang.tile.analysis.late_stores import find_late_stores
from cudalang.tile.analysis.lifetimes import plan_pool
from cudalang.tile.analysis.load_groups import group_loads
from cudalang.tile.analysis.pending import PendingCheck
from cudalang.tile.analysis.pipelining import Pipelining
from cudalang.tile.analysis.product_order import find_pins, plan_turns, start_products_early
from cudalang.tile.analysis.slicing import Structure
from cudalang.tile.analysis.split_totals import split_totals
from cudalang.tile.analysis.waits import Waits
from cudalang.tile.analysis.warp_stores import find_warp_stores
from cudalang.tile.recording import steps
from cudalang.tile.recording.program import Program, is_parallel, step_of, team_of
from cudalang.tile.shared_tiles import SharedTile
from cudalang.tile.values import Fragment, TensorTile


class Analysis:
    def __init__(self, function: Function, tiles: Program) -> None:
        self.tiles = tiles
        resolve_handles(function, tiles)
        mark_computed(function)
        share_scattered_reads(function, tiles)
        self.barrier_ids = BarrierIds(function, tiles)
        self.inference = Inference(function, tiles)
        split_totals(function, tiles)
        self.steps = {op: step for op in function.body.walk() if (step := step_of(op)) is not None}
        PendingCheck(tiles).follow(function.body, set())
        self.asynchronous = {op for op in self.inference.products if self._may_keep_running(op)}
        start_products_early(function.body, self)
        self.structure = Structure(function)
        self.divergence = Divergence(function, self.structure)
        operations = [op for op in function.body.walk() if op in self.steps or is_parallel(op)]
        for op in operations:
            self.divergence.check(op)
        self._choose_swizzles()
        self.methods: dict[Operation, str] = {}
        for op, step in self.steps.items():
            if isinstance(step, steps.Copy):
                current().location = op.location
                self.methods[op] = choose_method(step)
        self._find_asynchronous_uses()
        pipelining = Pipelining(self.structure, self.methods, self.inference.products)
        self.rings, self.block_wide = pipelining.rings, pipelining.block_wide
        self.ring_of = {op: ring for ring in self.rings for op in ring.copies}
        self.first_sums: dict[Operation, list[Any]] = {}
        if self.asynchronous:
            waits = Waits(function.body, self)
            self.first_sums = waits.first_sums()
            waits.insert(function.body)
            self.steps = {op: step for op in function.body.walk() if (step := step_of(op)) is not None}
            self.structure = Structure(function)
            self.divergence = Divergence(function, self.structure)
        self.late_stores = find_late_stores(self)
        self.warp_stores = find_warp_stores(self)
        self.warp_writers = {store.writer for store in self.warp_stores.values()}
        by_block = [store for op, store in self.late_stores.items() if op not in self.warp_stores]
        self.drains_before = {op for store in by_block for op in store.writers}
        self.drains_after = {store.loop for store in by_block}
        self.warps_drain_after = {x.loop for op, x in self.late_stores.items() if op in self.warp_stores}
        self.pool = plan_pool(self)
        teams = dict.fromkeys(team_of(op) for op in operations)
        self.hazards = {team: Hazards(function.body, team, self) for team in teams}
        if self.pool.handovers:
            self.hazards[tiles.block].before |= self.pool.handovers
        self.split_barriers = [split for each in self.hazards.values() for split in each.splits]
        self.awaited_loads = group_loads(self)
        self.turns = plan_turns(function.body, self)
        self.pins = find_pins(function.body, self)
        self.own_barriers: dict[Operation, tuple[Any, Any]] = {}  # an mbarrier and a phase
        self.last_origins: dict[Operation, Any] = {}  # a local array for each TMA store that a loop repeats

    def _may_keep_running(self, op: Operation) -> bool:
        """Whether the product's own expansion has nothing to do with its result."""
        product = self.inference.products[op]
        is_direct = product.instruction == "wgmma" and not product.promotes
        return is_direct and self.holds_as(self.steps[op].c, product.layout)

    @staticmethod
    def holds_as(fragment: Fragment, layout: Layout | None) -> bool:
        """Whether each thread has the elements that it would have in `layout`."""
        own = fragment.buffer.layout
        return own is not None and layout is not None and own.threads == layout.threads

    def moves_fragments(self, op: Operation) -> bool:
        return bool(moves_at(op, self.tiles))

    def is_lone_tma_load(self, op: Operation) -> bool:
        """Whether it is a TMA load with neither a ring nor a barrier from the kernel."""
        is_load = self.methods.get(op) == "tma" and isinstance(self.steps[op].destination, SharedTile)
        return is_load and self.steps[op].barrier is None and op not in self.ring_of

    def is_repeated_tma_store(self, op: Operation) -> bool:
        is_store = self.methods.get(op) == "tma" and isinstance(self.steps[op].source, SharedTile)
        return is_store and self.structure.is_in_loop(op) and not self.steps[op].destination.reduction

    def instruction_of(self, op: Operation) -> str | None:
        """The tensor-core instruction of a product."""
        if isinstance(self.steps[op], steps.Tcgen05Gemm):
            return "tcgen05"
        return self.inference.products[op].instruction if op in self.inference.products else None

    def _choose_swizzles(self) -> None:
        """Swizzle each shared tile that is accessed by columns, which would cause bank conflicts."""
        for step in self.steps.values():
            tiles = step.tiles()
            layouts = [tile.buffer.layout for tile in tiles if isinstance(tile, Fragment)]
            strided = any(digit.axis == 0 for layout in layouts if layout for digit in layout.threads[:2])
            if isinstance(step, steps.Gemm) or strided or any(isinstance(tile, TensorTile) for tile in tiles):
                for tile in tiles:
                    if isinstance(tile, SharedTile):
                        tile.buffer.swizzled = True

    def _find_asynchronous_uses(self) -> None:
        for op, step in self.steps.items():
            by_tensor_cores = self.instruction_of(op) in ("wgmma", "tcgen05")
            if by_tensor_cores or self.methods.get(op) == "tma":
                for tile in step.tiles():
                    if isinstance(tile, SharedTile):
                        tile.buffer.is_used_asynchronously = True
