import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudalang as cl
from cudalang import dtypes, tile
from support import assert_same_bits, refused
from support.tiles import ARCHES, launch, loaded, numbers, ptx_of

FP4 = cl.float4_e2m1fn


def random_bits(shape, dtype):
    return np.random.default_rng(0).integers(0, 2**32, shape).astype(dtype)


def unpacked(packed, bits):
    width = 4 if bits is FP4 else bits
    fields = packed[..., None].astype(int) >> np.arange(0, 8 * packed.itemsize, width) & 2**width - 1
    fields = fields.reshape(*packed.shape[:-1], -1)
    if bits is FP4:
        return fields.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)
    return (
        np.where(fields >= 2 ** (width - 1), fields - 2**width, fields)
        if packed.dtype.kind == "i"
        else fields
    )


@pytest.mark.parametrize(
    ("packed", "shape", "bits", "dtype"),
    [
        (np.int32, (8, 8), 4, cl.bfloat16),
        (np.uint32, (3, 5), 2, cl.float16),
        (np.int8, (8, 32), 2, cl.bfloat16),
        (np.uint8, (100,), 4, cl.float16),
        (np.int16, (3,), 4, cl.float32),
        (np.int16, (8, 8), 4, cl.int8),
        (np.uint8, (8, 8), 2, cl.int32),
        (np.int32, (8, 8), 4, cl.float8_e4m3fn),
        (np.uint8, (8, 32), FP4, cl.bfloat16),
        (np.int32, (2, 4), FP4, cl.float16),
    ],
)
def test_fields_come_lowest_first(packed, shape, bits, dtype):
    def kernel(x, out):
        tile.copy(tile.unpack(loaded(x, shape), bits, dtype), out)

    x = random_bits(shape, packed)
    out = np.zeros(unpacked(x, bits).shape, dtypes.numpy_dtype(dtype))
    launch(kernel, x, out)
    assert_same_bits(out, unpacked(x, bits))


@pytest.mark.parametrize(
    ("packed", "shape", "bits", "dtype"),
    [
        (np.int32, (8, 8), 4, cl.bfloat16),
        (np.uint32, (3, 4), 2, cl.float16),
        (np.int32, (4,), 4, cl.float32),
        (np.int32, (5, 12), 2, cl.int8),
        (np.uint32, (64, 4), FP4, cl.bfloat16),
    ],
)
def test_interleaved_fields_are_shared_by_four_words(packed, shape, bits, dtype):
    def kernel(x, out):
        tile.copy(tile.unpack(loaded(x, shape), bits, dtype, interleaved=True), out)

    x, half = random_bits(shape, packed), 8 if bits == 2 else 4
    fields = unpacked(x, bits).reshape(-1, 4, 2 * half)
    expected = np.zeros((len(fields), 8 * half))
    for word, field in np.ndindex(fields.shape[1:]):
        expected[:, field % half * 8 + word * 2 + field // half] = fields[:, word, field]
    launch(kernel, x, out := np.zeros(unpacked(x, bits).shape, dtypes.numpy_dtype(dtype)))
    assert_same_bits(out, expected.reshape(out.shape))


def test_the_two_fragments_may_have_layouts_that_do_not_match():
    by_columns = tile.Layout((8, 64), [(8, 0, 1), (8, 1, 1)], [(8, 1, 8)])

    def kernel(x, out):
        words = tile.fragment((8, 8), cl.int32, layout=tile.Layout.coalesced((8, 8), 64))
        result = tile.fragment((8, 64), cl.float16, layout=by_columns)
        tile.copy(x, words)
        tile.clear(result)
        result += tile.unpack(words, 4, cl.float16)
        tile.copy(result + tile.unpack(tile.arange(32).astype(cl.uint8), 4, cl.float16), out)

    x, out = random_bits((8, 8), np.int32), np.zeros((8, 64), np.float16)
    launch(kernel, x, out)
    assert_array_equal(out, unpacked(x, 4) + unpacked(np.arange(32, dtype=np.uint8), 4))


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("packed", "bits", "columns"), [(np.int32, 4, 8), (np.uint8, 2, 16), (np.int16, FP4, 16)]
)
def test_weights_reach_a_product_without_conversions(packed, bits, columns, arch):
    def kernel(weights, x, out):
        right, sums = tile.shared((16, 64), x.dtype), tile.fragment((64, 16), cl.float32)
        tile.copy(x, right)
        left = tile.unpack(loaded(weights, (64, columns)), bits, x.dtype)
        tile.gemm(left, right, sums, transpose_b=True, clear_accum=True)
        tile.copy(sums, out)

    weights, x = random_bits((64, columns), packed), numbers((16, 64), ml_dtypes.bfloat16)
    out = np.zeros((64, 16), np.float32)
    launch(kernel, weights, x, out, threads=128, arch=arch)
    assert_array_equal(out, unpacked(weights, bits) @ x.T.astype(float))
    ptx = ptx_of(kernel, weights, x, out, threads=128, arch=arch or "sm_90a")
    assert not any(slow in ptx for slow in ("cvt.rn", "shfl.sync.bfly", "st.shared", "stmatrix"))


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("bits must be 2, 4 or", lambda f, n: tile.unpack(f, 3, cl.float16)),
        ("bits must be 2, 4 or", lambda f, n: tile.unpack(f, n, cl.float16)),
        ("must hold integers", lambda f, n: tile.unpack(f * 0.5, 4, cl.float16)),
        ("not int64", lambda f, n: tile.unpack(f.astype(cl.int64), 4, cl.float16)),
        ("to a float type", lambda f, n: tile.unpack(f, FP4, cl.int8)),
        ("words in fours", lambda f, n: tile.unpack(f[:, :6], 4, cl.float16, interleaved=True)),
        ("words in fours", lambda f, n: tile.unpack(f.astype(cl.int16), 4, cl.float16, interleaved=True)),
        ("at least 8 bits", lambda f, n: tile.unpack(f, 4, FP4)),
    ],
)
def test_misuse_is_refused(message, misuse):
    def kernel(x, n):
        misuse(loaded(x, (8, 8)), n)

    with refused(cl.CudaLangError, message, at="lambda f, n"):
        ptx_of(kernel, numbers((8, 8)), 4)
