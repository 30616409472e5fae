"""The block-scaled fp8 product beside torch's with one scale for each operand, which does less work."""

import torch
from tile_examples import assert_near, example

import cudalang as cl


def case(m, n, k, is_row_major=False):
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
    a_scales, b_scales = (
        torch.rand(k // 128, m, device="cuda").T,
        torch.rand(k // 128, n // 128, device="cuda"),
    )
    a_scales = a_scales.contiguous() if is_row_major else a_scales
    c, one = torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), torch.ones((), device="cuda")
    kernel, blocks = example("scaled_gemm")["scaled_gemm"], cl.device_properties().multiprocessor_count

    def ours():
        cl.launch(None, blocks, None, kernel, (a, b, a_scales, b_scales, c))
        return c

    def check():
        left = a.float() * a_scales.repeat_interleave(128, 1)
        assert_near(
            ours(), left @ (b.float().T * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1))
        )

    peers = {"`torch._scaled_mm`": lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=c.dtype)}
    return f"{m} × {n} × {k}{', row-major scales' * is_row_major}", ours, peers, check


def cases():
    yield case(4096, 7168, 4096)
    yield case(8192, 8192, 8192)
    yield case(4096, 7168, 4096, is_row_major=True)
