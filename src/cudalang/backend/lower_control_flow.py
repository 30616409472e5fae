"""Flattens HIR's regions into a control-flow graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudalang.backend import conventions
from cudalang.backend.lower_operations import LOWERINGS, integer_predicate
from cudalang.backend.mlir_builder import FunctionBuilder
from cudalang.ir.nodes import Operation, Region, Value


class ControlFlow:
    def __init__(self, builder: FunctionBuilder) -> None:
        self.b = builder
        # Made by the first jump, so that a block nothing reaches never exists.
        self._exits: dict[Operation, Any] = {}
        self._latches: dict[Operation, Any] = {}
        self._structured = {
            "if": self._if,
            "for": self._for,
            "loop": self._loop,
            "block": self._block,
            "call": self._block,
        }

    def lower(self, region: Region, block: Any = None) -> None:
        b = self.b
        if block is not None:
            b.move_to(block)
            b.values.update(zip(region.arguments, block.arguments, strict=True))
        for op in region.operations:
            b.location = b.module.location(op.location)
            operands = [b.value(operand) for operand in op.operands]
            if op.opcode in LOWERINGS:
                b.values.update(zip(op.results, LOWERINGS[op.opcode](b, op, *operands), strict=True))
            elif op.regions:
                self._structured[op.opcode](op, operands)
                if op in self._exits:
                    b.move_to(self._exits[op])
                    b.values.update(zip(op.results, self._exits[op].arguments, strict=True))
            elif "target" in op.attributes:
                blocks = self._latches if op.opcode == "continue" else self._exits
                b.terminate(
                    "llvm.br", operands, [self._block_for(blocks, op.attributes["target"], op.operands)]
                )
            else:
                b.terminate("llvm.return", (), ())

    def _new_block(self, arguments: Sequence[Value]) -> Any:
        return self.b.new_block([argument.dtype for argument in arguments])

    def _block_for(self, blocks: dict[Operation, Any], op: Operation, arguments: Sequence[Value]) -> Any:
        if op not in blocks:
            blocks[op] = self._new_block(arguments)
        return blocks[op]

    def _block(self, op: Operation, operands: list[Any]) -> None:
        self.lower(op.regions[0])

    def _if(self, op: Operation, operands: list[Any]) -> None:
        then, otherwise = self.b.new_block(), self.b.new_block()
        self.b.branch_if(operands[0], (then, ()), (otherwise, ()))
        self.lower(op.regions[0], then)
        self.lower(op.regions[1], otherwise)

    def _enter_latch(self, op: Operation) -> list[Any] | None:
        """Continue where the iterations end, and return the values that they carry; None if none do."""
        if op not in self._latches:
            return None
        self.b.move_to(self._latches[op])
        self.b.location = self.b.module.location(op.location)
        return list(self._latches[op].arguments)

    def _unroll_attributes(self, op: Operation) -> dict[str, Any]:
        count = op.attributes.get("unroll")
        return {} if count is None else {conventions.UNROLL: self.b.module.attribute(f"{count} : i64")}

    def _loop(self, op: Operation, operands: list[Any]) -> None:
        head = self._new_block(op.regions[0].arguments)
        self.b.terminate("llvm.br", operands, [head])
        self.lower(op.regions[0], head)
        if (carried := self._enter_latch(op)) is not None:
            self.b.terminate("llvm.br", carried, [head], self._unroll_attributes(op))

    def _for(self, op: Operation, operands: list[Any]) -> None:
        b, (start, stop, step, *initial) = self.b, operands
        counter = _Counter(b, op.operands[1], op.operands[2], stop, step)
        body, after = self._new_block(op.regions[0].arguments), self._block_for(self._exits, op, op.results)
        b.branch_if(counter.before_stop(start), (body, [start, *initial]), (after, initial))
        self.lower(op.regions[0], body)
        if (carried := self._enter_latch(op)) is not None:
            following, more = counter.advance(body.arguments[0])
            b.branch_if(more, (body, [following, *carried]), (after, carried), **self._unroll_attributes(op))


class _Counter:
    """The index of a `for`, which must stop where Python's does even if one more step would wrap."""

    def __init__(
        self, b: FunctionBuilder, stop_facts: Value, step_facts: Value, stop: Any, step: Any
    ) -> None:
        self._b, self._step, self._flip = b, step, None
        dtype = self._dtype = stop_facts.dtype
        descending = step_facts.high <= 0
        if step_facts.low < 0 < step_facts.high:
            # Inverting every bit reverses the order, which turns a descending loop into an ascending one.
            self._flip = b.arithmetic("llvm.ashr", step, b.constant(dtype.bitwidth - 1, dtype))
            stop, step = self._flipped(stop), b.arithmetic("llvm.sub", self._flipped(step), self._flip)
        self._stop, self._before = stop, integer_predicate("gt" if descending else "lt", dtype)
        lowest, highest = stop_facts.low + 1 + step_facts.low, stop_facts.high - 1 + step_facts.high
        self._last_with_successor = None
        if self._flip is not None or (lowest < dtype.min if descending else highest > dtype.max):
            # stop - step, saturated
            nearest = b.arithmetic(
                "llvm.add", b.constant(dtype.max if descending else dtype.min, dtype), step
            )
            clamped = b.select(b.compare(self._before, stop, nearest), nearest, stop)
            self._last_with_successor = b.arithmetic("llvm.sub", clamped, step)

    def _flipped(self, value: Any) -> Any:
        return value if self._flip is None else self._b.arithmetic("llvm.xor", value, self._flip)

    def before_stop(self, index: Any) -> Any:
        return self._b.compare(self._before, self._flipped(index), self._stop)

    def advance(self, index: Any) -> tuple[Any, Any]:
        """The next index, and whether there is one."""
        following = self._b.arithmetic(
            "llvm.add", index, self._step, "nsw" if self._dtype.is_signed_integer else "nuw"
        )
        if self._last_with_successor is None:
            return following, self.before_stop(following)
        return following, self._b.compare(self._before, self._flipped(index), self._last_with_successor)
