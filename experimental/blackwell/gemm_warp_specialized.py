"""C = A × B with tiles on Blackwell. It assembles and runs on the simulator, but has not run on hardware.

Each block computes one tile of C, and its warps have one job each:

    warps 0-3  write the accumulator to C
    warp 4     loads tiles of A and B with TMA, into a ring of stages
    warp 5     multiplies them into tensor memory

With `blocks=2`, a pair of blocks shares each product. Each loads its own rows of A and half of B's
columns, and the even one issues the products for both.

K must be positive. Run it as a script to assemble it for sm_100a and compare it with NumPy on the simulator.
"""

import numpy as np

import cudalang as cl
from cudalang import pipeline, tile

ROWS, COLUMNS, DEPTH = 128, 256, 64
STAGES = 4


@cl.kernel(thread_count=192, block_in_cluster_count=lambda blocks: blocks)
def gemm(a, b, c, blocks: cl.Constant[int]):
    paired, share = blocks == 2, COLUMNS // blocks
    a_tiles = tile.shared((STAGES, ROWS, DEPTH), a.dtype)
    b_tiles = tile.shared((STAGES, DEPTH, share), b.dtype)
    sums = tile.tensor_memory((ROWS, COLUMNS))
    loaded = tile.barriers(STAGES, arrivals=2, cluster=paired)  # one arrival for A, and one for B
    consumed, computed = tile.barriers(STAGES), tile.barriers()
    writers, loader, multiplier = pipeline.warp_roles(4, 1, 1)
    rank, steps = cl.block_rank_in_cluster(), cl.cdiv(a.shape[1], DEPTH)
    top, left = cl.block_index(0) * ROWS, cl.block_index(1) * COLUMNS

    if loader.active:
        with tile.team(loader):
            for k in range(steps):
                lap, stage = divmod(k, STAGES)
                consumed[stage].wait(lap % 2 ^ 1)
                tile.copy(a, a_tiles[stage], origin=(top, k * DEPTH), barrier=loaded[stage])
                tile.copy(b, b_tiles[stage], origin=(k * DEPTH, left + rank * share), barrier=loaded[stage])
    elif multiplier.active:
        with tile.team(multiplier):
            for k in range(steps if rank == 0 else 0):
                lap, stage = divmod(k, STAGES)
                loaded[stage].wait(lap % 2)
                operands = a_tiles[stage], b_tiles[stage], sums
                options = {"clear_accum": k == 0, "use_2cta": paired}
                if k < steps - 1:
                    tile.tcgen05_gemm(*operands, mbar=consumed[stage], **options)
                else:  # products finish in order, so the last one reports to the writers too
                    tile.tcgen05_gemm(*operands, mbar=(consumed[stage], computed), **options)
    else:
        with tile.team(writers):
            computed.wait(0)
            tile.copy(sums, c, origin=(top, left))


def main() -> None:
    random = np.random.default_rng(0)
    m, n, k = 200, 264, 328  # no size is a multiple of the tile's, and the ring wraps
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    for blocks in (1, 2):
        c = np.zeros((m, n), np.float16)
        signature = cl.KernelSignature.from_kernel_args(gemm, (a, b, c, blocks))
        compiled = cl.compile_simt(gemm, [signature], arch="sm_100a")
        grid = (cl.cdiv(m, ROWS * blocks) * blocks, cl.cdiv(n, COLUMNS))
        cl.launch(cl.Simulator("sm_100a"), grid, None, gemm, (a, b, c, blocks))
        np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
        print(f"CTA_{blocks}: {len(compiled.cubin):,} bytes for sm_100a; matches NumPy on the simulator")


if __name__ == "__main__":
    main()
