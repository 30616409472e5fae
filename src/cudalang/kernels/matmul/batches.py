"""Views of stacks of matrices, whose leading axes are the batch. For two axes, they compile to nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cudalang as cl
from cudalang.kernels.operands import ALIGNMENT


def product(extents: Sequence[Any]) -> Any:
    return extents[0] * product(extents[1:]) if len(extents) > 1 else (*extents, 1)[0]


def unravel(number: Any, shape: Sequence[Any]) -> tuple[Any, ...]:
    """Return the indices of the element that has this number in row-major order."""
    if len(shape) < 2:
        return (number,)[: len(shape)]
    outer, last = divmod(cl.uint32(number), cl.uint32(shape[-1]))
    return (*unravel(cl.int32(outer), shape[:-1]), cl.int32(last))


def place_in(operand: Any, batch: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return an operand's indices for one matrix of the result. An axis of length 1 serves every index."""
    return tuple(min(index, cl.int32(operand.shape[axis]) - 1) for axis, index in enumerate(batch))


def matrix_of(array: Any, batch: tuple[Any, ...]) -> Any:
    return array[place_in(array, batch)] if batch else array


def with_axis(array: Any, at: int) -> Any:
    """Insert an axis of length 1, with a stride that suits TMA."""
    shape, strides = array.shape, array.strides
    return cl.Array.from_parts(
        array.pointer(), (*shape[:at], 1, *shape[at:]), (*strides[:at], ALIGNMENT, *strides[at:])
    )


def stacked(array: Any, ndim: int) -> Any:
    """Give an array `ndim` axes, and shorten each batch axis that repeats one matrix to length 1."""
    if array.ndim < ndim:
        return stacked(with_axis(array, 0), ndim)
    batch = list(zip(array.shape[:-2], array.strides[:-2], strict=True))
    shape = [size if stride != 0 else 1 for size, stride in batch]
    strides = [stride if size > 1 and stride != 0 else ALIGNMENT for size, stride in batch]
    return cl.Array.from_parts(array.pointer(), (*shape, *array.shape[-2:]), (*strides, *array.strides[-2:]))


def folded(array: Any) -> tuple[Any, Any]:
    """Return the rows of all the matrices as one matrix, and whether they are evenly spaced, as it needs."""
    rows, pitch, is_even = array.shape[-2], array.strides[-2], True
    for size, stride in list(zip(array.shape[:-2], array.strides[:-2], strict=True))[::-1]:
        pitch = stride if rows == 1 and size > 1 else pitch
        is_even = is_even and (size == 1 or stride == rows * pitch)
        rows = rows * size
    return cl.Array.from_parts(array.pointer(), (rows, array.shape[-1]), (pitch, array.strides[-1])), is_even


def swapped(array: Any) -> Any:
    """Transpose each matrix."""
    return array.permute((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))
