"""Step 4: give the loads to a warp of their own, which runs ahead through a ring of stages. Needs Hopper.

The two warpgroups only multiply. They start each step before the previous one has finished.
"""

import numpy as np
from ml_dtypes import bfloat16

import cudalang as cl
from cudalang import pipeline

TILE, TILE_K = 128, 64
STAGES = 3  # few enough for two blocks to share an SM
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B


def describe(tile):
    return cl.WgmmaSharedMemoryDescriptor(tile, 16, 8 * 128, swizzle_mode=SWIZZLE).encode()


def store(c, first_row, first_column, values):
    rows, columns = cl.wgmma_coordinates(TILE)
    for at in cl.static_iter(range(0, len(values), 2)):
        row, column = first_row + rows[at], first_column + columns[at]
        if row < c.shape[0] and column < c.shape[1]:
            c.pointer((row, column)).store(values[at : at + 2].astype(c.dtype), alignment=4)


@cl.kernel(thread_count=9 * 32, min_blocks_per_sm=2)
def multiply(a, b, c):
    a_map = cl.tensor_map_tiled(a, (TILE_K, TILE), order="F", swizzle=SWIZZLE)
    b_map = cl.tensor_map_tiled(b, (TILE_K, TILE), order="F", swizzle=SWIZZLE)
    a_tiles = cl.shared_array((STAGES, TILE, TILE_K), a.dtype, dynamic=True, alignment=1024)
    b_tiles = cl.shared_array((STAGES, TILE, TILE_K), b.dtype, dynamic=True, alignment=1024)
    ring = pipeline.create(STAGES, pipeline.Tma(a_map, b_map), pipeline.Wgmma(2))
    consumers, producer = pipeline.warp_roles(8, 1)

    row, column = cl.block_index(1) * TILE, cl.block_index(0) * TILE
    state = ring.start()
    if consumers.active:
        own_rows = consumers.warpgroup_index * 64
        sums, previous = cl.wgmma_accumulator(TILE), state
        for first_k in range(0, a.shape[1], TILE_K):
            stage = ring.wait(state)
            left, right = describe(a_tiles.pointer((stage.index, own_rows))), describe(b_tiles[stage.index])
            sums = cl.wgmma_fence(sums)
            for k in cl.static_iter(range(TILE_K // 16)):
                sums = cl.wgmma(sums, left + 2 * k, right + 2 * k, a.dtype, accumulate=k > 0 or first_k > 0)
            cl.wgmma_commit_group()
            cl.wgmma_wait_group(1)  # the previous step has finished, so its stage is free
            if first_k > 0:
                ring.release(previous)
            previous, state = state, state.advance()
        store(c, row + own_rows, column, cl.wgmma_wait_group(0, sums))
    elif producer.elect():
        load = cl.copy_async_bulk_tensor_global_to_shared
        for first_k in range(0, a.shape[1], TILE_K):
            stage = ring.acquire(state)
            load(a_map, (first_k, row), a_tiles.pointer(stage.index), stage.barrier)
            load(b_map, (first_k, column), b_tiles.pointer(stage.index), stage.barrier)
            state = state.advance()


def matmul(a, b, c):
    """All rows are multiples of 16 bytes."""
    cl.launch(None, (cl.cdiv(c.shape[1], TILE), cl.cdiv(c.shape[0], TILE)), None, multiply, (a, b, c))


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 328)).astype(bfloat16) for rows in (136, 152))
    c = np.zeros((136, 152), bfloat16)
    matmul(a, b, c)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-8, atol=1e-3)
    print("the pipelined matmul is right")


if __name__ == "__main__":
    main()
