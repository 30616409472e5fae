"""Greedy decoding of a Hugging Face Llama, with the kernels of decoder.py.

python generate.py                       a tiny one with random weights, checked against transformers
python generate.py NAME_OR_FOLDER --prompt "Once upon a time" --tokens 200
"""

import argparse
from pathlib import Path

import decoder
import torch
import transformers
from decoder import COLUMNS, ROWS, SPLITS
from torch.nn import functional

import cudalang as cl

STEPS = {"one": decoder.step_in_one_kernel, "many": decoder.step_in_many_kernels}
TINY: dict = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2}


def padded(x, *multiples):
    """With zeros after each of the last axes."""
    ends = [-size % multiple for size, multiple in zip(x.shape[::-1], multiples[::-1], strict=False)]
    return functional.pad(x, [each for end in ends for each in (0, end)])


def in_tiles(matrices):
    def cut(matrix):
        tiles = padded(matrix.bfloat16(), ROWS, COLUMNS).unflatten(1, (-1, COLUMNS)).unflatten(0, (-1, ROWS))
        return tiles.transpose(1, 2).flatten(2)

    return torch.stack([cut(matrix) for matrix in matrices])


def check_supported(config):
    if config.model_type != "llama":
        raise ValueError(f"this needs a Llama, not a {config.model_type}")
    if (rope := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3", "yarn"):
        raise ValueError(f"this needs a rope that does not change with the length, not {rope}")
    if config.attention_bias or config.mlp_bias or config.hidden_act != "silu":
        raise ValueError("this needs a Llama with silu and no biases")
    if config.head_dim not in (16, 32, 64, 128, 256):
        raise ValueError(f"a head's dim must be a power of 2 from 16 to 256, not {config.head_dim}")


@torch.no_grad()
def convert(llama, positions):
    """Return a `decoder.Model` with room for that many tokens. Its weights are in bfloat16."""
    check_supported(config := llama.config)
    heads, key_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    sizes = config.vocab_size, config.hidden_size, config.intermediate_size
    layers, zeros = llama.model.layers, torch.zeros((), device=llama.device).new_zeros

    def qkv(attention):
        q, k = (each.weight.unflatten(0, (-1, 2, dim // 2)) for each in (attention.q_proj, attention.k_proj))
        return torch.cat([*(each.transpose(1, 2).flatten(0, 2) for each in (q, k)), attention.v_proj.weight])

    def gate_up(mlp):
        return torch.stack([mlp.gate_proj.weight, mlp.up_proj.weight], 1).flatten(0, 1)

    norms = [norm for each in layers for norm in (each.input_layernorm, each.post_attention_layernorm)]
    turns = llama.model.rotary_emb(zeros(1), torch.arange(positions, device=llama.device)[None])
    return decoder.Model(
        decoder.Shape(*sizes, heads, key_heads, dim, config.rms_norm_eps),
        embedding=llama.model.embed_tokens.weight.detach().bfloat16(),
        qkv=in_tiles(qkv(each.self_attn) for each in layers),
        output=in_tiles(each.self_attn.o_proj.weight for each in layers),
        gate_up=in_tiles(gate_up(each.mlp) for each in layers),
        down=in_tiles(each.mlp.down_proj.weight for each in layers),
        head=in_tiles([llama.lm_head.weight]),
        gains=padded(torch.stack([each.weight.float() for each in (*norms, llama.model.norm)]), COLUMNS),
        turns=torch.stack(turns, -1)[0, :, : dim // 2].contiguous(),
        cache=zeros((len(layers), 2, key_heads, positions, dim), dtype=torch.bfloat16),
        x=padded(zeros(config.hidden_size), COLUMNS),
        q=zeros(heads * dim),
        attended=zeros((heads, SPLITS, dim + 4)),
        hidden=padded(zeros(config.intermediate_size), COLUMNS),
        logits=zeros(config.vocab_size),
        best=zeros(positions + 1, dtype=torch.int64),
        arrivals=zeros(positions, dtype=torch.int32),
    )


def decode(model, prompt, step, stream=None):
    """Take a step for each position, and yield its logits. The host never waits for a token."""
    if not 0 < len(prompt) < len(model.best):
        raise ValueError("the prompt is empty, or leaves no room for a token")
    if unknown := [each for each in prompt if not 0 <= each < model.shape.vocabulary]:
        raise ValueError(f"the model has no token {unknown[0]}")
    model.arrivals.zero_()
    model.best.fill_(-(2**63))
    model.best[: len(prompt)] = 2**63 - 1 - torch.tensor(prompt)  # which no logit can beat
    for position in range(len(model.arrivals)):
        step(model, position, stream)
        yield model.logits


def tokens_of(model):
    return (~model.best).int().tolist()


def up_to_the_end(tokens, start, config):
    """The host never sees a token in time to stop, so it drops those after an end."""
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return next((tokens[: at + 1] for at in range(start, len(tokens)) if tokens[at] in stops), tokens)


def tiny_llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **TINY, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


@torch.no_grad()
def relative_error(llama, tokens, logits):
    """Beside transformers in float32, on the same weights. Ours round only the keys and the values."""
    expected = llama.float()(torch.tensor([tokens[:-1]], device=llama.device)).logits[0]
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", help="its name on the hub, or its folder")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, default=3, help="to generate")
    parser.add_argument("--kernels", choices=STEPS, default="one", help="in a step")
    parser.add_argument("--check", action="store_true", help="compare the logits with transformers'")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if options.model and options.model.startswith((".", "/")) and not Path(options.model).is_dir():
        parser.error(f"there is no folder {options.model}")
    if options.model is None:
        llama, tokenizer, prompt = tiny_llama(), None, [42]
    else:
        llama = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        prompt = tokenizer.encode(options.prompt)
    if isinstance(stream := cl.default_stream(), cl.Simulator):
        stream = cl.Simulator(str(stream.target), multiprocessor_count=3)  # more would only be slower
    else:
        llama, stream = llama.cuda(), None
    model, is_checked = convert(llama, len(prompt) + options.tokens - 1), options.check or not tokenizer
    logits = [each.clone() for each in decode(model, prompt, STEPS[options.kernels], stream) if is_checked]
    tokens = tokens_of(model)
    print(
        tokenizer.decode(up_to_the_end(tokens, len(prompt), llama.generation_config)) if tokenizer else tokens
    )
    if is_checked:
        error = relative_error(llama, tokens, torch.stack(logits))
        print(f"The logits differ from transformers' by {error:.2%} at most.")
        assert error < 0.02


if __name__ == "__main__":
    main()
