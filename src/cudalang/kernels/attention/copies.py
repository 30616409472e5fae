"""Copies the arrays of (batch, heads, rows, dim) that attention's kernels cannot use in place."""

from __future__ import annotations

import math
from typing import Any

import cudalang as cl
from cudalang.kernels import operands


def _suits_tma(array: Any) -> Any:
    """Broadcast axes do, and the stride of an axis of length 1 is never used."""
    granule = operands.ALIGNMENT // array.dtype.itemsize
    axes = zip(array.shape[:3], array.strides[:3], strict=True)
    fit = [(size <= 1) | ((stride >= 0) & (stride % granule == 0)) for size, stride in axes]
    return all([array.strides[3] == 1, operands.address_of(array) % operands.ALIGNMENT == 0, *fit])


def readable(x: Any, stream: Any) -> Any:
    return x if _suits_tma(x) else _copy(x, cl.empty_like(x, stream=stream), stream)


def writable(out: Any, stream: Any) -> Any:
    """Return `out`, or a stand-in for it. `deliver` must follow."""
    return out if _suits_tma(out) else cl.empty_like(out, stream=stream)


def deliver(written: Any, out: Any, stream: Any) -> None:
    if not _suits_tma(out):
        _copy(written, out, stream)


def fill(array: Any, value: float, stream: Any) -> None:
    _copy(value, array, stream)


def _copy(source: Any, destination: Any, stream: Any) -> Any:
    """Return the destination. The source is an array or a number."""
    blocks = cl.cdiv(math.prod(destination.shape[:3]), 8)
    cl.launch(stream, blocks, (32, 8), _copy_rows, (source, destination))
    return destination


@cl.kernel
def _copy_rows(source: Any, destination: Any) -> None:
    batches, heads, length, dim = destination.shape
    index, row = divmod(cl.block_index(0) * cl.thread_count(1) + cl.thread_index(1), length)
    batch, head = divmod(index, heads)
    if batch < batches:
        for column in range(cl.thread_index(0), dim, cl.thread_count(0)):
            at = batch, head, row, column
            destination[at] = source[at] if isinstance(source, cl.Array) else source
