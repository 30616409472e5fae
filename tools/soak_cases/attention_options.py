"""Draws cases of attention's options, packed sequences, and the gradients."""

from random import Random
from typing import Any

import torch

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.attention.host import attention_gradients
from soak_cases import Case, normal, size


def capped(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    return 20 * cl.tanh(score / 20, approx=True)


def _draw(random: Random, is_packed: bool) -> tuple[list[torch.Tensor], torch.Tensor | None, dict[str, Any]]:
    dim, key_heads, tokens = random.choice([40, 64, 128, 192, 256]), size(random, 4), size(random, 2500)
    heads, starts = (key_heads * size(random, 3), key_heads, key_heads), None
    if is_packed:
        starts = torch.tensor([0, *sorted(random.choices(range(tokens), k=size(random, 20))), tokens]).int()
    shapes = [(2, count, tokens, dim) if starts is None else (tokens, count, dim) for count in heads]
    options = {
        "causal": random.random() < 0.5,
        "window": random.choice([None, (size(random, 700), size(random, 100))]),
        "score_mod": random.choice([None, None, capped]),
    }
    return [normal(*shape, dtype=torch.bfloat16) for shape in shapes], starts, options


def _attend(operands: list[torch.Tensor], starts: torch.Tensor | None, **options: Any) -> Any:
    if starts is None:
        return kernels.attention(*operands, **options)
    return kernels.packed_attention(*operands, starts, **options)


def with_options(random: Random, is_packed: bool = False) -> Case:
    operands, starts, options = _draw(random, is_packed)
    q = operands[0]
    return Case(
        f"{tuple(q.shape)}, {options}",
        lambda out: _attend(operands, starts, out=out, **options),
        q.shape,
        q.dtype,
    )


def gradients(random: Random) -> Case:
    return _gradients_of(*_draw(random, random.random() < 0.4), is_ordered=random.random() < 0.3)


def plain_gradients(random: Random) -> Case:
    """Those that Hopper has its own kernel for."""
    batch, key_heads, dim = size(random, 4), size(random, 8), random.choice([64, 128])
    queries, keys = random.choice([[size(random, 3000)] * 2, [size(random, 3000), size(random, 3000)]])
    shapes = (key_heads * size(random, 3), queries), (key_heads, keys), (key_heads, keys)
    options = {"causal": random.random() < 0.5, "window": None, "score_mod": None}
    return _gradients_of(
        [normal(batch, *each, dim, dtype=torch.bfloat16) for each in shapes], None, options, False
    )


def _gradients_of(
    operands: list[torch.Tensor], starts: torch.Tensor | None, options: dict[str, Any], is_ordered: bool
) -> Case:
    """Unless the order of its sums is fixed, the queries' gradient is not compared."""
    result, lse = _attend(operands, starts, return_lse=True, **options)
    inputs, compared = (*operands, result, torch.randn_like(result)), slice(0 if is_ordered else 1, None)
    scoring = options["causal"], None, options["window"], options["score_mod"], ()

    def launch(out: torch.Tensor) -> None:
        found = attention_gradients(inputs, (lse, None), starts, *scoring, is_ordered)
        torch.cat([each.flatten() for each in found[compared]], out=out)

    count = sum(each.numel() for each in operands[compared])
    return Case(f"{tuple(result.shape)}, {options}, {is_ordered=}", launch, (count,), result.dtype)
