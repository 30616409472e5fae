"""Attention of one new token to keys in pages of 16. The query heads of one key head share a tile."""

import math

import numpy as np

import cudalang as cl
from cudalang import tile

PAGE, KEYS, GROUP = 16, 64, 8


@cl.kernel(thread_count=128)
def decode(q, keys, values, table, lengths, parts, peaks, dim: cl.Constant[int]):
    """One block has one share of a sequence. Scores are keys by heads, so that the long side is M."""
    share, head, batch = cl.block_index(0), cl.block_index(1), cl.block_index(2)
    k_tile, v_tile = (tile.shared((KEYS, dim), keys.dtype) for _ in range(2))
    q_tile, p_tile = tile.shared((GROUP, dim), q.dtype), tile.shared((GROUP, KEYS), q.dtype)
    scores, result = tile.fragment((KEYS, GROUP), cl.float32), tile.fragment((dim, GROUP), cl.float32)
    totals, peak = tile.fragment((KEYS, GROUP), cl.float32), tile.fragment(GROUP, cl.float32)
    length, scale = lengths[batch], math.log2(math.e) / math.sqrt(dim)
    each = cl.cdiv(length, KEYS * cl.block_count(0))
    tile.copy(q, q_tile, origin=(batch, head, 0, 0))
    tile.clear(result)
    tile.clear(totals)
    tile.fill(peak, -1e30)
    for step in tile.pipelined(
        min(each, cl.cdiv(length, KEYS) - share * each), stages=3, warp_specialize=True
    ):
        first = (share * each + step) * KEYS
        for at in cl.static_iter(range(0, KEYS, PAGE)):
            # The last page starts early, so that zeros come in place of whatever follows the sequence.
            page, early = (
                table[batch, min(first + at, length - 1) // PAGE],
                min(length - first - at - PAGE, 0),
            )
            tile.copy(keys[:, :, head], k_tile[at : at + PAGE], origin=(page, early, 0))
            tile.copy(values[:, :, head], v_tile[at : at + PAGE], origin=(page, early, 0))
        tile.gemm(k_tile, q_tile.T, scores, clear_accum=True)
        for i, j in tile.parallel(KEYS, GROUP):
            scores[i, j] = scores[i, j] * scale if first + (i ^ PAGE - 1) < length else -math.inf
        higher = cl.maximum(peak, tile.reduce(scores, "max", axis=0))
        weights, fading, peak = cl.exp2(scores - higher), cl.exp2(peak - higher), higher
        totals = totals * fading + weights
        result *= fading
        tile.copy(weights, p_tile.T)
        tile.gemm(v_tile.T, p_tile.T, result)
    total = cl.maximum(tile.reduce(totals, "add", axis=0), 1e-30)
    tile.copy(result / total, parts[share, batch, head].permute((1, 0)), origin=(0, 0))
    tile.copy(peak + cl.log2(total), peaks, origin=(share, batch, head, 0))


@cl.kernel
def combine(parts, peaks, out):
    at, column = (cl.block_index(2), cl.block_index(1), cl.block_index(0)), cl.thread_index(0)
    peak, total, result = -math.inf, 0.0, 0.0
    for share in range(len(parts)):
        peak = max(peak, peaks[share, *at])
    for share in range(len(parts)):
        weight = cl.exp2(peaks[share, *at] - peak)
        total, result = total + weight, result + weight * parts[share, *at, column]
    out[*at, column] = result / total


@cl.host_entry
def paged_attention(q, keys, values, table, lengths):
    """`q` is (batch, key heads, up to 8 query heads, dim), and `keys` (pages, 16, key heads, dim)."""
    batch, heads, group, dim = q.shape
    assert group <= GROUP
    shares = max(2 * cl.device_properties().multiprocessor_count // (batch * heads), 1)
    out, peaks = cl.empty_like(q), cl.empty_like(q, (shares, batch, heads, group), cl.float32)

    def decode_to(parts):
        cl.launch(
            None, (shares, heads, batch), None, decode, (q, keys, values, table, lengths, parts, peaks, dim)
        )
        return parts

    if shares == 1:
        decode_to(cl.Array.from_parts(out.pointer(), (1, *q.shape)))
    else:
        parts = decode_to(cl.empty_like(q, (shares, *q.shape), cl.float32))
        cl.launch(None, (group, heads, batch), dim, combine, (parts, peaks, out))
    return out


def main() -> None:
    random, lengths = np.random.default_rng(0), np.array([150, 20], np.int32)
    q = random.normal(size=(2, 1, 4, 64)).astype(np.float16)
    keys, values = random.normal(size=(2, 20, PAGE, 1, 64)).astype(np.float16)
    table = random.permutation(20).astype(np.int32).reshape(2, 10)
    values[table[1, 1], 4:] = np.nan
    out = paged_attention(q, keys, values, table, lengths)
    for batch, length in enumerate(lengths):
        k, v = (x[table[batch]].astype(float).reshape(-1, 64)[:length] for x in (keys, values))
        weights = np.exp(q[batch, 0] @ k.T / 8)
        np.testing.assert_allclose(out[batch, 0], weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)
    print("paged attention is right")


if __name__ == "__main__":
    main()
