"""The operators of `matmul` and `linear`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cudalang import kernels
from cudalang.errors import UnsupportedFeatureError
from cudalang.kernels.matmul.column_sums import column_sums
from cudalang.kernels.operators.defining import autocast, checked, operator
from cudalang.kernels.routing import entry_of

_RESULT_TYPES = {
    torch.int8: torch.int32,
    torch.float8_e4m3fn: torch.bfloat16,
    torch.float8_e5m2: torch.bfloat16,
}


def refuse_fp8_gradients(function: str, **factors: Tensor) -> None:
    for name, factor in factors.items():
        if factor.requires_grad and factor.itemsize == 1:
            raise UnsupportedFeatureError(
                f"{function} has no gradient for '{name}': autograd would round it to {factor.dtype}",
                "Detach it, or quantise inside a torch.autograd.Function whose inputs have 16 bits.",
            )


def is_column_major(matrices: Tensor) -> bool:
    """A gradient is laid out as its operand is, or autograd would copy it."""
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def _summed_product(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """Return `left @ right`, summed over the axes along which `like` is broadcast. Those become part of K."""
    rank = max(left.ndim, right.ndim)
    left, right, target = (each[(None,) * (rank - each.ndim)] for each in (left, right, like))
    summed = [at for at in range(rank - 2) if target.shape[at] == 1]
    kept = [at for at in range(rank - 2) if at not in summed]

    def along_k(matrices: Tensor) -> Tensor:
        return matrices.permute(*kept, *summed, -2, -1).flatten(len(kept), -2)

    left, right = along_k(left.mT), along_k(right)
    product = _matmul(right.mT, left).mT if is_column_major(like) else _matmul(left.mT, right)
    return product.reshape(like.shape)


def _matmul_gradients(a: Tensor, b: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    refuse_fp8_gradients("matmul", a=a, b=b)
    right, grad = (b[:, None], grad[..., None]) if b.ndim == 1 else (b, grad)
    left, grad = (a[None], grad[..., None, :]) if a.ndim == 1 else (a, grad)
    return (
        _summed_product(grad, right.mT, left).reshape(a.shape) if a.requires_grad else None,
        _summed_product(left.mT, grad, right).reshape(b.shape) if b.requires_grad else None,
    )


@operator(entry_of(kernels.matmul), _matmul_gradients)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    torch._check(
        a.ndim > 0 and b.ndim > 0 and a.shape[-1] == b.shape[-2:][0],
        lambda: f"matmul: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied",
    )
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    return a.new_empty(shape, dtype=_RESULT_TYPES.get(a.dtype, a.dtype))


@operator(column_sums)
def _column_sums(x: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(x.shape[1])


def _linear_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    def rows_of(tensor: Tensor) -> Tensor:
        return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])

    grad = rows_of(grad)
    # First, so that a compiled graph can free x before it allocates x's gradient.
    of_weight = _summed_product(grad.mT, rows_of(x), weight) if weight.requires_grad else None
    return (
        _matmul(grad, weight).view(x.shape) if x.requires_grad else None,
        of_weight,
        _column_sums(grad, bias) if bias is not None and bias.requires_grad else None,
    )


@operator(entry_of(kernels.linear), _linear_gradients)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    torch._check(
        x.ndim > 0 and weight.ndim == 2 and x.shape[-1] == weight.shape[1],
        lambda: f"linear: 'x' of shape {tuple(x.shape)} does not suit 'weight' of {tuple(weight.shape)}",
    )
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@checked
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(*autocast(a, b))


@checked
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear(*autocast(x, weight, bias))
