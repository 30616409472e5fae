"""A whole step of a Llama of 1.2B parameters in bfloat16, beside torch.compile with cuDNN's attention."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cudalang import kernels

llama = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples/llama/model.py")))
BATCH, LENGTH = 2, 4096


def stepper(ops, text):
    """A function that runs forward, backward and the optimizer, and returns the loss. Both are compiled."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = llama.Llama(ops, llama.SHAPES["1b"]).bfloat16()
    model.compile_parts()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            loss = model(text[:, :-1].contiguous(), text[:, 1:].contiguous())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peak_mebibytes(step):
    """Beyond the weights and the optimizer's state, which are the same for both."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def training(random):
    text = torch.randint(llama.SHAPES["1b"].vocabulary, (BATCH, LENGTH + 1), device="cuda")
    ours, theirs = stepper(kernels, text), stepper(llama.Torch, text)
    ours(), theirs()
    memory = f"{peak_mebibytes(ours):,.0f} MiB beside {peak_mebibytes(theirs):,.0f}"

    def check():
        torch.testing.assert_close(ours(), theirs(), rtol=2e-3, atol=0)

    yield f"{BATCH} × {LENGTH} tokens, {memory}", ours, {"`torch.compile`": theirs}, check


GROUPS = {"a Llama's training step": training}
