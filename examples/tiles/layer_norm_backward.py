"""The gradients of a layer norm, in one pass. The width need not be a power of two.

Each block sums the gradients of the weight and the bias over its rows, and adds them to `dw` and `db` once.
"""

import numpy as np

import cudalang as cl
from cudalang import tile

ROWS = 4  # in a step


def loaded(source, shape):
    result = tile.fragment(shape, cl.float32)
    tile.copy(source, result)
    return result


@cl.kernel(thread_count=128)
def layer_norm_backward(dy, x, weight, mean, rstd, dx, dw, db, width: cl.Constant[int]):
    columns = cl.cdiv(width, 256) * 256  # TMA copies such rows. Past the width, it reads zeros
    shape = ROWS, columns
    dy_tile, x_tile = tile.shared(shape, dy.dtype), tile.shared(shape, x.dtype)
    mean_tile, rstd_tile = tile.shared(ROWS, cl.float32), tile.shared(ROWS, cl.float32)
    gain, block, blocks = loaded(weight, columns), cl.block_index(0), cl.block_count(0)
    dw_sum, db_sum = tile.fragment(columns, cl.float32), tile.fragment(columns, cl.float32)
    tile.clear(dw_sum)
    tile.clear(db_sum)
    for step in tile.pipelined(cl.cdiv(cl.cdiv(x.shape[0], ROWS) - block, blocks), stages=4):
        top = (step * blocks + block) * ROWS
        tile.copy(dy, dy_tile, origin=(top, 0))
        tile.copy(x, x_tile, origin=(top, 0))
        tile.copy(mean, mean_tile, origin=(top,))
        tile.copy(rstd, rstd_tile, origin=(top,))
        gradient, scale = loaded(dy_tile, shape), loaded(rstd_tile, ROWS)[:, None]
        normal = (loaded(x_tile, shape) - loaded(mean_tile, ROWS)[:, None]) * scale
        dw_sum += tile.reduce(gradient * normal, axis=0)
        db_sum += tile.reduce(gradient, axis=0)
        gradient *= gain
        slope = tile.reduce(gradient * normal, axis=1, keepdims=True) * (1 / width)
        shift = tile.reduce(gradient, axis=1, keepdims=True) * (1 / width)
        tile.copy((gradient - normal * slope - shift) * scale, dx, origin=(top, 0))
    for sums, result in ((dw_sum, dw), (db_sum, db)):
        staged = tile.shared(columns, cl.float32)  # TMA adds whole lines, where threads add 16 bytes
        tile.copy(sums, staged)
        tile.copy(staged, result, reduce="add")


def main() -> None:
    random, (rows, width) = np.random.default_rng(0), (42, 1000)
    (dy, x), weight = (
        random.normal(size=(2, rows, width)).astype(np.float16),
        random.random(width, np.float32),
    )
    mean, rstd = x.mean(1, dtype=np.float32), 1 / x.std(1, dtype=np.float32)
    dx, (dw, db) = np.zeros_like(x), np.zeros((2, width), np.float32)
    cl.launch(None, 3, None, layer_norm_backward, (dy, x, weight, mean, rstd, dx, dw, db, width))
    normal, gradient = (x - mean[:, None]) * rstd[:, None], dy * weight
    centred = gradient - normal * (gradient * normal).mean(1, keepdims=True) - gradient.mean(1, keepdims=True)
    np.testing.assert_allclose(dx, centred * rstd[:, None], atol=2e-3)
    np.testing.assert_allclose(dw, (dy * normal).sum(0), atol=1e-4)
    np.testing.assert_allclose(db, dy.sum(0, dtype=np.float32), atol=1e-4)
    print("the gradients are right")


if __name__ == "__main__":
    main()
