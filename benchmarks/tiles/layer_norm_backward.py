"""A layer norm's gradients beside a Triton kernel with the same algorithm, and beside torch's."""

import torch
import triton
import triton.language as tl
from tile_examples import assert_near, example

import cudalang as cl

CONFIGURATIONS = [
    triton.Config({"height": height, "per_sm": per_sm, "stages": stages}, num_warps=warps)
    for height, warps, per_sm in [(1, 4, 8), (2, 4, 4), (4, 4, 4), (4, 8, 2), (8, 8, 2)]
    for stages in (1, 3)
]


@triton.autotune(CONFIGURATIONS, key=["rows", "width"])
@triton.jit
def triton_backward(
    dy,
    x,
    weight,
    mean,
    rstd,
    dx,
    dw,
    db,
    rows,
    width: tl.constexpr,
    padded: tl.constexpr,
    height: tl.constexpr,
    per_sm: tl.constexpr,
    stages: tl.constexpr,
):
    """The rows are a multiple of `height`. The width is a constant, so that masked accesses stay wide."""
    columns = tl.arange(0, padded)
    inside = columns < width
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    dw_sum, db_sum = tl.zeros((padded,), tl.float32), tl.zeros((padded,), tl.float32)
    for top in tl.range(tl.program_id(0) * height, rows, tl.num_programs(0) * height, num_stages=stages):
        own = top + tl.arange(0, height)[:, None]
        at, scale = own * width + columns[None, :], tl.load(rstd + own)
        gradient = tl.load(dy + at, inside[None, :], 0.0).to(tl.float32)
        normal = (tl.load(x + at, inside[None, :], 0.0).to(tl.float32) - tl.load(mean + own)) * scale
        dw_sum += tl.sum(gradient * normal, 0)
        db_sum += tl.sum(gradient, 0)
        gradient *= gain[None, :]
        slope = tl.sum(gradient * normal, 1, keep_dims=True) * (1 / width)
        shift = tl.sum(gradient, 1, keep_dims=True) * (1 / width)
        tl.store(
            dx + at, ((gradient - normal * slope - shift) * scale).to(dx.dtype.element_ty), inside[None, :]
        )
    tl.atomic_add(dw + columns, dw_sum, inside, sem="relaxed")
    tl.atomic_add(db + columns, db_sum, inside, sem="relaxed")


def torch_backward(dy, x, weight, bias):
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, bias, 0.0)
    arguments = dy, x, weight.shape, mean, rstd, weight, bias, [True] * 3
    return lambda: torch.ops.aten.native_layer_norm_backward(*arguments)


def case(rows, width):
    dy, x, dx = torch.randn(3, rows, width, dtype=torch.bfloat16, device="cuda")
    weight, bias = torch.randn(2, width, dtype=x.dtype, device="cuda")
    mean, rstd = x.float().mean(1), x.float().var(1, correction=0).rsqrt()
    sums, sms = torch.empty(2, width, device="cuda"), cl.device_properties().multiprocessor_count
    arrays, kernel = (
        (dy, x, weight, mean, rstd, dx, *sums),
        example("layer_norm_backward")["layer_norm_backward"],
    )

    def ours():
        sums.zero_()
        cl.launch(None, 2 * sms, None, kernel, (*arrays, width))

    def with_triton():
        sums.zero_()
        triton_backward[lambda meta: (meta["per_sm"] * sms,)](
            *arrays, rows, width, triton.next_power_of_2(width)
        )

    def check():
        expected = torch_backward(dy.float(), x.float(), weight.float(), bias.float())()
        with_triton()  # tuning adds to the sums many times
        for work in (ours, with_triton):
            dx.fill_(torch.nan)
            work()
            for result, reference in zip((dx, *sums), expected, strict=True):
                assert_near(result, reference)

    return (
        f"{rows} × {width}",
        ours,
        {"Triton": with_triton, "torch": torch_backward(dy, x, weight, bias)},
        check,
    )


def cases():
    yield case(16384, 1000)
    yield case(65536, 1000)
