"""The operators of softmax and the norms."""

from __future__ import annotations

from torch import Tensor

from cudalang import kernels
from cudalang.kernels.operators.defining import checked, operator, row_major_like
from cudalang.kernels.routing import entry_of
from cudalang.kernels.rows import host


@operator(host.softmax_gradient)
def _softmax_backward(incoming: Tensor, result: Tensor, dim: int) -> Tensor:
    return row_major_like(result)


@operator(entry_of(kernels.softmax), lambda grad, output, dim: _softmax_backward(grad, output, dim))
def _softmax(x: Tensor, dim: int) -> Tensor:
    return row_major_like(x)


@operator(lambda *inputs: list(host.norm_gradients(*inputs)))
def _norm_backward(
    incoming: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    by_weight: bool,
) -> list[Tensor]:
    return [row_major_like(each) for each in (x, weight if by_weight else None, bias) if each is not None]


def _norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool
) -> list[Tensor | None]:
    by_weight, by_bias = (each is not None and each.requires_grad for each in (weight, bias))
    results = iter(_norm_backward(grad, x, weight, bias if by_bias else None, eps, centred, by_weight))
    return [next(results) if is_wanted else None for is_wanted in (True, by_weight, by_bias)]


@operator(
    entry_of(kernels.rms_norm),
    lambda grad, x, weight, eps: _norm_gradients(grad, x, weight, None, eps, False)[:2],
)
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return row_major_like(x)


@operator(
    entry_of(kernels.layer_norm),
    lambda grad, x, weight, bias, eps: _norm_gradients(grad, x, weight, bias, eps, True),
)
def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return row_major_like(x)


@checked
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return _softmax(x, dim)


@checked
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return _rms_norm(x, weight, eps)


@checked
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return _layer_norm(x, weight, bias, eps)
