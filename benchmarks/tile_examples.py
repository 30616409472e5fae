"""Times the tile examples beside cuBLAS, an autotuned Triton matmul and torch's flash attention.

Needs a Hopper GPU, torch and Triton: python benchmarks/tile_examples.py
"""

import runpy
from pathlib import Path

import torch
import triton
import triton.language as tl
from timing import relative_error, time_interleaved
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cudalang as cl

EXAMPLES = Path(__file__).parent.parent / "examples"
SIZE = 4096
TRITON_CONFIGURATIONS = [
    triton.Config({"rows": rows, "columns": columns, "depth": 64}, num_stages=stages, num_warps=warps)
    for rows, columns, stages, warps in [
        (128, 256, 3, 8),
        (128, 256, 4, 8),
        (256, 128, 4, 8),
        (128, 128, 4, 4),
    ]
]


@triton.autotune(TRITON_CONFIGURATIONS, key=[])
@triton.jit
def triton_matmul(
    a, b, c, size: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr
):
    """For square matrices that the tiles divide, so it needs no masks; tiles go in bands of eight rows."""
    band, within = tl.program_id(0) // (8 * (size // columns)), tl.program_id(0) % (8 * (size // columns))
    i = (band * 8 + within % 8) * rows + tl.arange(0, rows)
    j = within // 8 * columns + tl.arange(0, columns)
    k = tl.arange(0, depth)
    left, right = a + i[:, None] * size + k[None, :], b + k[:, None] * size + j[None, :]
    sums = tl.zeros((rows, columns), tl.float32)
    for _ in range(size // depth):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left, right = left + depth, right + depth * size
    tl.store(c + i[:, None] * size + j[None, :], sums.to(tl.bfloat16))


def report(title, operations, variants, out, reference):
    for name, work in variants.items():
        out.fill_(torch.nan)
        result = work()
        error = relative_error(result if torch.is_tensor(result) else out, reference)
        assert error < 5e-3, f"{name} is off by {error}"
    print(title)
    for name, seconds in time_interleaved(variants).items():
        print(f"  {name:<28}{operations / seconds / 1e12:>6.0f} TFLOP/s")


def compare_matmul():
    matmul = runpy.run_path(str(EXAMPLES / "tile_matmul.py"))["matmul"]
    a, b, c = torch.randn(3, SIZE, SIZE, dtype=torch.bfloat16)
    blocks = cl.device_properties().multiprocessor_count // 2 * 2
    variants = {
        "tiles, cluster of 2": lambda: cl.launch(None, blocks, None, matmul, (a, b, c, 256, 4, 2)),
        "tiles": lambda: cl.launch(None, blocks, None, matmul, (a, b, c, 256, 4, None)),
        "cuBLAS": lambda: torch.matmul(a, b, out=c),
        "Triton": lambda: triton_matmul[lambda meta: (SIZE**2 // meta["rows"] // meta["columns"],)](
            a, b, c, SIZE
        ),
    }
    report(f"matmul, {SIZE}³ bfloat16", 2 * SIZE**3, variants, c, a.float() @ b.float())


def compare_attention(dim):
    attention = runpy.run_path(str(EXAMPLES / "tile_attention.py"))["attention"]
    batch, heads, length = 4, 16, 4096
    q, k, v, out = torch.randn(4, batch, heads, length, dim, dtype=torch.bfloat16)
    reference = torch.stack(
        [
            (x.float() @ y.float().mT / dim**0.5).softmax(-1) @ z.float()
            for x, y, z in zip(q, k, v, strict=True)
        ]
    )
    variants = {
        "tiles": lambda: cl.launch(None, (length // 128, heads, batch), None, attention, (q, k, v, out, dim)),
        "torch, flash back end": lambda: scaled_dot_product_attention(q, k, v),
    }
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        report(f"attention, {tuple(q.shape)} bfloat16", 4 * q.numel() * length, variants, out, reference)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(cl.device_properties().name)
    compare_matmul()
    compare_attention(128)
    compare_attention(64)
