"""The operators of `grouped_matmul`."""

from __future__ import annotations

from torch import Tensor

from cudalang import kernels
from cudalang.kernels.grouped.host import gathered_rows, grouped_outer, summed_rows
from cudalang.kernels.operators.defining import autocast, checked, operator, row_major_like
from cudalang.kernels.operators.matmul import is_column_major
from cudalang.kernels.routing import entry_of


@operator(grouped_outer)
def _grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])


@operator(gathered_rows)
def _gathered_rows(a: Tensor, rows: Tensor) -> Tensor:
    return a.new_empty(rows.shape[0], a.shape[1])


@operator(summed_rows)
def _summed_rows(parts: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    return row_major_like(like)


def _gradients(
    a: Tensor, b: Tensor, ends: Tensor, rows: Tensor | None, grad: Tensor
) -> tuple[Tensor | None, ...]:
    of_a = of_b = None
    if a.requires_grad:
        of_a = _grouped_matmul(grad, b.mT, ends, None)
        of_a = of_a if rows is None else _summed_rows(of_a, rows, a)
    if b.requires_grad:
        chosen = a if rows is None else _gathered_rows(a, rows)
        of_b = (
            _grouped_outer(grad, chosen, ends).mT
            if is_column_major(b)
            else _grouped_outer(chosen, grad, ends)
        )
    return of_a, of_b, None, None


def _run(a: Tensor, b: Tensor, ends: Tensor, rows: Tensor | None) -> Tensor:
    return entry_of(kernels.grouped_matmul)(a, b, ends, rows=rows)


@operator(_run, _gradients)
def _grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, rows: Tensor | None) -> Tensor:
    return a.new_empty((a if rows is None else rows).shape[0], b.shape[-1])


@checked
def grouped_matmul(a: Tensor, b: Tensor, ends: Tensor, *, rows: Tensor | None = None) -> Tensor:
    return _grouped_matmul(*autocast(a, b), ends, rows)
