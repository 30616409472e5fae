"""A product whose K is shared between GPUs, fused with its all-reduce through torch's symmetric memory.

python all_reduce.py                                  one process plays two ranks, on a GPU or the simulator
torchrun --nproc-per-node 2 all_reduce.py             a GPU for each rank
TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1 torchrun …   ranks share the GPUs, which checks only the result
"""

import os

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as symmetric

import cudalang as cl
from cudalang import tile

ROWS, COLUMNS, DEPTH = 64, 64, 64


@cl.kernel(thread_count=128)
def product_and_all_reduce(xs, weights, outs, inboxes, flags, first_rank, call):
    """The first three have a matrix for each rank that is played here, and the next two one for every rank.

    A rank sends each tile to all as soon as it has it. All add in one order, so they get the same bits.
    """
    x, weight, out = (each[cl.block_index(1)] for each in (xs, weights, outs))
    rank, ranks = first_rank + cl.block_index(1), len(inboxes)
    x_tile, weight_tile = tile.shared((ROWS, DEPTH), x.dtype), tile.shared((DEPTH, COLUMNS), x.dtype)
    sums, part = (tile.fragment((ROWS, COLUMNS), cl.float32) for _ in range(2))
    across, half = cl.cdiv(out.shape[1], COLUMNS), call % 2  # a rank may be one call ahead, and never two
    own_tiles = cl.block_index(0), len(flags[0]), cl.block_count(0)
    for index in range(*own_tiles):
        top, left = index // across * ROWS, index % across * COLUMNS
        tile.clear(sums)
        for k in tile.pipelined(cl.cdiv(x.shape[1], DEPTH), stages=3):
            tile.copy(x, x_tile, origin=(top, k * DEPTH))
            tile.copy(weight, weight_tile, origin=(k * DEPTH, left))
            tile.gemm(x_tile, weight_tile, sums)
        for inbox in inboxes:
            tile.copy(sums, inbox[half, rank], origin=(top, left))
        cl.syncthreads()
        if cl.thread_index(0) == 0:
            for each in flags:
                cl.signal(each.pointer((index, rank)), call)
    for peer in cl.static_iter(range(ranks)):
        if peer == rank:
            add_up(inboxes[peer][half], flags[peer], out, own_tiles, call, sums, part)


def add_up(inbox, flags, out, own_tiles, call, sums, part):
    for index in range(*own_tiles):
        down, across = divmod(index, cl.cdiv(out.shape[1], COLUMNS))
        if cl.thread_index(0) < len(inbox):
            cl.wait_for_signal(flags.pointer((index, cl.thread_index(0))), call)
        cl.syncthreads()
        tile.clear(sums)
        for sender in range(len(inbox)):
            tile.copy(inbox[sender], part, origin=(down * ROWS, across * COLUMNS))
            sums += part
        tile.copy(sums, out, origin=(down * ROWS, across * COLUMNS))


def on_every_rank(shape, dtype, ranks, device):
    """Zeros on each rank, as arrays that this process can reach. The first result keeps them alive."""
    if not dist.is_initialized():
        return None, tuple(torch.zeros(ranks, *shape, dtype=dtype, device=device))
    own = symmetric.empty(*shape, dtype=dtype, device=device).zero_()
    handle = symmetric.rendezvous(own, dist.group.WORLD)
    return own, tuple(handle.get_buffer(peer, shape, dtype) for peer in range(ranks))


def main():
    device = "cpu" if isinstance(cl.default_stream(), cl.Simulator) else "cuda"
    ranks, played = 2, slice(0, 2)
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("gloo")
        ranks, played = dist.get_world_size(), slice(dist.get_rank(), dist.get_rank() + 1)
    m, n, k = (70, 72, 80) if device == "cpu" else (1000, 4096, 2048)
    tiles = cl.cdiv(m, ROWS) * cl.cdiv(n, COLUMNS)
    _inbox, inboxes = on_every_rank((2, ranks, m, n), torch.float32, ranks, device)
    _flags, flags = on_every_rank((tiles, ranks), torch.int32, ranks, device)
    if dist.is_initialized():  # no rank may signal before all have cleared their flags
        torch.cuda.synchronize()
        dist.barrier()
    torch.manual_seed(0)
    for call in (1, 2, 3):
        xs, weights = (
            torch.randint(-3, 4, (ranks, *shape)).to(device, torch.bfloat16) for shape in ((m, k), (k, n))
        )
        outs = xs.new_empty(len(xs[played]), m, n)
        blocks = min(tiles, cl.device_properties().multiprocessor_count // len(outs)), len(outs)
        arguments = xs[played], weights[played], outs, inboxes, flags, played.start, call
        cl.launch(None, blocks, None, product_and_all_reduce, arguments, cooperative=True)
        assert (outs == (xs.float() @ weights.float()).sum(0).bfloat16()).all()
    print(f"rank {played.start} has the sum of {ranks} products")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
