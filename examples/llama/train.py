"""Trains a Llama whose layers are cudalang's, and checks its losses against the same model in plain torch.

    python examples/llama/train.py
    python examples/llama/train.py --shape 1b --length 4096 --compile
    torchrun --nproc-per-node 2 examples/llama/train.py --parallel ddp      (or fsdp)

With no GPU, the tiny model runs on the simulator. The weights are float32, and the products bfloat16.
"""

import argparse
import os

import torch
from model import SHAPES, Llama, Torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from cudalang import kernels


def sharded(model, device):
    mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
    for part in *model.layers, model:
        fully_shard(part, mesh=mesh)
    return model


PARALLEL = {"ddp": lambda model, device: torch.nn.parallel.DistributedDataParallel(model), "fsdp": sharded}


def train(ops, options, device):
    """Return the loss of each step. The task is to count upwards, from a random number."""
    torch.manual_seed(0)
    with device:
        model = Llama(ops, shape := SHAPES[options.shape])
    if options.compile:
        model.compile_parts()
    if options.parallel:
        model = PARALLEL[options.parallel](model, device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.2 / shape.width), []
    torch.manual_seed(1 + int(os.environ.get("RANK", "0")))
    text = (torch.randint(shape.vocabulary, (2, 1)) + torch.arange(options.length + 1)) % shape.vocabulary
    for _ in range(options.steps):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(text[:, :-1].to(device), text[:, 1:].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="tiny")
    parser.add_argument("--length", type=int, default=16, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--parallel", choices=PARALLEL, help="under torchrun")
    parser.add_argument("--unchecked", action="store_true", help="leave out the model in plain torch")
    options, gpus = parser.parse_args(), torch.cuda.device_count()
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus) if gpus else torch.device("cpu")
    )
    if gpus:
        torch.cuda.set_device(device)
    if options.parallel:  # unlike NCCL, gloo lets ranks share a GPU
        distributed.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    ours = train(kernels, options, device)
    if options.unchecked:
        print(f"losses: {', '.join(f'{each:.3f}' for each in ours)}")
    else:
        torch.testing.assert_close(ours, theirs := train(Torch, options, device), rtol=2e-3, atol=0)
        pairs = (f"{own:.3f} (torch {other:.3f})" for own, other in zip(ours, theirs, strict=True))
        print(f"losses: {', '.join(pairs)}")
    if options.parallel:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
