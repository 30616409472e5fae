"""Finds the part of a kernel that some copies depend on, so that it can run again elsewhere."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import cudalang as cl
from cudalang.dtypes import PointerDType
from cudalang.ir import hir
from cudalang.ir.context import current
from cudalang.ir.dataflow import incoming_values, reachable
from cudalang.ir.nodes import Function, Operation, Value
from cudalang.isa import libdevice
from cudalang.isa.instruction import Effects, flat_operands
from cudalang.tile.analysis.overlap import may_overlap
from cudalang.tile.analysis.thread_values import register_read_by
from cudalang.tile.device.memory import Window
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import Buffer
from cudalang.tile.recording.program import is_handle, is_parallel, program, step_of
from cudalang.tile.values import Fragment, Indexed

THREAD_REGISTERS = ("tid", "laneid", "lanemask", "warpid")
_CLUSTER_REGISTERS = ("ntid", "nctaid", "clusterid", "nclusterid", "cluster.nctaid", "cluster.nctarank")


def _may_be_global(value: Value) -> bool:
    spaces = (cl.MemorySpace.GLOBAL, cl.MemorySpace.GENERIC)
    return isinstance(value.dtype, PointerDType) and value.dtype.memory_space in spaces


def _origin_of(address: Value) -> Operation | None:
    """Return the array that an address points into, even the argument buffer of a `print` or a check."""
    while address.origin is None and (offset := address.made_by(hir.Offset)) is not None:
        address = offset.operands[0]
    return address.origin or address.made_by(hir.Local)


def array_accesses(op: Operation) -> Iterator[tuple[Operation | None, bool]]:
    """The origin of each array that it accesses, or None for an unknown one, and whether it is written."""
    if (step := step_of(op)) is not None:
        for tiles, is_write in ((step.reads(), False), (step.writes(), True)):
            yield from ((tile.array._address.origin, is_write) for tile in tiles if isinstance(tile, Window))
    elif isinstance(op, hir.Load | hir.Store):
        yield _origin_of(op.operands[0]), isinstance(op, hir.Store)
    elif isinstance(op, hir.Intrinsic) and op.effects & Effects.MEMORY:
        for operand, value in zip(flat_operands(op.form.inputs), op.operands, strict=True):
            if value.origin is not None or _may_be_global(value):
                yield value.origin, operand.name in op.form.row.writes
    elif isinstance(op, hir.InlinePtx):
        yield from ((value.origin, True) for value in op.operands if value.origin or _may_be_global(value))
    elif isinstance(op, hir.External) and op.symbol.startswith(libdevice.PREFIX):  # such as sincos
        yield from ((_origin_of(value), True) for value in op.operands if not value.dtype.is_number)


def tile_at(origin: Operation | None) -> Any:
    """The shared tile that a pointer of this origin was taken from, or None."""
    step = origin and step_of(origin)
    return step.tile if isinstance(step, steps.Address) else None


def reduction_of(op: Operation) -> tuple[str, cl.DType] | None:
    """How a copy combines with its array. Two that do so alike may happen in either order."""
    window = getattr(step_of(op), "destination", None)
    return (window.reduction, window.dtype) if isinstance(window, Window) and window.reduction else None


class Structure:
    """An index of a function: each operation's parent, the jumps to it, and each buffer's users."""

    def __init__(self, function: Function) -> None:
        self.body, self.incoming = function.body, incoming_values(function)
        self.parent: dict[Operation, Operation] = {}
        self.jumps: dict[Operation | None, list[Operation]] = defaultdict(list)
        self.writers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.readers: dict[Buffer, list[Operation]] = defaultdict(list)
        self._array_users: dict[Operation | None, set[Operation]] = defaultdict(set)  # by the arrays' origins
        self._array_writers: dict[Operation | None, list[Operation]] = {}
        for op in function.body.walk():
            self.parent.update({inner: op for region in op.regions for inner in region.operations})
            if isinstance(op, hir.Jump):
                self.jumps[op.target].append(op)
            self._note_accesses(op)

    def _note_accesses(self, op: Operation) -> None:
        for origin, is_write in array_accesses(op):
            self._array_users[origin].add(op)
            if is_write:
                self._array_writers.setdefault(origin, []).append(op)
        if (step := step_of(op)) is not None:
            for tiles, users in ((step.reads(), self.readers), (step.writes(), self.writers)):
                for tile in tiles:
                    if isinstance(tile, Fragment | Indexed):
                        users[tile.buffer].append(op)

    def ancestors(self, op: Operation) -> list[Operation]:
        return [self.parent[op], *self.ancestors(self.parent[op])] if op in self.parent else []

    def is_in_loop(self, op: Operation) -> bool:
        return any(isinstance(outer, hir.Loop) for outer in self.ancestors(op))

    def writers_of(self, origin: Operation | None) -> list[Operation]:
        """The operations that may write an array through its own parameter or allocation."""
        return [*self._array_writers.get(origin, ()), *self._array_writers.get(None, ())]

    def is_only_read(self, address: Value) -> bool:
        """Whether it points into an array parameter that the kernel never writes through."""
        origin = address.origin
        return isinstance(origin, hir.Parameter) and not self.writers_of(origin)

    def is_unchanging(self, address: Value) -> bool:
        """Whether it is only read, and no array that the kernel writes overlaps it."""
        overlaps = (may_overlap(address.origin, written) for written in self._array_writers)
        return self.is_only_read(address) and not any(overlaps)

    def has_other_users(self, address: Value, op: Operation) -> bool:
        """Whether anything but `op` may access the memory of the array, in an order that matters."""
        kind = reduction_of(op)
        used = [
            origin
            for origin, users in self._array_users.items()
            if any(kind is None or reduction_of(user) != kind for user in users - {op})
        ]
        return address.origin in used or None in used or any(may_overlap(address.origin, x) for x in used)

    def invariant_sources(self, values: Iterable[Value], loop: Operation) -> list[Operation] | None:
        """The operations in the loop that compute the values, in order; None if they cannot run before it."""

        def is_inside(op: Operation | None) -> bool:
            return op is not None and loop in (op, *self.ancestors(op))

        needed = reachable(
            values, lambda value: value.op.operands if value.op and is_inside(value.op) else ()
        )
        sources = {value.op for value in needed if value.op and is_inside(value.op)}
        if any(op.regions or isinstance(op, hir.Tile) or op.effects is not Effects.NONE for op in sources):
            return None
        return [op for op in loop.regions[0].walk() if op in sources]

    def can_vary(self, value: Value) -> bool:
        """Whether it can differ from one iteration of a loop to another."""
        return value in self._varying

    @functools.cached_property
    def _varying(self) -> set[Value]:
        varying: set[Value] = set()
        for op in self.body.walk():
            varying.update(value for region in op.regions for value in region.arguments)
            is_function = not op.regions and op.effects is Effects.NONE
            if op.results and not (is_function and varying.isdisjoint(op.operands)) and self.is_in_loop(op):
                varying.update(op.results)
        return varying


class Slice:
    """The operations and values that `roots` need: within `boundary`, or else in the whole function."""

    def __init__(
        self, structure: Structure, roots: Iterable[Operation], boundary: Operation | None = None
    ) -> None:
        self._structure, self._boundary, self._roots = structure, boundary, set(roots)
        self.operations: set[Operation] = set()
        self.values: set[Value] = set()
        self.addresses: list[Value] = []  # of the arrays that it reads, beside the roots' own
        self.obstacle: Operation | None = None  # one that cannot run a second time, in other threads
        self._pending = list(self._roots) + (structure.jumps[boundary] if boundary else [])
        while self._pending:
            op = self._pending.pop()
            if op not in self.operations and self._is_inside(op):
                self.operations.add(op)
                self._add_needs(op)

    def _is_inside(self, op: Operation) -> bool:
        return self._boundary is None or self._boundary in self._structure.ancestors(op)

    def _add_needs(self, op: Operation) -> None:
        structure = self._structure
        terminators = [region.operations[-1] for region in op.regions]
        self._pending += [*structure.ancestors(op)[:1], *structure.jumps[op], *terminators]
        if isinstance(op, hir.Jump):
            self._pending.append(op.target)
        elif isinstance(op, hir.Structured):
            self._need(op.control)
        else:
            self._need(op.operands)
            if op not in self._roots and not self._can_repeat(op):
                self.obstacle = self.obstacle or op  # the first is the nearest to what needs it
        if is_parallel(op):
            self.obstacle = op

    def _need(self, values: Iterable[Value]) -> None:
        for value in values:
            if value in self.values or value.op is None:
                continue
            self.values.add(value)
            if is_handle(value):
                writers = self._structure.writers[program().fragments[value]]
                self._pending += writers
                if self._boundary is not None:  # running them ahead would overwrite what this iteration uses
                    self.obstacle = next(filter(self._is_inside, writers), self.obstacle)
            if value.op is self._boundary and value is not value.op.regions[0].arguments[0]:
                self.obstacle = value.op
            elif self._is_inside(value.op) and not isinstance(value.op, hir.Slot):
                self._pending.append(value.op)
                self._need(self._structure.incoming.get(value, ()))

    def _can_repeat(self, op: Operation) -> bool:
        step = step_of(op)
        if step is not None:
            if isinstance(
                step, steps.Gemm | steps.Reduce | steps.Scan | steps.SoftmaxStep | steps.Coordinates
            ):
                return False
            tiles = [tile for tile in step.tiles() if isinstance(tile, Fragment | Indexed | Window)]
            return all(map(self._is_private, tiles))
        if isinstance(op, hir.Load):
            return self._can_read(op.operands[0])
        is_own = isinstance(op, hir.Shared | hir.Local) or register_read_by(op).startswith(THREAD_REGISTERS)
        return op.effects is Effects.NONE and not is_own

    def _can_read(self, address: Value) -> bool:
        self.addresses.append(address)
        return self._structure.is_only_read(address)

    def _is_private(self, tile: object) -> bool:
        if isinstance(tile, Window):
            return self._can_read(tile.array._address)
        if not isinstance(tile, Fragment):
            return False
        return tile.buffer.is_computed or (
            tile.buffer.layout is not None and tile.buffer.layout.is_replicated
        )

    def is_same_in_cluster(self) -> bool:
        """Whether every block of a cluster computes the same values here."""
        for op in self.operations:
            only_passes = isinstance(op, hir.Structured | hir.Jump)  # so it uses what the slice takes from it
            used = self.values.intersection(op.operands) if only_passes else op.operands
            if not all(_is_same_after(op, operand) for operand in used):
                return False
        return self.obstacle is None


def _is_same_after(op: Operation, operand: Value) -> bool:
    """Whether `op` gives the same in all of a cluster's blocks, if `operand` reads a special register."""
    register = register_read_by(operand.op)
    if not register.startswith("ctaid."):
        return not register or register.startswith(_CLUSTER_REGISTERS)
    cluster = current().function.bounds.block_in_cluster_count or (1, 1, 1)
    blocks = cluster["xyz".index(register[-1])]
    # A block's index is the same once it is divided by a multiple of the cluster's extent.
    divisor = op.operands[-1].constant if hir.is_binary(op, "shr", "div") else None
    if divisor is None:
        return blocks == 1
    return (1 << int(divisor) if hir.is_binary(op, "shr") else divisor) % blocks == 0
