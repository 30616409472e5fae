"""Places a barrier wherever a tile operation and other threads touch the same memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudalang.ir import hir
from cudalang.ir.nodes import Operation, Region
from cudalang.isa.rows.barrier import BLOCK_REDUCE, BLOCK_SYNC
from cudalang.tile.analysis.flow import Flow, jumps_out_of, nested_in
from cudalang.tile.analysis.overlap import keeps_to_a_grid, may_overlap
from cudalang.tile.analysis.slicing import array_accesses, reduction_of, tile_at
from cudalang.tile.analysis.split_barriers import SplitBarrier, split_barriers
from cudalang.tile.analysis.thread_values import intrinsic_of
from cudalang.tile.device.memory import Window
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import Buffer, Team
from cudalang.tile.recording.program import is_collective, step_of, team_of
from cudalang.tile.shared_tiles import SharedTile

if TYPE_CHECKING:
    from cudalang.tile.analysis.decisions import Analysis

_ASYNCHRONOUS = ("llvm.nvvm.cp.async", "llvm.nvvm.prefetch")  # a barrier would not order these
_SYNCHRONIZING = ("llvm.nvvm.barrier", "llvm.nvvm.mbarrier")


class Access(NamedTuple):
    # The team's collective operation, or the per-thread code around an access to its shared tile. It is
    # None for any other access, which needs a barrier only against a collective operation.
    holder: Operation | None
    tile: Buffer | None  # None for an array
    array: Operation | None  # its origin, if that is known
    is_write: bool
    reduction: object  # of a write that may pass others of its kind
    number: int  # in order of appearance, which keeps the compiler's output the same from run to run


class Hazards(Flow[Access]):
    """Follows the accesses that no barrier of one team has ordered yet."""

    def __init__(self, body: Region, team: Team, analysis: Analysis) -> None:
        self._team, self._analysis = team, analysis
        # These tiles need no barrier: a pipeline orders the accesses, or each warp keeps to its own part.
        writers = *analysis.ring_of, *analysis.warp_writers
        self._staged = {analysis.steps[op].destination.buffer for op in writers}
        self._numbers: dict[object, int] = {}
        self.splits: list[SplitBarrier] = []
        self._place(body)
        if splits := split_barriers(analysis, team, self.before):
            self.splits = splits
            self._place(body)

    def _place(self, body: Region) -> None:
        self.after: set[Operation] = set()
        known = None
        while known != len(self.after):  # a barrier after an operation may spare some that were put later
            super().__init__()
            known, self.before = len(self.after), set[Operation]()
            self.follow(body, set())

    def follow(self, region: Region, facts: set[Access]) -> None:
        for op in region.operations:
            if isinstance(op, hir.Jump):
                self.jump(op, facts)
            elif not self._is_collective(op) and any(map(self._is_collective, nested_in(op))):
                facts = self.through(op, facts)
            elif self._is_barrier(op):
                facts = set()
            else:  # per-thread code may diverge, so no barrier goes inside it
                facts = self._order(op, facts)
                handed_back = [split.tile for split in self.splits if split.last_reader is op]
                facts = {fact for fact in facts if fact.tile not in handed_back}
                for jump in jumps_out_of(op):
                    self.jump(jump, facts)

    def _is_collective(self, op: Operation) -> bool:
        return is_collective(op) and team_of(op) == self._team

    def _is_barrier(self, op: Operation) -> bool:
        if not hir.is_instruction(op, BLOCK_SYNC, BLOCK_REDUCE):
            return False
        given = [operand.constant for operand in op.operands[:2]]
        return not op.form.choices["counted"] or given == [self._team.barrier_id, self._team.size]

    def _order(self, op: Operation, pending: set[Access]) -> set[Access]:
        """Place the barriers that the operation needs, and return what is unordered after it."""
        if not (accesses := set(self._accesses(op))):
            return pending
        pairs = [
            (earlier, later)
            for later in accesses
            for earlier in pending
            if earlier.tile is later.tile and (earlier.is_write or later.is_write)
            if earlier.reduction is None or earlier.reduction != later.reduction
        ]
        pairs = [pair for pair in pairs if self._is_ours_to_order(*pair)]
        # Those that meet for certain come first: their barrier spares the launch a check of the others.
        pairs.sort(key=lambda pair: (pair[0].array is not pair[1].array, pair[0].number, pair[1].number))
        for earlier, later in pairs:
            if op not in self.before and earlier.holder not in self.after and self._may_meet(earlier, later):
                if later.holder and self._is_uniform(op):
                    self.before.add(op)
                elif earlier.holder and self._is_uniform(earlier.holder) and not jumps_out_of(earlier.holder):
                    self.after.add(earlier.holder)
        if self._analysis.methods.get(op) == "tma" and isinstance(step_of(op).source, Window):
            # Every thread waits for the load, and so sees it; the next load must wait until all have.
            accesses = {access._replace(is_write=False) for access in accesses}
        return set() if op in self.after else accesses if op in self.before else pending | accesses

    def _is_uniform(self, op: Operation) -> bool:
        return self._analysis.divergence.cause(self._team, [op]) is None

    def _is_ours_to_order(self, *accesses: Access) -> bool:
        holders = [access.holder for access in accesses if access.holder]
        return len(holders) == len(accesses) or any(map(self._is_collective, holders))

    def _may_meet(self, earlier: Access, later: Access) -> bool:
        if later.tile is not None:
            return True
        if earlier == later and later.holder and isinstance(step_of(later.holder), steps.Copy):
            window, varies = step_of(later.holder).destination, self._analysis.structure.can_vary
            return self._analysis.methods[later.holder] != "tma" and not keeps_to_a_grid(window, varies)
        return may_overlap(earlier.array, later.array)

    def _accesses(self, holder: Operation) -> Iterator[Access]:
        team, is_whole = self._team, self._is_collective(holder)
        orders_itself = any(intrinsic_of(op).startswith(_SYNCHRONIZING) for op in nested_in(holder))
        for op in nested_in(holder):
            for touched in self._touched(op):
                is_own = is_whole or (team_of(op) == team and not orders_itself)
                if is_own or self._is_made_by_the_team(op):
                    key = holder if is_own else None, *touched
                    yield Access(*key, self._numbers.setdefault(key, len(self._numbers)))

    def _is_made_by_the_team(self, op: Operation) -> bool:
        """Whether this team's threads run `op`. One of a larger team does not count: that team orders it."""
        whole = next(filter(is_collective, [op, *self._analysis.structure.ancestors(op)]), None)
        if whole is not None:
            return set(team_of(whole).threads) <= set(self._team.threads)
        return self._analysis.divergence.is_reached(self._team, op)

    def _touched(self, op: Operation) -> Iterator[tuple[Buffer | None, Operation | None, bool, object]]:
        step = step_of(op)
        is_explicit = isinstance(step, steps.Tcgen05Gemm) or getattr(step, "barrier", None) is not None
        if is_explicit or intrinsic_of(op).startswith(_ASYNCHRONOUS):
            return
        for origin, is_write in array_accesses(op):
            if (pointed := tile_at(origin)) is not None:
                yield pointed.buffer, None, is_write, None
            elif not isinstance(origin, hir.Local):
                yield None, origin, is_write, reduction_of(op) if is_write else None
        for tiles, is_write in ((step.reads(), False), (step.writes(), True)) if step else ():
            for tile in tiles:
                if isinstance(tile, SharedTile) and tile.buffer not in self._staged:
                    yield tile.buffer, None, is_write, None
