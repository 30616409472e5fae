"""A step of examples/llama/generate.py, beside torch.compile in a CUDA graph, and beside a copy."""

import sys
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from timing import relative_error
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

sys.path.append(str(Path(__file__).parents[1] / "examples/llama"))
import generate

POSITION = 511  # of the step that is timed
SHAPES = {"Llama 3.2 1B": (2048, 8192, 16), "Llama 3.1 8B": (4096, 14336, 32)}


@cache
def models(name):
    """With random weights. Ours has run up to POSITION."""
    sizes = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), SHAPES[name], strict=True))
    config = transformers.LlamaConfig(
        vocab_size=128_256, num_attention_heads=32, num_key_value_heads=8, **sizes
    )
    with torch.device("cuda"):
        llama = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(
            False
        )
    model = generate.convert(llama, POSITION + 1)
    for _ in generate.decode(model, torch.randint(128_256, (POSITION + 1,)).tolist(), generate.STEPS["one"]):
        pass
    return llama, model


def our_step(model, kernels):
    if kernels == "one":
        model.arrivals.zero_()
    generate.STEPS[kernels](model, POSITION, None)
    return model.logits


@torch.compile(fullgraph=True, dynamic=False)
def torch_layer(layer, x, cos, sin, keys, values):
    attention, normed = layer.self_attn, layer.input_layernorm(x)
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (each(normed).view(1, -1, 1, attention.head_dim) for each in projections)
    (q, keys[:, :, -1:]), values[:, :, -1:] = apply_rotary_pos_emb(q, k, cos, sin), v
    x = x + attention.o_proj(
        functional.scaled_dot_product_attention(q, keys, values, enable_gqa=True).view(x.shape)
    )
    return x + layer.mlp(layer.post_attention_layernorm(x))


@cache
def torch_step(name):
    """It reads just the keys that there are, with no mask, which a graph for every step could not do."""
    llama, model = models(name)
    token, norm = (~model.best[None, POSITION : POSITION + 1]).int(), torch.compile(llama.model.norm)
    caches = [[each[None].clone() for each in layer] for layer in model.cache]
    dim = model.shape.dim  # ours keeps the two columns that rope turns together side by side
    for pair in caches:
        pair[0] = pair[0].unflatten(-1, (dim // 2, 2)).mT.flatten(-2)
    turns = llama.model.rotary_emb(caches[0][0], torch.full_like(token, POSITION))

    def step():
        x = llama.model.embed_tokens(token)
        for layer, pair in zip(llama.model.layers, caches, strict=True):
            x = torch_layer(layer, x, *turns, *pair)
        logits = llama.lm_head(norm(x)).flatten()
        return logits, logits.argmax()

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits, _ = step()

    def replay(step=step):  # which keeps the graph's inputs alive
        graph.replay()
        return logits

    return replay


def beside_torch(name, kernels):
    ours, theirs = partial(our_step, models(name)[1], kernels), torch_step(name)

    def check():
        assert relative_error(ours(), theirs()) < 0.1  # torch rounds every activation to bfloat16

    return name, ours, {"`torch.compile`": theirs}, check


def beside_a_copy(name, kernels):
    model = models(name)[1]
    weights = sum(getattr(model, each).nbytes for each in ("qkv", "output", "gate_up", "down", "head"))
    source, target = torch.empty(2, weights // 2, dtype=torch.uint8, device="cuda")
    name, ours, _, check = beside_torch(name, kernels)
    return name, ours, {"a copy that moves the weights' bytes": partial(target.copy_, source)}, check


def cases(make, kernels, random):
    return (make(name, kernels) for name in SHAPES)


GROUPS = {
    "a token, in many kernels": partial(cases, beside_torch, "many"),
    "a token, in one kernel": partial(cases, beside_torch, "one"),
    "a token's bandwidth": partial(cases, beside_a_copy, "one"),
}
