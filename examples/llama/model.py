"""A Llama with Hugging Face's names for its weights. Its layers are cudalang's, or torch's."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int

    @property
    def dim(self):
        return self.width // self.heads


SHAPES = {
    "tiny": Shape(vocabulary=96, width=64, hidden=128, layers=2, heads=2, key_heads=1),
    "1b": Shape(vocabulary=128_256, width=2048, hidden=8192, layers=16, heads=32, key_heads=8),
}


class Torch:
    """The functions of `cudalang.kernels` that the model uses, in plain torch."""

    linear = staticmethod(functional.linear)

    @staticmethod
    def rms_norm(x, weight, eps):
        return functional.rms_norm(x, weight.shape, weight, eps)

    @staticmethod
    def rope(x, cos, sin):
        first, second = x.chunk(2, -1)
        return (x * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)

    @staticmethod
    def attention(q, k, v, causal):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    @staticmethod
    def swiglu(gate, up):
        return functional.silu(gate) * up

    @staticmethod
    def cross_entropy(logits, targets):
        return functional.cross_entropy(logits.float(), targets)


class Linear(nn.Linear):
    def __init__(self, ops, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.function = ops.linear

    def forward(self, x):
        return self.function(x, self.weight)


class Norm(nn.RMSNorm):
    def __init__(self, ops, width):
        super().__init__(width, eps=1e-5)
        self.function = ops.rms_norm

    def forward(self, x):
        return self.function(x, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, ops, shape):
        super().__init__()
        self.rope, self.attention, self.dim = ops.rope, ops.attention, shape.dim
        self.q_proj, self.o_proj = (Linear(ops, shape.width, shape.width) for _ in range(2))
        self.k_proj, self.v_proj = (Linear(ops, shape.width, shape.key_heads * shape.dim) for _ in range(2))

    def forward(self, x, cos, sin):
        q, k, v = (f(x).unflatten(-1, (-1, self.dim)) for f in (self.q_proj, self.k_proj, self.v_proj))
        q, k, v = (each.transpose(1, 2) for each in (self.rope(q, cos, sin), self.rope(k, cos, sin), v))
        return self.o_proj(self.attention(q, k, v, causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, ops, shape):
        super().__init__()
        self.gate_proj, self.up_proj = (Linear(ops, shape.width, shape.hidden) for _ in range(2))
        self.down_proj, self.swiglu = Linear(ops, shape.hidden, shape.width), ops.swiglu

    def forward(self, x):
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))


class Layer(nn.Module):
    def __init__(self, ops, shape):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = (Norm(ops, shape.width) for _ in range(2))
        self.self_attn, self.mlp = Attention(ops, shape), Mlp(ops, shape)

    def forward(self, x, cos, sin):
        x = x + self.self_attn(self.input_layernorm(x), cos, sin)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """`ops` is `cudalang.kernels` or `Torch`. The embedding is also the last layer's weight."""

    def __init__(self, ops, shape):
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(shape.vocabulary, shape.width), Norm(ops, shape.width)
        self.layers = nn.ModuleList(Layer(ops, shape) for _ in range(shape.layers))
        self.linear, self.cross_entropy, self.dim = ops.linear, ops.cross_entropy, shape.dim
        nn.init.normal_(self.embed_tokens.weight, std=0.02)

    def forward(self, tokens, targets):
        """The mean loss, for (batch, length) tokens and those that follow them."""
        places, pairs = (torch.arange(n, device=tokens.device) for n in (tokens.shape[1], self.dim // 2))
        angles = (places[:, None, None] * 500_000.0 ** (-2 * pairs / self.dim)).repeat(1, 1, 2)
        x, cos, sin = self.embed_tokens(tokens), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.loss(x, targets)

    def logits(self, x):
        return self.linear(self.norm(x), self.embed_tokens.weight)

    def loss(self, x, targets):
        return self.cross_entropy(self.logits(x).flatten(0, 1), targets.flatten())

    def compile_parts(self):
        """The layers share one compilation, which takes far less time than one of the whole."""
        for layer in self.layers:
            layer.compile(fullgraph=True)
        # Uncompiled, cudalang's loss writes its gradient over the logits, the largest array of all.
        head = "loss" if self.cross_entropy is Torch.cross_entropy else "linear"
        setattr(self, head, torch.compile(getattr(self, head), fullgraph=True))
