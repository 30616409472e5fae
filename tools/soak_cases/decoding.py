"""Draws cases of attention for few queries, and of a Llama's decoding."""

import sys
from pathlib import Path
from random import Random

import torch

import cudalang as cl
from cudalang import kernels
from soak_cases import Case, normal, size
from soak_cases.library import attention_of


def _sizes(random: Random) -> tuple[int, int, int, int]:
    """The batch, the heads, the key heads and dim."""
    key_heads, batch = size(random, 8), size(random, random.choice([3, 40]))
    return batch, key_heads * size(random, 8), key_heads, random.choice([40, 64, 128, 128, 256])


def few_queries(random: Random) -> Case:
    batch, heads, key_heads, dim = _sizes(random)
    q = normal(batch, random.choice([1, 1, size(random, 8)]), heads, dim, dtype=torch.bfloat16)
    return attention_of(
        q, *normal(2, batch, size(random, 60_000 // batch), key_heads, dim, dtype=q.dtype), False
    )


def paged(random: Random) -> Case:
    (batch, heads, key_heads, dim), page = _sizes(random), random.choice([16, 16, 23, 256])
    most = cl.cdiv(size(random, 60_000 // batch), page)
    q, pages = (
        normal(*shape, dim, dtype=torch.float16)
        for shape in ((batch, heads), (2, batch * most, page, key_heads))
    )
    table, lengths = torch.randperm(batch * most).view(batch, most), torch.randint(most * page + 1, (batch,))
    operands = q, *pages, table.int(), lengths.int()
    description = f"q {tuple(q.shape)}, pages {tuple(pages.shape)}, lengths {lengths.tolist()}"
    return Case(description, lambda out: kernels.paged_attention(*operands, out=out), q.shape, q.dtype)


def llama_step(random: Random, kernels: str) -> Case:
    import transformers

    sys.path.append(str(Path(__file__).parents[2] / "examples/llama"))
    import generate

    sizes = {
        "vocab_size": size(random, 30_000),
        "intermediate_size": size(random, 5000),
        "num_hidden_layers": 3,
    }
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "hidden_size": random.choice([1024, 2048])}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    model, step = generate.convert(llama, positions := size(random, 700)), generate.STEPS[kernels]
    for _ in generate.decode(model, [0], step):
        pass

    def launch(out: torch.Tensor) -> None:
        model.arrivals.zero_()
        step(model, positions - 1, None)
        out.copy_(model.logits)

    return Case(f"{model.shape}, {positions} positions", launch, model.logits.shape, torch.float32)
