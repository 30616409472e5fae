"""Step 2: stage tiles of a and b in shared memory, and give each thread 8 × 8 elements of c.

A block reads each operand element once for 128 products, and a thread reads it once for 8.
"""

import numpy as np
from ml_dtypes import bfloat16

import cudalang as cl

TILE, TILE_K = 128, 16
EACH = 8  # rows and columns for a thread
SIDE = TILE // EACH


def stage(source, first_row, first_k, tile):
    """Transpose on the way, so that a thread's rows lie side by side."""
    k = cl.thread_index(0)
    for at in cl.static_iter(range(0, TILE, SIDE)):
        row = at + cl.thread_index(1)
        inside = first_row + row < source.shape[0] and first_k + k < source.shape[1]
        tile[k, row] = float(source[first_row + row, first_k + k]) if inside else 0.0


@cl.kernel(thread_count=(SIDE, SIDE), min_blocks_per_sm=2)
def multiply(a, b, c):
    # The padding spreads the transposing stores over the banks.
    a_tile = cl.shared_array((TILE_K, TILE + 4), cl.float32, alignment=16)
    b_tile = cl.shared_array((TILE_K, TILE + 4), cl.float32, alignment=16)
    first_row, first_column = cl.block_index(1) * TILE, cl.block_index(0) * TILE
    row, column = cl.thread_index(1) * EACH, cl.thread_index(0) * EACH

    sums = tuple(cl.Vector.fill(0.0, EACH) for _ in cl.static_iter(range(EACH)))
    for first_k in range(0, a.shape[1], TILE_K):
        stage(a, first_row, first_k, a_tile)
        stage(b, first_column, first_k, b_tile)
        cl.syncthreads()
        for k in range(TILE_K):
            left = a_tile.pointer((k, row)).load(count=EACH)
            right = b_tile.pointer((k, column)).load(count=EACH)
            sums = tuple(total + factor * right for total, factor in zip(sums, left, strict=True))
        cl.syncthreads()

    for i, totals in enumerate(sums, first_row + row):
        for j, total in enumerate(totals, first_column + column):
            if i < c.shape[0] and j < c.shape[1]:
                c[i, j] = total


def matmul(a, b, c):
    cl.launch(None, (cl.cdiv(c.shape[1], TILE), cl.cdiv(c.shape[0], TILE)), None, multiply, (a, b, c))


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 40)).astype(bfloat16) for rows in (136, 72))
    c = np.zeros((136, 72), bfloat16)
    matmul(a, b, c)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-8, atol=1e-3)
    print("the tiled matmul is right")


if __name__ == "__main__":
    main()
