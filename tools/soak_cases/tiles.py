"""Draws cases of the tile examples. Each function is named after its script."""

import runpy
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import torch

import cudalang as cl
from soak_cases import Case, normal, size

EXAMPLES = Path(__file__).parents[2] / "examples" / "tiles"


@cache
def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def tile_matmul(random: Random) -> Case:
    kernel, (m, n, k) = example("matmul")["matmul"], (size(random, 4096, 8) for _ in range(3))
    a, b = normal(m, k, dtype=torch.bfloat16), normal(k, n, dtype=torch.bfloat16)
    cluster = random.choice([None, 2]) if cl.get_compute_capability() >= (9, 0) else None
    blocks = cl.device_properties().multiprocessor_count // 2 * 2

    def launch(out: torch.Tensor) -> None:
        cl.launch(None, blocks, None, kernel, (a, b, out, 128, 3, cluster))

    return Case(f"{m} × {n} × {k}, {cluster=}", launch, (m, n), a.dtype)


def tile_attention(random: Random) -> Case:
    shape, causal = (size(random, 48), size(random, 2500), 64 * size(random, 2)), random.random() < 0.5
    q, k, v = normal(3, *shape, dtype=torch.float16)
    launch = example("attention")["launch"]
    return Case(f"{shape}, {causal=}", lambda out: launch(q, k, v, out, causal), shape, q.dtype)


def tile_attention_backward(random: Random) -> Case:
    """Only dK and dV are compared: dQ is summed in no fixed order."""
    shape = size(random, 24), size(random, 2000, 4), 64 * size(random, 2)
    q, k, v, result, d_out = normal(5, *shape, dtype=torch.bfloat16)
    lse, gradients = torch.full(shape[:2], 8.0), example("attention_backward")["gradients"]

    def launch(out: torch.Tensor) -> None:
        torch.stack(gradients(q, k, v, result, lse, d_out)[1:], out=out)

    return Case(str(shape), launch, (2, *shape), q.dtype)


def tile_scaled_gemm(random: Random) -> Case:
    m, n, k = size(random, 4096), size(random, 4096, 8), size(random, 4096, 128)
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    a_scales = random.choice([torch.rand(m, k // 128), torch.rand(k // 128, m).T])
    operands = a, b, a_scales, torch.rand(k // 128, cl.cdiv(n, 128))
    kernel, blocks = example("scaled_gemm")["scaled_gemm"], cl.device_properties().multiprocessor_count
    return Case(
        f"{m} × {n} × {k}",
        lambda out: cl.launch(None, blocks, None, kernel, (*operands, out)),
        (m, n),
        torch.bfloat16,
    )


def tile_expert_gemm(random: Random) -> Case:
    tiles, n, k = size(random, 40), size(random, 3000, 8), size(random, 3000, 8)
    rows, experts = torch.randint(-50, 1000, (128 * tiles,)).int(), torch.randint(4, (tiles,)).int()
    operands = normal(1000, k, dtype=torch.bfloat16), rows, experts, normal(4, k, n, dtype=torch.bfloat16)
    kernel, blocks = example("expert_gemm")["expert_gemm"], cl.device_properties().multiprocessor_count

    def launch(out: torch.Tensor) -> None:
        cl.launch(None, blocks, None, kernel, (*operands, out, 256))

    return Case(f"{len(rows)} × {n} × {k}", launch, (len(rows), n), torch.bfloat16)


def tile_paged_decode(random: Random) -> Case:
    batch, heads, pages = size(random, 32), size(random, 8), size(random, 200)
    q = normal(batch, heads, size(random, 8), 128, dtype=torch.bfloat16)
    keys, values = normal(2, 999, 16, heads, 128, dtype=q.dtype)
    table, lengths = torch.randint(999, (batch, pages)).int(), torch.randint(1, 16 * pages, (batch,)).int()
    attend = example("paged_decode")["paged_attention"]
    description = f"{tuple(q.shape)}, {pages} pages"
    return Case(description, lambda out: out.copy_(attend(q, keys, values, table, lengths)), q.shape, q.dtype)


def tile_blocksparse_copy(random: Random) -> Case:
    source = example("blocksparse_copy")
    entries, side, blocks = source["ENTRIES"], source["TILE"], size(random, 300)
    x = normal(entries * side, blocks * side, dtype=torch.float16)
    table = torch.rand(blocks, entries).argsort().int() * side
    table[torch.rand(table.shape) < 0.4] = -1
    options = random.choice(["tma", "cp_async"]), random.random() < 0.5

    def launch(out: torch.Tensor) -> None:
        cl.launch(None, blocks, None, source["blocksparse_copy"], (x, table, out, *options))

    return Case(f"{tuple(x.shape)}, {options}", launch, x.shape, x.dtype)


def tile_linear_attention(random: Random) -> Case:
    shape = heads, length, dim = size(random, 100), size(random, 2000, 4), 64 * size(random, 2)
    operands = *normal(3, *shape, dtype=torch.bfloat16) / 4, -torch.rand(heads, length) / 8
    kernel, blocks = example("linear_attention")["linear_attention"], (dim // 64, heads)
    return Case(
        str(shape),
        lambda out: cl.launch(None, blocks, None, kernel, (*operands, out, dim)),
        shape,
        torch.bfloat16,
    )


def tile_topk_routing(random: Random) -> Case:
    tokens, experts = size(random, 30000), 128 * size(random, 2)
    logits, kernel = normal(tokens, experts, dtype=torch.bfloat16), example("topk_routing")["route"]

    def launch(out: torch.Tensor) -> None:
        cl.launch(
            None, cl.cdiv(tokens, 32), None, kernel, (logits, out[0].view(torch.float32), out[1], experts, 8)
        )

    return Case(f"{tokens} × {experts}", launch, (2, tokens, 8), torch.int32)


def tile_layer_norm_backward(random: Random) -> Case:
    """Only dX is compared: the other gradients are summed in no fixed order."""
    shape = rows, width = size(random, 20000, 4), 1000
    operands = *normal(2, *shape, dtype=torch.bfloat16), torch.rand(width), *torch.rand(2, rows)
    sums, kernel = torch.zeros(2, width), example("layer_norm_backward")["layer_norm_backward"]
    return Case(
        str(shape),
        lambda out: cl.launch(None, 500, None, kernel, (*operands, out, *sums, width)),
        shape,
        torch.bfloat16,
    )


def tile_int4_gemm(random: Random) -> Case:
    """Two blocks add to each element of zeros, which gives the same sum in either order."""
    tokens, groups, outputs = size(random, 16), size(random, 64), size(random, 8192, 8)
    packed = torch.randint(-(2**31), 2**31, (groups, outputs, 16)).int()
    operands = (
        normal(tokens, 128 * groups, dtype=torch.bfloat16),
        packed,
        normal(groups, outputs, dtype=torch.bfloat16),
    )

    def launch(out: torch.Tensor) -> None:
        cl.launch(
            None,
            (cl.cdiv(outputs, 128), 2),
            None,
            example("int4_gemm")["int4_gemm"],
            (*operands, out.zero_()),
        )

    return Case(f"{tokens} × {outputs} × {128 * groups}", launch, (tokens, outputs), torch.float32)


CASES = {name: draw for name, draw in globals().items() if name.startswith("tile_")}
