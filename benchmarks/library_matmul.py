"""The library's matrix products beside cuBLAS and torch's, for library.py."""

import itertools
import math
from functools import partial

import torch
from timing import relative_error
from torch.nn import functional

from cudalang import kernels
from cudalang.kernels.grouped.host import grouped_outer

FP8 = torch.float8_e4m3fn
TOLERANCE = 2.5e-3  # rounding to bfloat16 alone gives 1.7e-3


def draw(random, least, most, multiple):
    return multiple * round(math.exp(random.uniform(math.log(least), math.log(most))) / multiple)


def large_shape(random, multiple):
    return tuple(draw(random, 2048, 12288, multiple) for _ in range(3))


def normal(*shape, dtype=torch.bfloat16, order="N"):
    """Matrices that are row-major, or column-major if `order` is T."""
    if order == "T":
        return normal(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT
    return torch.randn(shape, device="cuda").to(dtype)


def case(name, ours, peers, reference):
    def check():
        error = relative_error(ours(), reference())
        assert error < TOLERANCE, f"{name} is off by {error}"

    return name, ours, peers, check


def in_float32(function, *operands):
    return lambda: function(*(each.float() for each in operands))


def large(random):
    for orders in ["NN", "NT", "TN", "TT"] * 8:
        yield product(*large_shape(random, 64), orders)


def product(m, n, k, orders):
    a, b = normal(m, k, order=orders[0]), normal(k, n, order=orders[1])
    ours, peers = partial(kernels.matmul, a, b), {"cuBLAS": partial(torch.matmul, a, b)}
    return case(f"{m} × {n} × {k}, {orders}", ours, peers, in_float32(torch.matmul, a, b))


def few_rows(random):
    for orders in ["NT", "NT", "NT", "NN"] * 8:
        yield product(
            draw(random, 1, 512, 1), draw(random, 1024, 28672, 128), draw(random, 1024, 16384, 128), orders
        )


def deep(random):
    for orders in ["NN", "NT", "TN", "TT"] * 6:
        yield product(
            draw(random, 16, 768, 8), draw(random, 16, 768, 8), draw(random, 4096, 65536, 64), orders
        )


def with_a_bias(random):
    for m, n, k in [large_shape(random, 64) for _ in range(6)]:
        operands = normal(m, k), normal(n, k), normal(n)
        ours, peers = partial(kernels.linear, *operands), {"cuBLAS": partial(functional.linear, *operands)}
        yield case(f"{m} × {n} × {k}", ours, peers, in_float32(functional.linear, *operands))


def batched(random):
    for orders in ["NN", "NT", "TN"] * 4:
        count, (m, n, k) = draw(random, 8, 64, 1), [draw(random, 128, 2048, 64) for _ in range(3)]
        a, b = normal(count, m, k, order=orders[0]), normal(count, k, n, order=orders[1])
        ours, peers = partial(kernels.matmul, a, b), {"`torch.bmm`": partial(torch.bmm, a, b)}
        yield case(f"{count} of {m} × {n} × {k}, {orders}", ours, peers, in_float32(torch.bmm, a, b))


def fp8_operands(random):
    """The peer has one scale for each operand. By default it also promotes its sums to float32."""
    (m, n, k), one = large_shape(random, 128), torch.ones((), device="cuda")
    a, b = normal(m, k, dtype=FP8), normal(k, n, dtype=FP8, order="T")
    peer = partial(torch._scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
    return f"{m} × {n} × {k}", a, b, {"`torch._scaled_mm`": peer}


def fp8(random):
    for _ in range(10):
        name, a, b, peers = fp8_operands(random)
        yield case(name, partial(kernels.matmul, a, b), peers, in_float32(torch.matmul, a, b))


def scaled_product(a, b, a_scales, b_scales):
    by_element = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a * a_scales.repeat_interleave(128, 1)) @ (b * by_element)


def scaled(random):
    for order in "NT" * 6:
        name, a, b, peers = fp8_operands(random)
        a_scales = normal(len(a), len(b) // 128, dtype=torch.float32, order=order)
        operands = a, b, a_scales, normal(len(b) // 128, b.shape[1] // 128, dtype=torch.float32)
        ours, reference = partial(kernels.scaled_matmul, *operands), in_float32(scaled_product, *operands)
        yield case(f"{name}, {'row' if order == 'N' else 'column'}-major scales", ours, peers, reference)


def uneven_groups(random, multiple):
    """The largest group has up to ten times the rows of the smallest."""
    count, total = random.choice([8, 16, 32, 64]), draw(random, 8192, 32768, 1)
    shares = [10 ** random.random() for _ in range(count)]
    sizes = [multiple * math.ceil(total * share / sum(shares) / multiple) for share in shares]
    ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device="cuda")
    n, k = (draw(random, 1024, 4096, 128) for _ in range(2))
    return f"{sum(sizes)} × {n} × {k}, {count} groups", sizes, ends, n, k


def grouped_product(sizes, a, b):
    return torch.cat([part @ matrix for part, matrix in zip(a.split(sizes), b, strict=True)])


def grouped(random):
    for order in "NT" * 6:
        name, sizes, ends, n, k = uneven_groups(random, 1)
        a, b = normal(sum(sizes), k), normal(len(sizes), k, n, order=order)
        peers = {"`torch._grouped_mm`": partial(torch._grouped_mm, a, b, offs=ends)}
        reference = in_float32(partial(grouped_product, sizes), a, b)
        yield case(f"{name}, N{order}", partial(kernels.grouped_matmul, a, b, ends), peers, reference)


def outer_products(sizes, a, b):
    return torch.stack([x.T @ y for x, y in zip(a.split(sizes), b.split(sizes), strict=True)])


def grouped_along_k(random):
    for _ in range(6):
        name, sizes, ends, n, k = uneven_groups(random, 16)  # torch needs aligned groups along K
        a, grad = normal(sum(sizes), k), normal(sum(sizes), n)
        peers = {"`torch._grouped_mm`": partial(torch._grouped_mm, a.T, grad, offs=ends)}
        reference = in_float32(partial(outer_products, sizes), a, grad)
        yield case(name, partial(grouped_outer, a, grad, ends), peers, reference)


GROUPS = {
    "`matmul`, bfloat16": large,
    "`matmul`, few rows": few_rows,
    "`matmul`, long K": deep,
    "`matmul`, batched": batched,
    "`matmul`, fp8": fp8,
    "`linear`, with a bias": with_a_bias,
    "`scaled_matmul`": scaled,
    "`grouped_matmul`": grouped,
    "`grouped_matmul`, gradient of `b`": grouped_along_k,
}
