"""Step 1: c = a @ b.T, with one thread for each element of c.

Every thread reads two whole rows from global memory, and no two threads share the work.
"""

import numpy as np
from ml_dtypes import bfloat16

import cudalang as cl

TILE = 16


@cl.kernel(thread_count=(TILE, TILE))
def multiply(a, b, c):
    row = cl.block_index(1) * TILE + cl.thread_index(1)
    column = cl.block_index(0) * TILE + cl.thread_index(0)
    if row < c.shape[0] and column < c.shape[1]:
        total = 0.0
        for k in range(a.shape[1]):
            total += float(a[row, k]) * float(b[column, k])
        c[row, column] = total


def matmul(a, b, c):
    cl.launch(None, (cl.cdiv(c.shape[1], TILE), cl.cdiv(c.shape[0], TILE)), None, multiply, (a, b, c))


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 24)).astype(bfloat16) for rows in (20, 40))
    c = np.zeros((20, 40), bfloat16)
    matmul(a, b, c)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-8, atol=1e-3)
    print("the naive matmul is right")


if __name__ == "__main__":
    main()
