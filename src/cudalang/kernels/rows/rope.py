"""`rope`, the rotary position embedding, and its gradient."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.routing import library_function
from cudalang.kernels.rows.checks import FLOATS, check_rows, result_like
from cudalang.kernels.rows.dealing import Piece, Row
from cudalang.kernels.rows.elementwise import map_rows
from cudalang.kernels.rows.layout import Rows, merged


@library_function
def rope(x: Any, cos: Any, sin: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`x * cos + concatenate(-b, a) * sin`, where `a` and `b` are the halves of the last axis of `x`.

    `cos` and `sin` broadcast to the shape of `x`. It is computed in float32, and `out` may be `x`.
    """
    _check(x, cos, sin)
    out = result_like("rope", out, stream, {"x": x}, cos=cos, sin=sin)
    _rotate(stream, (x, cos, sin, out), False)
    return out


@cl.host_entry
def rope_gradient(grad: Any, cos: Any, sin: Any, *, stream: Any = None) -> Any:
    _check(grad, cos, sin)
    result = cl.empty_like(grad, stream=stream)
    _rotate(stream, (grad, cos, sin, result), True)
    return result


def _check(x: Any, cos: Any, sin: Any) -> None:
    check_rows("rope", "x", x)
    if x.shape[-1] % 2:
        raise cl.InvalidValueError(f"rope: the last axis of 'x' must have an even length, not {x.shape[-1]}")
    for name, table in (("cos", cos), ("sin", sin)):
        operands.check("rope", name, table, FLOATS)
        pairs = zip(table.shape[::-1], x.shape[::-1], strict=False)
        if table.ndim > x.ndim or not all((own == 1) | (own == size) for own, size in pairs):
            raise cl.InvalidValueError(
                f"rope: '{name}' has shape {table.shape}, which does not broadcast to that of 'x', {x.shape}"
            )


def _broadcast_strides(array: Any, ndim: int) -> Any:
    own = [0 if size == 1 else stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return [0] * (ndim - array.ndim) + own


def _by_position(axes: Any) -> Any:
    """Move inward the axes along which `cos` is broadcast, so that the rows of a block share their angles."""
    for end in tuple(range(len(axes) - 1, 0, -1)):
        for at in tuple(range(end)):
            outer, inner = axes[at : at + 2]
            if outer[2] == 0 and inner[2] != 0:
                axes = (*axes[:at], inner, outer, *axes[at + 2 :])
    return axes


def _rotate(stream: Any, arrays: Any, transposed: bool) -> None:
    x = arrays[0]
    strides, half = [_broadcast_strides(each, x.ndim) for each in arrays], x.shape[-1] // 2
    *leading, (_, *steps) = zip(x.shape, *strides, strict=True)
    rank, axes = merged(_by_position(tuple(leading)), len(arrays))
    vector = operands.ALIGNMENT // x.dtype.itemsize
    is_wide = all(
        [step == 1 for step in steps]
        + [operands.address_of(each) % operands.ALIGNMENT == 0 for each in arrays]
        + [offset % vector == 0 for offset in [half] + [stride for axis in axes for stride in axis[1:]]]
    )
    rows = Rows(math.prod(x.shape[:-1]), half, rank, axes, tuple(steps), vector if is_wide else 1, False)
    map_rows(stream, arrays, _Rotation(transposed), rows)


def _partner(piece: Piece, row: Row) -> Piece:
    return dataclasses.replace(piece, column=piece.column + row.width)


@dataclasses.dataclass(frozen=True)
class _Rotation:
    """Its rows are the first halves. A thread also takes its columns of the second."""

    transposed: cl.Constant[bool]

    pieces = 1

    def load(self, row: Row, pieces: Any) -> Any:
        return [
            [row.load((each, _partner(each, row)), array=array) for array in (0, 1, 2)] for each in pieces
        ]

    def store(self, row: Row, piece: Piece, loaded: Any) -> None:
        (a, b), cos, sin = [[cl.float32(half) for half in pair] for pair in loaded]
        across = (sin[1], -sin[0]) if self.transposed else (-sin[0], sin[1])
        row.store(piece, a * cos[0] + b * across[0])
        row.store(_partner(piece, row), b * cos[1] + a * across[1])
