"""The bounds of run-time loops."""

from __future__ import annotations

from typing import Any

from cudalang import dtypes
from cudalang.errors import InvalidValueError, TypeCheckingError
from cudalang.ir import build, literals
from cudalang.ir.context import current
from cudalang.ir.nodes import Value
from cudalang.ir.protocol import LoopRange, describe
from cudalang.ops.arguments import as_operand, expect_constant_int, typed, wrong_type
from cudalang.ops.builtin import builtin
from cudalang.ops.failure import fail_if
from cudalang.ops.values.scalar import Integer


@builtin
def range(*bounds: Integer, unroll: int | None = None) -> Any:
    """Python's `range`, for a loop that is unrolled `unroll` times; 1 keeps it rolled."""
    if not 1 <= len(bounds) <= 3:
        raise wrong_type("one to three bounds", bounds)
    return LoopRange.of(bounds, None if unroll is None else expect_constant_int(unroll, "unroll", least=1))


def _bound(value: object) -> Value:
    operand = as_operand(value)
    if operand is None or literals.rank(operand.dtype if isinstance(operand, Value) else operand) > 1:
        raise TypeCheckingError(f"range needs integers, but got {describe(value)}")
    return typed(operand)


def loop_bounds(loop: LoopRange) -> tuple[Value, Value, Value]:
    """The start, stop and step in the narrowest type, int32 or wider, that holds all three."""
    bounds = [_bound(bound) for bound in (loop.start, loop.stop, loop.step)]
    widest = max(bound.dtype.bitwidth for bound in bounds)
    candidates = [dtype for dtype in (dtypes.int32, dtypes.int64, dtypes.uint64) if dtype.bitwidth >= widest]
    fitting = (
        dtype for dtype in candidates if all(dtype.min <= b.low and b.high <= dtype.max for b in bounds)
    )
    if (dtype := next(fitting, None)) is None:
        raise TypeCheckingError(
            "range mixes uint64 with a value that may be negative", "Convert the bounds to one type."
        )
    start, stop, step = (build.convert(bound, dtype) for bound in bounds)
    if step.constant == 0:
        raise InvalidValueError("the step of a range cannot be zero")
    if step.low <= 0 <= step.high:
        is_zero = build.compare("eq", step, 0)
        if current().checked:
            fail_if(is_zero, "the step of a range is zero")
        else:
            build.when(is_zero, lambda: current().append("trap"))
    return start, stop, step
