"""The operators that multiply matrices."""

from __future__ import annotations

from torch import Tensor

from cudalang import kernels
from cudalang.kernels.operators.defining import autocast, operator
from cudalang.kernels.routing import entry_of


def _matmul_gradients(a: Tensor, b: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    return _matmul(grad, b.mT) if a.requires_grad else None, _matmul(a.mT, grad) if b.requires_grad else None


@operator(entry_of(kernels.matmul), _matmul_gradients)
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(*autocast(a, b))
