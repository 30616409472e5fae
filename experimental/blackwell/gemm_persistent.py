"""A persistent C = A × B with tiles on Blackwell. It runs on the simulator, but has not run on hardware.

Each block takes one tile of C after another, and its warps have one job each:

    warps 0-3  write one accumulator to C
    warp 4     loads tiles of A and B with TMA, into a ring of stages
    warp 5     multiplies them into the other accumulator, so that it need not wait for the writers

With `blocks=2`, a pair of blocks shares each product. Each loads its own rows of A and half of B's
columns, and the even one issues the products for both.

K must be positive. Run it as a script to assemble it for sm_100a and compare it with NumPy on the simulator.
"""

import numpy as np

import cudalang as cl
from cudalang import pipeline, tile

ROWS, COLUMNS, DEPTH = 128, 256, 64
STAGES, ACCUMULATORS = 4, 2


@cl.kernel(thread_count=192, block_in_cluster_count=lambda blocks: blocks)
def gemm(a, b, c, blocks: cl.Constant[int]):
    paired, share = blocks == 2, COLUMNS // blocks
    a_tiles = tile.shared((STAGES, ROWS, DEPTH), a.dtype)
    b_tiles = tile.shared((STAGES, DEPTH, share), b.dtype)
    sums = tile.tensor_memory((ACCUMULATORS, ROWS, COLUMNS))
    writers, loader, multiplier = pipeline.warp_roles(4, 1, 1)
    loaded = tile.barriers(STAGES, arrivals=2, cluster=paired)  # one arrival for A, and one for B
    consumed, computed = tile.barriers(STAGES), tile.barriers(ACCUMULATORS)
    written = tile.barriers(ACCUMULATORS, arrivals=writers.thread_count * blocks, cluster=paired)
    rank, steps = cl.block_rank_in_cluster(), cl.cdiv(a.shape[1], DEPTH)
    schedule = pipeline.TileScheduler(cl.cdiv(c.shape[0], ROWS * blocks), cl.cdiv(c.shape[1], COLUMNS))
    stage, slot = pipeline.State(STAGES, 0, 0), pipeline.State(ACCUMULATORS, 0, 0)

    def corner(index):
        down, across = schedule.tile(index)
        return (down * blocks + rank) * ROWS, across * COLUMNS

    if loader.active:
        with tile.team(loader):
            for index in schedule.indices():
                top, left = corner(index)
                for k in range(0, a.shape[1], DEPTH):
                    consumed[stage.index].wait(stage.phase ^ 1)
                    full = loaded[stage.index]
                    tile.copy(a, a_tiles[stage.index], origin=(top, k), barrier=full)
                    tile.copy(b, b_tiles[stage.index], origin=(k, left + rank * share), barrier=full)
                    stage = stage.advance()
    elif writers.active:
        with tile.team(writers):
            for index in schedule.indices():
                computed[slot.index].wait(slot.phase)
                tile.copy(sums[slot.index], c, origin=corner(index))
                written[slot.index].arrive()
                slot = slot.advance()
    elif rank == 0:
        with tile.team(multiplier):
            for _ in schedule.indices():
                written[slot.index].wait(slot.phase ^ 1)
                for k in range(steps):
                    loaded[stage.index].wait(stage.phase)
                    operands = a_tiles[stage.index], b_tiles[stage.index], sums[slot.index]
                    empty, options = consumed[stage.index], {"clear_accum": k == 0, "use_2cta": paired}
                    if k < steps - 1:
                        tile.tcgen05_gemm(*operands, mbar=empty, **options)
                    else:  # products finish in order, so the last one reports to the writers too
                        tile.tcgen05_gemm(*operands, mbar=(empty, computed[slot.index]), **options)
                    stage = stage.advance()
                slot = slot.advance()


def main() -> None:
    random = np.random.default_rng(0)
    m, n, k = 300, 520, 136  # no size is a multiple of the tile's, and each accumulator is used again
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    for blocks in (1, 2):
        c = np.zeros((m, n), np.float16)
        signature = cl.KernelSignature.from_kernel_args(gemm, (a, b, c, blocks))
        compiled = cl.compile_simt(gemm, [signature], arch="sm_100a")
        cl.launch(cl.Simulator("sm_100a"), 2 * blocks, None, gemm, (a, b, c, blocks))  # on a GPU, one per SM
        np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
        print(f"CTA_{blocks}: {len(compiled.cubin):,} bytes for sm_100a; matches NumPy on the simulator")


if __name__ == "__main__":
    main()
