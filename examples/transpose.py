"""Transpose through shared memory, so that both the reads and the writes are coalesced."""

import numpy as np

import cudalang as cl

TILE = 32
ROWS_PER_PASS = 8


@cl.kernel(thread_count=(TILE, ROWS_PER_PASS))
def transpose(source, out):
    # The extra column puts the elements of a column in different banks.
    tile = cl.shared_array((TILE, TILE + 1), source.dtype)
    rows, columns = source.shape
    top, left = cl.block_index(1) * TILE, cl.block_index(0) * TILE
    x, y = cl.thread_index(0), cl.thread_index(1)

    for dy in cl.static_iter(range(0, TILE, ROWS_PER_PASS)):
        if top + y + dy < rows and left + x < columns:
            tile[y + dy, x] = source[top + y + dy, left + x]
    cl.syncthreads()
    for dy in cl.static_iter(range(0, TILE, ROWS_PER_PASS)):
        if left + y + dy < columns and top + x < rows:
            out[left + y + dy, top + x] = tile[x, y + dy]


def main() -> None:
    source = np.random.default_rng(0).random((100, 75), np.float32)
    out = np.zeros((75, 100), np.float32)
    cl.launch(None, (cl.cdiv(75, TILE), cl.cdiv(100, TILE)), None, transpose, (source, out))
    np.testing.assert_array_equal(out, source.T)
    print("transpose is right")


if __name__ == "__main__":
    main()
