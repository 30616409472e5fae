"""Draws cases of the library's matrix products."""

from random import Random
from typing import Any

import torch

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.grouped.host import grouped_outer, summed_rows
from cudalang.kernels.matmul.column_sums import column_sums
from cudalang.kernels.scaled.host import scale_gradients
from soak_cases import Case, normal, size

HALVES = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn


def sizes(random: Random, most: int) -> list[int]:
    return [size(random, most, random.choice([1, 16, 16, 16])) for _ in range(3)]


def in_either_order(random: Random, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    if random.random() < 0.5:
        return normal(*shape, dtype=dtype)
    return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


def described(*operands: torch.Tensor) -> str:
    return f"{operands[0].dtype}, " + ", ".join(f"{tuple(x.shape)} by {x.stride()}" for x in operands)


def add_bias(value: Any, row: Any, column: Any, bias: Any) -> Any:
    return value + bias[column]


def matmul(random: Random, dtypes: tuple[torch.dtype, ...] = HALVES) -> Case:
    (m, n, k), dtype = sizes(random, 4500), random.choice(dtypes)
    a, b = normal(m, k, dtype=dtype), in_either_order(random, k, n, dtype=dtype)
    options = random.choice([{}, {"epilogue": add_bias, "epilogue_args": (torch.randn(n),)}])
    description = described(a, b) + ", with a bias" * bool(options)
    return Case(description, lambda out: kernels.matmul(a, b, out=out, **options), (m, n), torch.bfloat16)


def split(random: Random, most: tuple[int, int, int]) -> Case:
    m, n, k = round(most[0] ** random.random()), size(random, most[1]), size(random, most[2], 8)
    a, b = normal(m, k, dtype=torch.bfloat16), in_either_order(random, k, n, dtype=torch.bfloat16)
    return Case(described(a, b), lambda out: kernels.matmul(a, b, out=out), (m, n), a.dtype)


def batched(random: Random) -> Case:
    (m, n, k), dtype = sizes(random, 900), random.choice([*HALVES, torch.int8])
    outer, inner = size(random, 5), size(random, 5)
    a = in_either_order(random, outer, random.choice([1, inner]), m, k, dtype=dtype)
    b, result = (
        in_either_order(random, inner, k, n, dtype=dtype),
        torch.int32 if dtype is torch.int8 else dtype,
    )
    return Case(described(a, b), lambda out: kernels.matmul(a, b, out=out), (outer, inner, m, n), result)


def linear(random: Random) -> Case:
    (m, n, k), dtype = sizes(random, 2500), random.choice(HALVES)
    operands = [normal(*shape, dtype=dtype) for shape in ((2, m, k), (n, k), (n,))]
    return Case(described(*operands), lambda out: kernels.linear(*operands, out=out), (2, m, n), dtype)


def bias_gradient(random: Random) -> Case:
    grad = normal(*sizes(random, 4500)[:2], dtype=torch.bfloat16)
    return Case(described(grad), lambda out: out.copy_(column_sums(grad, out)), grad.shape[1:], torch.float32)


def scaled_operands(random: Random, most: int) -> list[torch.Tensor]:
    m, n, k = sizes(random, most)
    shapes = (m, cl.cdiv(k, 128)), (cl.cdiv(k, 128), cl.cdiv(n, 128))
    scales = [in_either_order(random, *shape, dtype=torch.float32) for shape in shapes]
    return [normal(m, k, dtype=FP8), normal(n, k, dtype=FP8).T, *scales]


def scaled(random: Random) -> Case:
    operands = a, b, _, _ = scaled_operands(random, 4500)
    shape = len(a), b.shape[1]
    return Case(
        described(*operands), lambda out: kernels.scaled_matmul(*operands, out=out), shape, torch.bfloat16
    )


def scaled_gradients(random: Random) -> Case:
    operands = a, b, a_scales, b_scales = scaled_operands(random, 2000)
    grad = normal(len(a), b.shape[1], dtype=torch.bfloat16)

    def launch(out: torch.Tensor) -> None:
        torch.cat([each.flatten() for each in scale_gradients(*operands, grad)], out=out)

    return Case(described(*operands), launch, (a_scales.numel() + b_scales.numel(),), torch.float32)


def uneven_ends(random: Random, rows: int) -> torch.Tensor:
    """Some groups are empty, and some rows follow the last."""
    ends = [random.randint(0, rows) for _ in range(size(random, 12))]
    return torch.tensor(sorted(ends + ends[:2]), dtype=torch.int32)


def grouped(random: Random) -> Case:
    (m, n, k), dtype = sizes(random, 3000), random.choice(HALVES)
    ends, rows = uneven_ends(random, m), random.choice([None, torch.randint(-1, m, (m,))])
    a, b = normal(m, k, dtype=dtype), in_either_order(random, len(ends), k, n, dtype=dtype)
    description = f"{described(a, b)}, ends {ends.tolist()}" + ", gathered" * (rows is not None)
    return Case(
        description, lambda out: kernels.grouped_matmul(a, b, ends, rows=rows, out=out), (m, n), dtype
    )


def grouped_gradients(random: Random) -> Case:
    (_, n, k), m, dtype = sizes(random, 1200), size(random, 8000), random.choice(HALVES)
    a, grad, ends = normal(m, k, dtype=dtype), normal(m, n, dtype=dtype), uneven_ends(random, m)
    rows = torch.randint(m, (m,)) // random.choice([1, 40])

    def launch(out: torch.Tensor) -> None:
        results = grouped_outer(a, grad, ends), summed_rows(a, rows, a)
        torch.cat([each.flatten() for each in results], out=out)

    return Case(f"{described(a, grad)}, ends {ends.tolist()}", launch, (len(ends) * k * n + m * k,), dtype)
