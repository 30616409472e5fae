"""Applies the user's function to a matrix product before it is stored."""

from __future__ import annotations

import inspect
from typing import Any

import cudalang as cl


def sum_type(dtype: cl.DType) -> cl.DType:
    """Return the type of the sums, given that of the operands or of the result."""
    return cl.int32 if dtype in (cl.int8, cl.int32) else cl.float32


@cl.static_def
def takes_coordinates(epilogue: Any) -> bool:
    try:
        parameters = inspect.signature(epilogue).parameters.values()
    except ValueError:  # one of Python's own functions
        return False
    positional = [
        p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) and p.default is p.empty
    ]
    return len(positional) > 1


def apply_epilogue(
    epilogue: Any, arguments: tuple[Any, ...], values: Any, rows: Any, columns: Any, shape: Any
) -> Any:
    """For a whole warp. An epilogue that takes coordinates sees only the elements inside the matrix.

    The last element has the highest row and the highest column.
    """
    if epilogue is None:
        return values
    call, elements = bind_epilogue(epilogue, arguments), list(zip(values, rows, columns, strict=True))

    def call_if_inside(value: Any, row: Any, column: Any) -> Any:
        return call(value, row, column) if row < shape[0] and column < shape[1] else value

    # Without a test for each element, the epilogue's loads are shared and overlap.
    if not takes_coordinates(epilogue) or cl.vote_all_sync(rows[-1] < shape[0] and columns[-1] < shape[1]):
        return cl.Vector(*[call(*element) for element in elements])
    # Few tested loads overlap, so those that are far apart, and miss the cache separately, go together.
    spread = [[call_if_inside(*element) for element in elements[at::8]] for at in range(8)]
    cl.syncwarp()  # or ptxas takes the caller's loop for divergent, and avoids uniform registers
    return cl.Vector(*[value for run in zip(*spread, strict=True) for value in run])


def bind_epilogue(epilogue: Any, arguments: tuple[Any, ...]) -> Any:
    """A function of a value, its row and its column."""
    if epilogue is None:
        return lambda value, row, column: value
    if takes_coordinates(epilogue):
        return lambda value, row, column: value.dtype(epilogue(value, row, column, *arguments))
    return lambda value, row, column: value.dtype(epilogue(value))
