"""Real models of transformers give the same results with our attention as with their own."""

import copy

import pytest
import torch
import transformers

import cudalang as cl
from cudalang.kernels.transformers import register
from support import ON_GPU

pytestmark = pytest.mark.needs("sm_80")
DEVICE = "cuda" if ON_GPU else "cpu"
SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
LLAMA = transformers.LlamaConfig(**SIZES, **HEADS)
GEMMA = transformers.Gemma2Config(**SIZES, **HEADS, attn_logit_softcapping=0.2, sliding_window=4)
TOKENS = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0)).to(DEVICE)
UNPADDED = torch.arange(9, device=DEVICE) >= torch.tensor([[0], [3]], device=DEVICE)


def model_with(implementation, config, kind=transformers.AutoModelForCausalLM):
    register()
    torch.manual_seed(0)
    model = kind.from_config(copy.deepcopy(config), attn_implementation=implementation)
    return model.to(DEVICE, torch.float16).eval()


def assert_alike(run, *options):
    for own, other in zip(*(run(model_with(each, *options)) for each in ("cudalang", "eager")), strict=True):
        assert (own - other).float().norm() < 0.005 * other.float().norm()


@pytest.mark.parametrize(("config", "mask"), [(LLAMA, None), (LLAMA, UNPADDED), (GEMMA, None)])
@torch.no_grad()
def test_a_prompt_in_two_parts_and_then_one_token(config, mask):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        for start, end in (0, 5), (5, 8), (8, 9):
            seen = None if mask is None else mask[:, :end]
            yield model(TOKENS[:, start:end], attention_mask=seen, past_key_values=cache).logits[:, -2:]

    assert_alike(run, config)


def test_gradients_under_padding():
    def run(model):
        loss = model(TOKENS, attention_mask=UNPADDED).logits[UNPADDED].square().sum() / 16
        return torch.autograd.grad(loss, list(model.model.layers[0].self_attn.parameters()))

    assert_alike(run, LLAMA)


@torch.no_grad()
def test_an_encoder_is_not_causal():
    config = transformers.BertConfig(**SIZES, num_attention_heads=2, initializer_range=0.2)
    assert_alike(lambda model: [model(TOKENS).last_hidden_state], config, transformers.AutoModel)


@pytest.mark.parametrize("kind", ["bloom", "mpnet", "splinter"])
def test_a_model_that_would_misread_the_mask_is_refused(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_attention_heads=2)
    with pytest.raises((cl.UnsupportedFeatureError, ValueError), match="attention"):
        model_with("cudalang", config, transformers.AutoModel)(TOKENS, attention_mask=UNPADDED)


def test_dropout_is_refused():
    model = model_with("cudalang", transformers.LlamaConfig(**SIZES, **HEADS, attention_dropout=0.1))
    with pytest.raises(cl.UnsupportedFeatureError, match="no dropout"):
        model.train()(TOKENS)
