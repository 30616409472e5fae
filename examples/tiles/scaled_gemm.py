"""An fp8 product of (M, K) and (N, K), with block scales of shapes (M, K / 128) and (K / 128, N / 128)."""

import numpy as np
from ml_dtypes import float8_e4m3fn

import cudalang as cl
from cudalang import pipeline, tile


@cl.kernel(thread_count=384)
def scaled_gemm(a, b, a_scales, b_scales, c):
    a_tile, b_tile, c_tile = (tile.shared((n, 128), x.dtype) for n, x in ((192, a), (128, b), (192, c)))
    a_scale, b_scale = tile.shared(192, cl.float32), tile.shared(4, cl.float32)  # TMA copies 16 bytes or more
    sums, part, scales = (tile.fragment(shape, cl.float32) for shape in ((192, 128), (192, 128), 192))
    for index in (schedule := pipeline.TileScheduler(cl.cdiv(len(a), 192), cl.cdiv(len(b), 128))).indices():
        down, across = schedule.tile(index)
        tile.clear(sums)
        for k in tile.pipelined(len(b_scales), stages=4, warp_specialize=True):
            tile.copy(a, a_tile, origin=(192 * down, 128 * k))
            tile.copy(b, b_tile, origin=(128 * across, 128 * k))
            tile.copy(a_scales[:, k], a_scale, origin=192 * down)  # by TMA too, if they are column-major
            tile.copy(b_scales, b_scale, origin=(k, across // 4 * 4))
            tile.gemm(a_tile, b_tile.T, part, clear_accum=True)
            tile.copy(a_scale, scales)
            sums += part * (scales * b_scale[across % 4])[:, None]
        tile.copy(sums, c_tile)
        tile.copy(c_tile, c, origin=(192 * down, 128 * across))


def main() -> None:
    random, c = np.random.default_rng(0), np.zeros((200, 256), np.float16)
    a, b = (random.integers(-2, 3, (rows, 256)).astype(float8_e4m3fn) for rows in c.shape)
    s, t = (random.integers(1, 3, (2, columns)).astype(np.float32) for columns in (200, 2))
    cl.launch(None, 2, None, scaled_gemm, (a, b, s.T, t, c))
    np.testing.assert_array_equal(c, (s.T.repeat(128, 1) * a) @ (t.repeat(128, 0).repeat(128, 1) * b.T))
    print("the scaled product is right")


if __name__ == "__main__":
    main()
