"""Applies the user's function to a matrix product before it is stored."""

from __future__ import annotations

import inspect
from typing import Any

import cudalang as cl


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
    """Elements beyond the edge get the edge's coordinates, so that the function can index with them."""
    if epilogue is None:
        return values
    if not takes_coordinates(epilogue):
        return cl.Vector(*[cl.float32(epilogue(value)) for value in values])
    inside = zip(values, cl.minimum(rows, shape[0] - 1), cl.minimum(columns, shape[1] - 1), strict=True)
    return cl.Vector(*[cl.float32(epilogue(*element, *arguments)) for element in inside])
