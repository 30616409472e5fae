import numpy as np
import pytest

import cudalang as cl
from support import array, compile_for, refused, run, zeros

E4M3, E5M2 = cl.float8_e4m3fn, cl.float8_e5m2
LANE = np.arange(32)
GROUP, PLACE = LANE // 4, LANE % 4


def needs(arch, *values):
    return pytest.param(*values, marks=pytest.mark.needs(arch))


def loading(rows, out, shape: cl.Constant, count: cl.Constant, transpose: cl.Constant, format: cl.Constant):
    tile, thread = cl.shared_array((64, 16), cl.uint8, alignment=16), cl.thread_index(0)
    tile.pointer(thread).store(rows.pointer(thread).load(count=16))
    cl.syncthreads()
    row = tile.pointer(thread ^ 5)
    registers = cl.load_matrix(row, shape=shape, count=count, transpose=transpose, source_format=format)
    out.pointer(thread).store(registers)


def load(shape, count, transpose, format=None, stream=None):
    """The rows that two warps address, and the registers that they get: (warp, lane, register)."""
    rows = np.random.default_rng(0).integers(0, 256, (64, 16), np.uint8)
    out = zeros((64, count * (2 if shape == "M16N16" else 1)))
    run(loading, rows, out, shape, count, transpose, format, threads=64, stream=stream)
    return rows[np.arange(64) ^ 5].reshape(2, 32, 16), out.reshape(2, 32, -1)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_load_matrix(count, transpose):
    rows, registers = load("M8N8", count, transpose)
    matrices = rows.view(np.uint16).reshape(2, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transpose else matrices
    for at, half in np.ndindex(count, 2):
        found = registers.view(np.uint16)[:, :, 2 * at + half]
        np.testing.assert_array_equal(found, matrices[:, at, GROUP, 2 * PLACE + half])


def widened(rows, bits):
    numbers = [int.from_bytes(row.tobytes(), "little") for row in rows.reshape(-1, 16)]
    return np.array([[n >> bits * i & (1 << bits) - 1 for i in range(16)] for n in numbers]).reshape(
        rows.shape
    )


@pytest.mark.parametrize(
    ("shape", "count", "format", "bits"),
    [
        ("M8N16", 4, "B4X16_P64", 4),
        ("M8N16", 1, "B6X16_P32", 6),
        ("M16N16", 2, None, 8),
        ("M16N16", 1, "B4X16_P64", 4),
    ],
)
def test_load_byte_matrices(shape, count, format, bits):
    rows, registers = load(shape, count, shape == "M16N16", format, cl.Simulator("sm_100a"))
    elements = widened(rows, bits)
    for at, byte in np.ndindex(registers.shape[2], 4):
        if shape == "M8N16":
            expected = elements[:, 8 * at + GROUP, 4 * PLACE + byte]
        else:
            expected = elements[:, 16 * (at // 2) + 4 * PLACE + byte, GROUP + 8 * (at % 2)]
        np.testing.assert_array_equal(registers.view(np.uint8)[:, :, 4 * at + byte], expected)


def storing(values, rows, shape: cl.Constant, length: cl.Constant, transpose: cl.Constant):
    tile, thread = cl.shared_array((64, 16), cl.uint8, alignment=16), cl.thread_index(0)
    tile.pointer(thread).store(cl.Vector.fill(0, 16, cl.uint8))
    cl.syncthreads()
    fragment = values.pointer(thread).load(count=length)
    cl.store_matrix(tile.pointer(thread ^ 5), fragment, shape=shape, transpose=transpose)
    cl.syncthreads()
    rows.pointer(thread).store(tile.pointer(thread ^ 5).load(count=16))


@pytest.mark.needs("sm_90")
@pytest.mark.parametrize(("count", "transpose"), [(1, False), (2, True), (4, False), (4, True)])
def test_store_matrix(count, transpose):
    values, rows = np.arange(1, 1 + 128 * count, dtype=np.uint16).reshape(64, -1), zeros((64, 16), cl.uint8)
    run(storing, values, rows, "M8N8", 2 * count, transpose, threads=64)
    expected = np.zeros((2, 4, 8, 8), np.uint16)
    for at, half in np.ndindex(count, 2):
        expected[:, at, GROUP, 2 * PLACE + half] = values[:, 2 * at + half].reshape(2, 32)
    found = rows.view(np.uint16).reshape(expected.shape)
    np.testing.assert_array_equal(found, expected.swapaxes(2, 3) if transpose else expected)


def test_store_byte_matrices():
    values, rows = np.random.default_rng(0).integers(1, 256, (64, 8), np.uint8), zeros((64, 16), cl.uint8)
    run(storing, values, rows, "M16N8", 8, True, threads=64, stream=cl.Simulator("sm_100a"))
    expected = np.zeros((2, 32, 16), np.uint8)
    for at, byte in np.ndindex(2, 4):
        place = 8 * at + 2 * PLACE + byte % 2, GROUP + 8 * (byte // 2)
        expected[:, *place] = values[:, 4 * at + byte].reshape(2, 32)
    np.testing.assert_array_equal(rows.reshape(expected.shape), expected)


def multiplying(a, b, c, dtype: cl.Constant, m: cl.Constant, k: cl.Constant, saturate: cl.Constant):
    def fragment(matrix, operand):
        rows, columns = cl.mma_coordinates(operand, dtype, m=m, k=k)
        elements = cl.Vector(*(matrix[cl.warp_index(), i, j] for i, j in zip(rows, columns, strict=True)))
        return elements.bitcast(dtype) if dtype is cl.tfloat32 and operand != "c" else elements

    d = cl.mma_sync(fragment(a, "a"), fragment(b, "b"), fragment(c, "c"), saturate=saturate)
    for i, j, element in zip(*cl.mma_coordinates("c", dtype, m=m, k=k), d, strict=True):
        c[cl.warp_index(), i, j] = element


@pytest.mark.parametrize(
    ("a_type", "b_type", "c_type", "m", "k"),
    [
        (cl.float16, cl.float16, cl.float16, 16, 8),
        (cl.int8, cl.uint8, cl.int32, 8, 16),
        needs("sm_80", cl.float16, cl.float16, cl.float32, 16, 16),
        needs("sm_80", cl.bfloat16, cl.bfloat16, cl.float32, 16, 8),
        needs("sm_80", cl.bfloat16, cl.bfloat16, cl.float32, 16, 16),
        needs("sm_80", cl.tfloat32, cl.tfloat32, cl.float32, 16, 4),
        needs("sm_80", cl.tfloat32, cl.tfloat32, cl.float32, 16, 8),
        needs("sm_80", cl.uint8, cl.int8, cl.int32, 16, 16),
        needs("sm_80", cl.int8, cl.int8, cl.int32, 16, 32),
        needs("sm_80", cl.float64, cl.float64, cl.float64, 8, 4),
        needs("sm_89", E4M3, E5M2, cl.float32, 16, 32),
        needs("sm_89", E5M2, E4M3, cl.float16, 16, 16),
        needs("sm_90", cl.float64, cl.float64, cl.float64, 16, 16),
    ],
    ids=str,
)
def test_mma_sync(a_type, b_type, c_type, m, k):
    random = np.random.default_rng(0)
    a, b, c = (
        array(random.integers(-4, 5, (2, *shape)), dtype)
        for shape, dtype in [((m, k), a_type), ((k, 8), b_type), ((m, 8), c_type)]
    )
    expected = a.astype(np.float64) @ b.astype(np.float64) + c
    run(multiplying, a, b, c, a_type, m, k, False, threads=64)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(("saturate", "expected"), [(False, -(2**31) + 6), (True, 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(saturate, expected):
    c = np.full((1, 8, 8), 2**31 - 10, np.int32)
    run(
        multiplying,
        np.ones((1, 8, 16), np.int8),
        np.ones((1, 16, 8), np.int8),
        c,
        cl.int8,
        8,
        16,
        saturate,
        threads=32,
    )
    assert (c == expected).all()


@pytest.mark.needs("sm_80")
def test_tfloat32_ignores_the_low_bits():
    a, b = np.full((1, 16, 4), 1 + 2**-10 + 3 * 2**-12, np.float32), np.ones((1, 4, 8), np.float32)
    c = zeros((1, 16, 8), cl.float32)
    run(multiplying, a, b, c, cl.tfloat32, 16, 4, False, threads=32)
    assert (c == 4 + 2**-8).all()


def filled(length, dtype):
    return cl.Vector.fill(0, length, cl.int32).astype(dtype)


def row():
    return cl.shared_array(64, cl.int32, alignment=16).pointer()


TYPE, VALUE, TARGET = cl.TypeCheckingError, cl.InvalidValueError, cl.UnsupportedFeatureError
MISTAKES = {
    "count must be one of 1, 2, 4": (VALUE, lambda: cl.load_matrix(row(), shape="M8N8", count=3)),
    "needs transpose=True": (VALUE, lambda: cl.load_matrix(row(), shape="M16N16")),
    "needs a source_format": (VALUE, lambda: cl.load_matrix(row(), shape="M8N16")),
    "sm_100f family": (TARGET, lambda: cl.load_matrix(row(), shape="M16N16", transpose=True)),
    "SHARED pointer": (TYPE, lambda: cl.load_matrix(cl.local_array(4, cl.int32).pointer(), shape="M8N8")),
    "store_matrix needs compute capability 9.0": (TARGET, lambda: cl.store_matrix(row(), 1, shape="M8N8")),
    "1, 2 or 4 registers": (TYPE, lambda: cl.store_matrix(row(), filled(3, cl.int32), shape="M8N8")),
    "as cl.tfloat32": (TYPE, lambda: cl.mma_sync(*(filled(n, cl.float32) for n in (4, 2, 4)))),
    "float32 or float16|float16 or float32": (
        TYPE,
        lambda: cl.mma_sync(filled(4, cl.float16), filled(2, cl.float16), filled(4, cl.int32)),
    ),
    "lengths of a, b and c": (VALUE, lambda: cl.mma_sync(*(filled(n, cl.float16) for n in (8, 2, 4)))),
    "capability 8.0": (TARGET, lambda: cl.mma_sync(*(filled(n, cl.float16) for n in (8, 4, 4)))),
    r"\(m, k\) must be": (VALUE, lambda: cl.mma_coordinates("a", cl.float16, k=32)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_refused(message):
    error, mistake = MISTAKES[message]

    def kernel():
        mistake()

    with refused(error, message, at="lambda"):
        compile_for("sm_75", kernel)
