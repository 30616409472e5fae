"""The experts' product beside an autotuned Triton kernel, and beside itself with nothing to gather."""

import torch
import triton
import triton.language as tl
from tile_examples import assert_near, example

import cudalang as cl

CONFIGURATIONS = [
    triton.Config({"columns": columns}, num_stages=stages, num_warps=warps)
    for columns, stages, warps in [(256, 3, 8), (256, 4, 8), (128, 3, 8), (128, 4, 4)]
]


@triton.autotune(CONFIGURATIONS, key=["n", "k"])
@triton.jit
def in_triton(tokens, rows, experts, weights, out, n: tl.constexpr, k: tl.constexpr, columns: tl.constexpr):
    band, within = tl.program_id(0) // (8 * (n // columns)), tl.program_id(0) % (8 * (n // columns))
    down = band * 8 + within % 8
    i, j, steps = (
        down * 128 + tl.arange(0, 128),
        within // 8 * columns + tl.arange(0, columns),
        tl.arange(0, 64),
    )
    chosen = tl.load(rows + i)
    left = tokens + chosen[:, None] * k + steps[None, :]
    right = weights + tl.load(experts + down) * (n * k) + steps[:, None] * n + j[None, :]
    sums = tl.zeros((128, columns), tl.float32)
    for _ in range(k // 64):
        sums = tl.dot(tl.load(left, chosen[:, None] >= 0, 0.0), tl.load(right), sums)
        left, right = left + 64, right + 64 * n
    tl.store(out + i[:, None] * n + j[None, :], sums.to(tl.bfloat16))


def case(count, n, k, expert_count):
    """Each token goes to two experts."""
    tokens, weights = (
        torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((count, k), (expert_count, k, n))
    )
    rows = (torch.randperm(2 * count, device="cuda") // 2).int()
    experts = torch.randint(expert_count, (len(rows) // 128,), device="cuda").sort().values.int()
    out, gathered, blocks = (
        tokens.new_empty(len(rows), n),
        tokens[rows],
        cl.device_properties().multiprocessor_count,
    )
    operands, plain = (tokens, rows, experts, weights, out), (gathered, None, experts, weights, out, 256)

    def ours():
        cl.launch(None, blocks, None, example("expert_gemm")["expert_gemm"], (*operands, 256))
        return out

    peers = {
        "Triton": lambda: in_triton[lambda meta: (len(experts) * n // meta["columns"],)](*operands, n, k),
        "no gather": lambda: cl.launch(None, blocks, None, example("expert_gemm")["expert_gemm"], plain),
    }

    def check():
        pairs = zip(gathered.split(128), experts.tolist(), strict=True)
        expected = torch.cat([part @ weights[expert] for part, expert in pairs])
        assert_near(ours(), expected)
        peers["Triton"]()
        assert_near(out, expected)

    return f"{len(rows)} × {n} × {k}, {expert_count} experts", ours, peers, check


def cases():
    yield case(8192, 4096, 4096, 8)
