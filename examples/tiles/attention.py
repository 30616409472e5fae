"""Attention with an online softmax. The compiler lets the two warpgroups take turns at the tensor cores."""

import math

import numpy as np

import cudalang as cl
from cudalang import tile

QUERIES, KEYS = 128, 128


@cl.kernel(thread_count=256)
def attention(q, k, v, out, dim: cl.Constant[int], causal: cl.Constant[bool]):
    q_tile, out_tile = tile.shared((QUERIES, dim), q.dtype), tile.shared((QUERIES, dim), out.dtype)
    k_tile, v_tile = tile.shared((KEYS, dim), k.dtype), tile.shared((KEYS, dim), v.dtype)
    scores, result = tile.fragment((QUERIES, KEYS), cl.float32), tile.fragment((QUERIES, dim), cl.float32)
    peak, total = tile.fragment(QUERIES, cl.float32), tile.fragment(QUERIES, cl.float32)
    length, per_head, blocks = k.shape[1], cl.cdiv(q.shape[1], QUERIES), cl.block_count(0)
    run, tiles = 1 + causal, len(q) * per_head  # a causal block takes a long tile, and then a short one
    for turn in tile.pipelined(
        cl.cdiv(tiles - cl.block_index(0) * run, blocks * run) * run, stages=2, warp_specialize=True
    ):
        head, at = divmod((turn // run * blocks + cl.block_index(0)) * run + turn % run, per_head)
        first = (at // 2 if at % 2 else per_head - 1 - at // 2) * QUERIES
        tile.copy(q, q_tile, origin=(head, first, 0))
        tile.clear(result)
        tile.clear(total)
        tile.fill(peak, -math.inf)
        seen = min(length, first + QUERIES) if causal else length
        for step in tile.pipelined(cl.cdiv(seen, KEYS), stages=2, warp_specialize=True):
            tile.copy(k, k_tile, origin=(head, step * KEYS, 0))
            tile.gemm(q_tile, k_tile.T, scores, clear_accum=True)
            tile.copy(v, v_tile, origin=(head, step * KEYS, 0))
            if (step + 1) * KEYS > (min(length, first) if causal else length):
                for i, j in tile.parallel(QUERIES, KEYS):
                    end = min(length, first + i + 1) if causal else length
                    scores[i, j] = scores[i, j] if j < end - step * KEYS else -math.inf
            weights = tile.softmax_step(scores, peak, total, result, scale=dim**-0.5, dtype=v.dtype)
            tile.gemm(weights, v_tile, result)
        tile.copy(result * cl.rcp(total, approx=True)[:, None], out_tile)
        tile.copy(out_tile, out, origin=(head, first, 0))


def launch(q, k, v, out, causal, stream=None):
    """The arrays are (batch × heads, length, dim)."""
    blocks = cl.device_properties(stream).multiprocessor_count
    cl.launch(stream, blocks, None, attention, (q, k, v, out, q.shape[2], causal))


def main() -> None:
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 200, 64)).astype(np.float16)
    for causal in (False, True):
        launch(q, k, v, out := np.zeros_like(q), causal)
        weights = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / 8) * (np.tri(200) if causal else 1)
        np.testing.assert_allclose(out, weights / weights.sum(2, keepdims=True) @ v, atol=2e-3)
    print("attention is right")


if __name__ == "__main__":
    main()
