"""The bandwidth of softmax and RMS normalisation, beside a device-to-device copy of the same tensor."""

from collections.abc import Iterator
from functools import partial

import torch
from timing import relative_error, time_interleaved

from cudalang.kernels import rms_norm, softmax

TENSOR_BYTES = 1 << 29  # ten times an H100's L2 cache
WIDTHS = (1024, 3000, 4096, 16_384, 32_768, 50_257, 131_072)
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
EPS = 1e-6


def _measure_shape(name: str, dtype: torch.dtype, width: int) -> Iterator[tuple[str, str, float, str, float]]:
    x = torch.randn(TENSOR_BYTES // dtype.itemsize // width, width, dtype=dtype, device="cuda")
    weight, out = torch.randn_like(x[0]), torch.empty_like(x)
    ours = {"softmax": partial(softmax, x, out=out), "rms_norm": partial(rms_norm, x, weight, EPS, out=out)}
    exact = x.double()
    expected = {
        "softmax": exact.softmax(-1),
        "rms_norm": exact * (exact.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight,
    }
    for function, work in ours.items():
        error = relative_error(work(), expected[function])
        rounding = relative_error(expected[function].to(dtype), expected[function])  # no result can do better
        assert error < rounding + 1e-6, f"{function} {name} {width} is off by {error}"
    seconds = time_interleaved({"copy": partial(out.copy_, x), **ours}, rounds=7, eager=["copy"])
    rates = {variant: 2 * x.nbytes / time / 1e9 for variant, time in seconds.items()}
    for function in ours:
        yield f"{function} {name} {width}", "GB/s", rates[function], "copy", rates["copy"]


def measure() -> Iterator[tuple[str, str, float, str, float]]:
    for name, dtype in TYPES.items():
        for width in WIDTHS:
            yield from _measure_shape(name, dtype, width)
