"""Finds the part of a kernel that some copies depend on, so that it can run again elsewhere."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from cudalang.ir.context import current
from cudalang.ir.dataflow import FOR_BOUNDS, incoming_values
from cudalang.ir.nodes import Function, Operation, Value
from cudalang.isa.instruction import Effects, flat_operands
from cudalang.tile import steps
from cudalang.tile.buffers import Buffer
from cudalang.tile.device.memory import Window
from cudalang.tile.program import is_handle, program, step_of
from cudalang.tile.values import Fragment

_THREAD_REGISTERS = ("tid", "laneid", "lanemask")


class Structure:
    """Who encloses, jumps to, writes and reads what."""

    def __init__(self, function: Function) -> None:
        self.incoming = incoming_values(function)
        self.parent: dict[Operation, Operation] = {}
        self.jumps: dict[Operation | None, list[Operation]] = defaultdict(list)
        self.writers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.readers: dict[Buffer, list[Operation]] = defaultdict(list)
        self.written_arrays: set[Operation | None] = set()  # by their origins; None for an unknown one
        self.read_arrays: set[Operation | None] = set()
        for op in function.body.walk():
            self.parent.update({inner: op for region in op.regions for inner in region.operations})
            if "target" in op.attributes:
                self.jumps[op.attributes["target"]].append(op)
            self._note_accesses(op)

    def _note_accesses(self, op: Operation) -> None:
        if (step := step_of(op)) is not None:
            for tiles, users, arrays in (
                (step.reads(), self.readers, self.read_arrays),
                (step.writes(), self.writers, self.written_arrays),
            ):
                for tile in tiles:
                    if isinstance(tile, Window):
                        arrays.add(tile.array.address.origin)
                    elif hasattr(tile, "buffer"):
                        users[tile.buffer].append(op)
        elif op.opcode in ("load", "store"):
            (self.read_arrays if op.opcode == "load" else self.written_arrays).add(op.operands[0].origin)
        elif op.opcode == "intrinsic" and (form := op.attributes["form"]).row.effects & Effects.MEMORY:
            for operand, value in zip(flat_operands(form.inputs), op.operands, strict=True):
                if value.origin is not None:
                    self.read_arrays.add(value.origin)
                    self.written_arrays.update([value.origin] * (operand.name in form.row.writes))

    def ancestors(self, op: Operation) -> list[Operation]:
        return [self.parent[op], *self.ancestors(self.parent[op])] if op in self.parent else []

    def is_unchanging(self, address: Value) -> bool:
        """Whether it points into an array argument that the kernel never writes."""
        origin = address.origin
        return (
            origin is not None and origin.opcode == "parameter" and not {origin, None} & self.written_arrays
        )


class Slice:
    """The operations and values that `roots` need: within `boundary`, or else in the whole function."""

    def __init__(
        self, structure: Structure, roots: Iterable[Operation], boundary: Operation | None = None
    ) -> None:
        self._structure, self._boundary, self._roots = structure, boundary, set(roots)
        self.operations: set[Operation] = set()
        self.values: set[Value] = set()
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
        self._pending += (
            structure.ancestors(op)[:1]
            + structure.jumps[op]
            + [region.operations[-1] for region in op.regions]
        )
        if "target" in op.attributes:
            self._pending.append(op.attributes["target"])
        elif op.regions:
            self._need(op.operands[: {"if": 1, "for": FOR_BOUNDS}.get(op.opcode, 0)])
        elif op in self._roots and step_of(op) is not None:
            self._need(op.operands)
        else:
            self._need(op.operands)
            if op not in self._roots and not self._can_repeat(op):
                self.obstacle = op
        if "parallel" in op.attributes:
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
            elif self._is_inside(value.op) and value.op.opcode not in ("parameter", "tensor_map"):
                self._pending.append(value.op)
                self._need(self._structure.incoming.get(value, ()))

    def _can_repeat(self, op: Operation) -> bool:
        step = step_of(op)
        if step is not None:
            tiles = [
                tile for tile in (*step.reads(), *step.writes()) if hasattr(tile, "shape") and tile.shape
            ]
            return not isinstance(step, steps.Gemm | steps.Reduce | steps.Coordinates) and all(
                map(self._is_private, tiles)
            )
        if op.opcode == "load":
            return self._structure.is_unchanging(op.operands[0])
        if op.opcode == "intrinsic":
            form = op.attributes["form"]
            return form.row.effects is Effects.NONE and not any(
                f"sreg.{name}" in form.intrinsic for name in _THREAD_REGISTERS
            )
        return op.opcode not in ("inline_ptx", "shared", "local") and (
            op.opcode != "external" or op.attributes["symbol"].startswith("__nv_")
        )

    def _is_private(self, tile: object) -> bool:
        if isinstance(tile, Window):
            return self._structure.is_unchanging(tile.array.address)
        return (
            isinstance(tile, Fragment) and tile.buffer.layout is not None and tile.buffer.layout.is_replicated
        )

    def is_same_in_cluster(self) -> bool:
        """Whether every block of a cluster computes the same values here."""
        shape = current().function.bounds.block_in_cluster_count or (1, 1, 1)
        for op in self.operations:
            for operand in (
                op.operands
                if not op.regions and "target" not in op.attributes
                else self.values.intersection(op.operands)
            ):
                if (size := _blocks_that_differ(operand, shape)) > 1:
                    divisor = op.operands[-1].constant
                    if not (
                        op.opcode == "shr" and 1 << int(divisor or 0) >= size and size.bit_count() == 1
                    ) and not (op.opcode == "div" and divisor == size):
                        return False
        return self.obstacle is None


def _blocks_that_differ(value: Value, cluster: tuple[int, int, int]) -> int:
    """For the block's index, the run of blocks that one cluster spans; for its rank, more than any run."""
    op = value.made_by("intrinsic")
    register, _, axis = (
        op.attributes["form"].intrinsic.removeprefix("llvm.nvvm.read.ptx.sreg.").rpartition(".")
        if op
        else ("", "", "")
    )
    if register == "ctaid":
        return cluster["xyz".index(axis)]
    return (
        math.prod(cluster) << 32
        if "cluster" in register + axis and register not in ("clusterid", "nclusterid")
        else 1
    )
