"""The operators of `swiglu` and `rope`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cudalang import kernels
from cudalang.errors import UnsupportedFeatureError
from cudalang.kernels.operators.defining import checked, operator, row_major_like
from cudalang.kernels.routing import entry_of
from cudalang.kernels.rows.rope import rope_gradient
from cudalang.kernels.rows.swiglu import swiglu_gradients


@operator(lambda *inputs: list(swiglu_gradients(*inputs)))
def _swiglu_backward(incoming: Tensor, gate: Tensor, up: Tensor | None) -> list[Tensor]:
    return [row_major_like(each) for each in (gate, up) if each is not None]


@operator(entry_of(kernels.swiglu), lambda grad, gate, up: _swiglu_backward(grad, gate, up))
def _swiglu(gate: Tensor, up: Tensor | None) -> Tensor:
    return gate.new_empty(*gate.shape[:-1], gate.shape[-1] // 2) if up is None else row_major_like(gate)


@checked
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _swiglu(gate, up)


@operator(rope_gradient)
def _rope_backward(incoming: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return row_major_like(incoming)


def _rope_gradients(grad: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool) -> Any:
    if cos.requires_grad or sin.requires_grad:
        raise UnsupportedFeatureError("rope has no gradient for 'cos' and 'sin'", "Detach them.")
    if not is_transposed:
        return _rope_backward(grad, cos, sin), None, None
    # The gradient of a transposed view is laid out as that view, so that undoing the view copies nothing.
    swapped = [each[(None,) * (grad.ndim - each.ndim)].transpose(-2, -3) for each in (grad, cos, sin)]
    return _rope_backward(*swapped).transpose(-2, -3), None, None


@operator(lambda x, cos, sin, is_transposed: entry_of(kernels.rope)(x, cos, sin), _rope_gradients)
def _rope(x: Tensor, cos: Tensor, sin: Tensor, is_transposed: bool) -> Tensor:
    return row_major_like(x)


@checked
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if x.ndim >= 3 and x.stride(-3) < x.stride(-2):
        return _rope(x, cos, sin, True)
    return _rope(x, cos, sin, False)
