"""The gradients of causal attention. A block keeps 128 keys, and has its scores as keys by queries."""

import math

import numpy as np

import cudalang as cl
from cudalang import tile

KEYS, QUERIES, LOG2_E = 128, 64, math.log2(math.e)


@cl.kernel(thread_count=256)
def prepare(out, d_out, delta, dq_sums, dim: cl.Constant[int]):
    at = cl.block_index(1), cl.block_index(0) * QUERIES, 0
    x, y = tile.fragment((QUERIES, dim), cl.float32), tile.fragment((QUERIES, dim), cl.float32)
    tile.copy(out, x, origin=at)
    tile.copy(d_out, y, origin=at)
    tile.copy(tile.reduce(x * y, "add", axis=1), delta, origin=at[:2])
    tile.clear(x)
    tile.copy(x, dq_sums, origin=at)


@cl.kernel(thread_count=256)
def backward(q, k, v, d_out, lse, delta, dq_sums, dk, dv, dim: cl.Constant[int]):
    head, first = cl.block_index(2) * cl.block_count(0) + cl.block_index(0), cl.block_index(1) * KEYS
    k_tile, v_tile = (tile.shared((KEYS, dim), k.dtype) for _ in range(2))
    q_tile, do_tile = (tile.shared((QUERIES, dim), q.dtype) for _ in range(2))
    lse_tile, delta_tile = (tile.shared(QUERIES, cl.float32) for _ in range(2))
    ds_tile, dq_tile = tile.shared((KEYS, QUERIES), q.dtype), tile.shared((QUERIES, dim), cl.float32)
    scores, dp = (tile.fragment((KEYS, QUERIES), cl.float32) for _ in range(2))
    dk_sum, dv_sum = (tile.fragment((KEYS, dim), cl.float32) for _ in range(2))
    dq = tile.fragment((QUERIES, dim), cl.float32)
    tile.copy(k, k_tile, origin=(head, first, 0))
    tile.copy(v, v_tile, origin=(head, first, 0))
    tile.clear(dk_sum)
    tile.clear(dv_sum)
    for step in tile.pipelined(cl.cdiv(q.shape[1] - first, QUERIES), stages=2, warp_specialize=True):
        top = first + step * QUERIES
        tile.copy(q, q_tile, origin=(head, top, 0))
        tile.copy(d_out, do_tile, origin=(head, top, 0))
        tile.copy(lse, lse_tile, origin=(head, top))
        tile.copy(delta, delta_tile, origin=(head, top))
        tile.gemm(k_tile, q_tile.T, scores, clear_accum=True)
        tile.gemm(v_tile, do_tile.T, dp, clear_accum=True)
        for i, j in tile.parallel(KEYS, QUERIES):
            scores[i, j] = scores[i, j] * (dim**-0.5 * LOG2_E) - lse_tile[j] * LOG2_E
        if step < KEYS // QUERIES:
            for i, j in tile.parallel(KEYS, QUERIES):
                scores[i, j] = scores[i, j] if first + i <= top + j else -math.inf
        p = cl.exp2(scores, flush_to_zero=True)
        for i, j in tile.parallel(KEYS, QUERIES):
            dp[i, j] = p[i, j] * (dp[i, j] - delta_tile[j])
        ds = dp.astype(q.dtype)
        tile.copy(ds, ds_tile)
        tile.gemm(p.astype(q.dtype), do_tile, dv_sum)
        tile.gemm(ds_tile.T, k_tile, dq, clear_accum=True)
        tile.gemm(ds, q_tile, dk_sum)
        tile.copy(dq, dq_tile)
        tile.copy(dq_tile, dq_sums, origin=(head, top, 0), reduce="add")
    for sums, staged, result in ((dk_sum * dim**-0.5, k_tile, dk), (dv_sum, v_tile, dv)):
        tile.copy(sums, staged)
        tile.copy(staged, result, origin=(head, first, 0))


@cl.kernel(thread_count=256)
def finish(dq_sums, dq, dim: cl.Constant[int]):
    at, sums = (cl.block_index(1), cl.block_index(0) * QUERIES, 0), tile.fragment((QUERIES, dim), cl.float32)
    tile.copy(dq_sums, sums, origin=at)
    tile.copy(sums * dim**-0.5, dq, origin=at)


@cl.host_entry
def gradients(q, k, v, out, lse, d_out):
    """The arrays are (batch × heads, length, dim), and `lse` is the logarithm of each row's sum."""
    (heads, length, dim), (dq, dk, dv) = q.shape, [cl.empty_like(x) for x in (q, k, v)]
    delta, dq_sums = cl.empty_like(lse), cl.empty_like(q, dtype=cl.float32)
    together = min(heads & -heads, 4)  # heads, whose longest blocks all start first
    by_queries = cl.cdiv(length, QUERIES), heads
    by_keys = together, cl.cdiv(length, KEYS), heads // together
    cl.launch(None, by_queries, None, prepare, (out, d_out, delta, dq_sums, dim))
    cl.launch(None, by_keys, None, backward, (q, k, v, d_out, lse, delta, dq_sums, dk, dv, dim))
    cl.launch(None, by_queries, None, finish, (dq_sums, dq, dim))
    return dq, dk, dv


def main() -> None:
    given = np.random.default_rng(0).normal(size=(4, 1, 200, 64)).astype(np.float16)
    q, k, v, d_out = given[:, 0].astype(np.float64)
    weights = np.exp(q @ k.T / 8) * np.tri(200)
    lse, p = np.log(weights.sum(1)), weights / weights.sum(1, keepdims=True)
    ds = p * (d_out @ v.T - (p @ v * d_out).sum(1, keepdims=True)) / 8
    forward = (p @ v)[None].astype(np.float16), lse[None].astype(np.float32)
    ours = gradients(given[0], given[1], given[2], *forward, given[3])
    np.testing.assert_allclose(np.vstack(ours), [ds @ k, ds.T @ q, p.T @ d_out], atol=4e-3)
    print("attention's gradients are right")


if __name__ == "__main__":
    main()
