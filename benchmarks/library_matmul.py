"""`kernels.matmul` beside cuBLAS, for library.py."""

from collections.abc import Iterator

import torch
from timing import relative_error, time_interleaved

from cudalang import kernels

SQUARES = [(2048,) * 3, (4096,) * 3, (8192,) * 3]
# M × N × K of transformer layers. Their weights are stored as torch.nn.Linear stores them.
LAYERS = [
    (1024, 4096, 4096),
    (2048, 11008, 4096),
    (4096, 4096, 11008),
    (8192, 6144, 4096),
    (8192, 14336, 4096),
    (16384, 4096, 1024),
]


def measure() -> Iterator[tuple[str, str, float, str, float]]:
    for m, n, k in SQUARES + LAYERS:
        a, out = (torch.randn(m, size, dtype=torch.bfloat16, device="cuda") for size in (k, n))
        b = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
        b = b.T if (m, n, k) in LAYERS else b
        error = relative_error(kernels.matmul(a, b), a.float() @ b.float())
        assert error < 2.5e-3, f"{m} × {n} × {k} is off by {error}"
        variants = {
            "ours": lambda a=a, b=b, out=out: kernels.matmul(a, b, out=out),
            "cuBLAS": lambda a=a, b=b, out=out: torch.matmul(a, b, out=out),
        }
        ours, theirs = (2 * m * n * k / seconds / 1e12 for seconds in time_interleaved(variants).values())
        yield f"{m} × {n} × {k}", "TFLOP/s", ours, "cuBLAS", theirs
