"""Step 3: let TMA fetch the tiles, and the tensor cores multiply them. Needs Hopper.

TMA fills what lies outside an operand with zeros, so the main loop has no bounds checks.
The block still loads and multiplies in turn; only other blocks on its SM fill the gaps.
"""

import numpy as np
from ml_dtypes import bfloat16

import cudalang as cl

TILE, TILE_K = 128, 64  # 64 elements are one 128-byte swizzled row
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B


def describe(tile):
    """Tell wgmma how TMA laid out a tile: in groups of eight 128-byte rows."""
    return cl.WgmmaSharedMemoryDescriptor(tile, 16, 8 * 128, swizzle_mode=SWIZZLE).encode()


def store(c, first_row, first_column, values):
    """A thread's fragment is made of pairs of neighbours."""
    rows, columns = cl.wgmma_coordinates(TILE)
    for at in cl.static_iter(range(0, len(values), 2)):
        row, column = first_row + rows[at], first_column + columns[at]
        if row < c.shape[0] and column < c.shape[1]:
            c.pointer((row, column)).store(values[at : at + 2].astype(c.dtype), alignment=4)


@cl.kernel(thread_count=256)
def multiply(a, b, c):
    a_map = cl.tensor_map_tiled(a, (TILE_K, TILE), order="F", swizzle=SWIZZLE)
    b_map = cl.tensor_map_tiled(b, (TILE_K, TILE), order="F", swizzle=SWIZZLE)
    a_tile = cl.shared_array((TILE, TILE_K), a.dtype, alignment=1024)
    b_tile = cl.shared_array((TILE, TILE_K), b.dtype, alignment=1024)
    landed = cl.shared_array(1, cl.mbarrier).pointer()
    if cl.thread_index(0) == 0:
        cl.mbarrier_initialize(landed, 1)
        cl.fence_proxy_bidirectional("ASYNC")
    cl.syncthreads()

    row, column = cl.block_index(1) * TILE, cl.block_index(0) * TILE
    own_rows = cl.warp_index(uniform=True) // 4 * 64  # each of the two warpgroups takes 64
    left, right = describe(a_tile.pointer(own_rows)), describe(b_tile)
    sums = cl.Vector.fill(0.0, TILE // 2)
    for step in range(cl.cdiv(a.shape[1], TILE_K)):
        if cl.thread_index(0) == 0:
            cl.mbarrier_arrive_expect_transaction(landed, 2 * a_map.get_transaction_bytes())
            cl.copy_async_bulk_tensor_global_to_shared(a_map, (step * TILE_K, row), a_tile.pointer(), landed)
            cl.copy_async_bulk_tensor_global_to_shared(
                b_map, (step * TILE_K, column), b_tile.pointer(), landed
            )
        cl.mbarrier_wait_parity(landed, step % 2)

        running = cl.wgmma_fence(cl.wgmma_accumulator(sums))
        for k in cl.static_iter(range(TILE_K // 16)):  # 16 elements are two 16-byte units
            running = cl.wgmma(running, left + 2 * k, right + 2 * k, a.dtype)
        cl.wgmma_commit_group()
        sums = cl.wgmma_wait_group(0, running)
        cl.syncthreads()  # both warpgroups have read the tiles
    store(c, row + own_rows, column, sums)


def matmul(a, b, c):
    """All rows are multiples of 16 bytes."""
    cl.launch(None, (cl.cdiv(c.shape[1], TILE), cl.cdiv(c.shape[0], TILE)), None, multiply, (a, b, c))


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 200)).astype(bfloat16) for rows in (136, 152))
    c = np.zeros((136, 152), bfloat16)
    matmul(a, b, c)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-8, atol=1e-3)
    print("the matmul with TMA and wgmma is right")


if __name__ == "__main__":
    main()
