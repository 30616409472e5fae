"""The checks of operands that the row functions share."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands

FLOATS = (cl.float32, cl.bfloat16, cl.float16)
_MAX_WIDTH = 1 << 30  # columns are int32, and a thread's may lie past the end


def check_rows(function: str, name: str, array: Any, axis: int = -1) -> None:
    operands.check(function, name, array, FLOATS)
    if not array.ndim:
        raise cl.InvalidValueError(f"{function}: '{name}' must have at least one axis")
    if not -array.ndim <= axis < array.ndim:
        raise cl.InvalidValueError(f"{function}: 'dim' is {axis}, but '{name}' has {array.ndim} axes")
    if array.shape[axis] > _MAX_WIDTH:
        raise cl.InvalidValueError(
            f"{function}: a row can have {_MAX_WIDTH:,} elements, "
            f"but those of '{name}' have {array.shape[axis]:,}"
        )


def check_shaped(function: str, name: str, array: Any, shape: Any, allowed: Any = FLOATS) -> None:
    operands.check(function, name, array, allowed)
    if array.shape != shape:
        raise cl.InvalidValueError(f"{function}: '{name}' must have shape {shape}, not {array.shape}")


def result_like(function: str, out: Any, stream: Any, replaceable: dict[str, Any], **others: Any) -> Any:
    """Return a new array like those in `replaceable`, or `out`. That may be one of them, but no other."""
    like, *_ = replaceable.values()
    inputs = {name: array for name, array in others.items() if array is not None}
    result = operands.result(function, out, like.shape, like.dtype, stream, like, **inputs)
    if out is not None and not operands.is_empty(like):
        for name, array in replaceable.items():
            axes = zip(array.shape, array.strides, out.strides, strict=True)
            if not (out.pointer() == array.pointer() and all((size == 1) | (a == b) for size, a, b in axes)):
                operands.refuse_overlap(function, out, **{name: array})
    return result
