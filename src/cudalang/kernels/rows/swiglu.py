"""`swiglu` and its gradients."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.routing import library_function
from cudalang.kernels.rows.checks import check_rows, check_shaped, result_like
from cudalang.kernels.rows.dealing import Piece, Row
from cudalang.kernels.rows.elementwise import map_rows
from cudalang.kernels.rows.layout import rows_of


@library_function
def swiglu(gate: Any, up: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """`gate * sigmoid(gate) * up`, computed in float32. `out` may be either operand.

    Without `up`, the operands are the two halves of the last axis of `gate`.
    """
    check_rows("swiglu", "gate", gate)
    if up is None:
        if gate.shape[-1] % 2:
            raise cl.InvalidValueError(
                f"swiglu: without 'up', the rows of 'gate' must have an even length, not {gate.shape[-1]}"
            )
        inputs = _halves(gate)
        out = operands.result("swiglu", out, inputs[0].shape, gate.dtype, stream, gate, gate=gate)
    else:
        check_shaped("swiglu", "up", up, gate.shape, [gate.dtype])
        inputs, out = (gate, up), result_like("swiglu", out, stream, {"gate": gate, "up": up})
    map_rows(stream, (*inputs, out), _Swiglu(), rows_of((*inputs, out)))
    return out


@cl.host_entry
def swiglu_gradients(grad: Any, gate: Any, up: Any, *, stream: Any = None) -> Any:
    """A gradient for each operand that is not None."""
    results = tuple([cl.empty_like(each, stream=stream) for each in (gate, up) if each is not None])
    inputs, outputs = (_halves(gate), _halves(results[0])) if up is None else ((gate, up), results)
    check_shaped("swiglu", "grad", grad, inputs[0].shape, [gate.dtype])
    arrays = (*inputs, grad, *outputs)
    map_rows(stream, arrays, _SwigluGradient(), rows_of(arrays))
    return results


def _halves(array: Any) -> Any:
    half = array.shape[-1] // 2
    return array[..., :half], array[..., half:]


def _sigmoid(x: Any) -> Any:
    return cl.rcp(1 + cl.exp(-x, approx=True), approx=True)


@dataclass(frozen=True)
class _Swiglu:
    pieces = 2

    def load(self, row: Row, pieces: Any) -> Any:
        return list(zip(row.load(pieces), row.load(pieces, array=1), strict=True))

    def store(self, row: Row, piece: Piece, loaded: Any) -> None:
        gate, up = [cl.float32(each) for each in loaded]
        row.store(piece, gate * _sigmoid(gate) * up)


@dataclass(frozen=True)
class _SwigluGradient:
    pieces = 2

    def load(self, row: Row, pieces: Any) -> Any:
        return list(zip(*[row.load(pieces, array=array) for array in (0, 1, 2)], strict=True))

    def store(self, row: Row, piece: Piece, loaded: Any) -> None:
        gate, up, grad = [cl.float32(each) for each in loaded]
        share = _sigmoid(gate)
        row.store(piece, grad * share * up * (1 + gate * (1 - share)), array=3)
        row.store(piece, grad * share * gate, array=4)
