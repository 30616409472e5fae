"""Attention for few queries, on contiguous keys and on pages."""

import math

import pytest
import torch

import cudalang as cl
from cudalang import kernels
from support import ON_GPU

pytestmark = pytest.mark.needs("sm_80")
DEVICE = "cuda" if ON_GPU else "cpu"


def normal(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(device, dtype)


def assert_attends(out, lse, q, k, v, bias=0):
    """For one sequence. Rounding the weights and the result each cost half a unit of the weighted sizes."""
    q, k, v = (x.double().repeat_interleave(len(q) // len(x), 0) for x in (q, k, v))
    scores = q @ k.mT * q.shape[2] ** -0.5 + bias
    weights = scores.softmax(2)
    assert ((out - weights @ v).abs() <= torch.finfo(out.dtype).eps * weights @ v.abs() + 1e-6).all()
    torch.testing.assert_close(lse, scores.logsumexp(2).float(), atol=1e-4, rtol=1e-5)


def small_gpu(multiprocessors, arch="sm_90a"):
    return {"stream": cl.Simulator(arch, seed=1, multiprocessor_count=multiprocessors)}


@pytest.mark.parametrize(
    ("shape", "key_heads", "keys", "multiprocessors"),
    [
        ((1, 4, 1, 64), 1, 1100, 5),  # more parts than one warp merges
        ((3, 6, 1, 128), 2, 200, 2),  # stretches that span units
        ((1, 20, 1, 40), 1, 130, 2),  # two units to a key head
        ((2, 3, 5, 256), 1, 70, 1),  # whole units
    ],
    ids=str,
)
def test_contiguous_keys(shape, key_heads, keys, multiprocessors):
    q, (k, v) = normal(*shape, device="cpu"), normal(2, shape[0], key_heads, keys, shape[3], device="cpu")
    results = kernels.attention(q, k, v, return_lse=True, **small_gpu(multiprocessors))
    for each in zip(*results, q, k, v, strict=True):
        assert_attends(*each)


@pytest.mark.parametrize("queries", [9, 35])
def test_queries_of_several_heads_share_a_unit_and_keep_their_own_windows(queries):
    q, (k, v) = normal(1, 2, queries, 16), normal(2, 1, 1, keys := 4100 if queries > 32 else 300, 16)
    distances = torch.arange(keys, device=DEVICE) - torch.arange(queries, device=DEVICE)[:, None]
    bias = torch.where((distances >= -3) & (distances <= keys - 20), 0, -math.inf)
    results = kernels.attention(q, k, v, window=(3, keys - 20), return_lse=True)
    assert_attends(*(each[0] for each in (*results, q, k, v)), bias)


def paged(lengths, size, heads=4, key_heads=2, dim=64, **options):
    """Whatever lies beyond a length is NaN, or the number of no page."""
    counts = [cl.cdiv(length, size) for length in lengths]
    pages = normal(2, sum(counts) + 1, size, key_heads, dim, **options)
    table = torch.full((len(lengths), max(counts) + 1), -7, dtype=torch.int32, device=pages.device)
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
    for row, own, length in zip(table, order, lengths, strict=True):
        row[: len(own)] = own
        if length % size:
            pages[:, own[-1], length % size :] = math.nan
    return normal(len(lengths), heads, dim, **options), *pages, table, table.new_tensor(lengths)


def assert_pages_attended(results, q, keys, values, table, lengths, bias=lambda sequence, length: 0):
    for at, (out, lse, length) in enumerate(zip(*results, lengths.tolist(), strict=True)):
        own = table[at, : cl.cdiv(length, keys.shape[1])]
        k, v = (x[own].flatten(0, 1)[:length].transpose(0, 1) for x in (keys, values))
        assert_attends(out[:, None], lse[:, None], q[at, :, None], k, v, bias(at, length))


@pytest.mark.parametrize(("size", "dim", "dtype"), [(16, 128, torch.bfloat16), (23, 64, torch.float16)])
def test_pages_of_any_size_and_ragged_lengths(size, dim, dtype):
    inputs = paged([1, 300, 0, 2 * size], size, dim=dim, dtype=dtype)
    assert_pages_attended(kernels.paged_attention(*inputs, return_lse=True), *inputs)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_few_blocks_share_more_sequences_than_a_warp_has_lanes(arch):
    inputs = paged([150, *range(33), 270], 16, heads=2, key_heads=1, device="cpu")
    assert_pages_attended(kernels.paged_attention(*inputs, return_lse=True, **small_gpu(3, arch)), *inputs)


def test_a_window_and_a_score_function_count_from_each_sequences_end():
    def sloped(score, sequence, head, query, key, slopes):
        return score - slopes[sequence] * (query - key)

    def bias(sequence, length):
        distances = torch.arange(length, device=DEVICE).flip(0)
        return torch.where(distances <= 140, -slopes[sequence] * distances, -math.inf)

    inputs, slopes = paged([290, 20], 32), torch.tensor([0.01, 0.5], device=DEVICE)
    options = {"window": (140, None), "score_mod": sloped, "score_args": (slopes,), "return_lse": True}
    assert_pages_attended(kernels.paged_attention(*inputs, **options), *inputs, bias)


@pytest.mark.parametrize(
    ("length", "page", "message"),
    [
        (-1, 0, "a length is negative"),
        (33, 0, "longer than its row"),
        (5, 2, "names a page"),
        (5, -1, "names"),
    ],
)
def test_a_wrong_length_or_page_stops_the_kernel(length, page, message):
    *inputs, table, lengths = paged([5], 16, device="cpu")
    table[0, 0], lengths[0] = page, length
    with pytest.raises(cl.CudaLangError, match=message):
        kernels.paged_attention(*inputs, table, lengths, **small_gpu(1))


def test_refusals():
    q, keys, values, table, lengths = paged([5, 9], 16)
    for error, message, arguments in [
        (cl.TypeCheckingError, "'page_table' must hold int32", (q, keys, values, table.long(), lengths)),
        (cl.InvalidValueError, "'q' must have 3 axes", (q[:, :, None], keys, values, table, lengths)),
        (cl.InvalidValueError, "one shape", (q, keys, values[1:], table, lengths)),
        (cl.InvalidValueError, "must agree", (q[..., :8], keys, values, table, lengths)),
        (cl.InvalidValueError, "must divide", (q[:, :3], keys, values, table, lengths)),
        (cl.InvalidValueError, "must be a page", (q, keys[:0], values[:0], table, lengths)),
        (cl.InvalidValueError, "a row for each", (q, keys, values, table, lengths[:1])),
    ]:
        with pytest.raises(error, match=message):
            kernels.paged_attention(*arguments)


def test_it_is_an_operator_with_no_gradient():
    q, *rest = inputs = paged([20, 9], 16)
    compiled = torch.compile(kernels.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), kernels.paged_attention(*inputs))
    finite = [each.nan_to_num() for each in inputs]
    torch.library.opcheck(torch.ops.cudalang.paged_attention, (*finite, None, None, None, 0, [], []))
    with pytest.raises(cl.UnsupportedFeatureError, match="paged_attention has no gradient"):
        kernels.paged_attention(q.requires_grad_(), *rest).sum().backward()


@pytest.mark.gpu
def test_one_graph_serves_every_length():
    *inputs, lengths = paged([5000, 900, 30_000] * 3, 16, heads=32, key_heads=8, dim=128)
    kernels.paged_attention(*inputs, lengths, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = kernels.paged_attention(*inputs, lengths, return_lse=True)
    for _ in range(4):
        graph.replay()
        assert_pages_attended(results, *inputs, lengths)
        lengths //= 13
