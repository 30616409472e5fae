"""Every operator, on loaded values and on constants, against exact references."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import cudalang as cl
from cudalang import dtypes
from support import array, assert_same_bits, compile_for, evaluate, run, zeros

INTEGERS = [cl.int8, cl.uint8, cl.int16, cl.uint16, cl.int32, cl.uint32, cl.int64, cl.uint64]
FLOATS = [cl.float16, cl.bfloat16, cl.float32, cl.float64]
NAN, INF = math.nan, math.inf


def integer_samples(dtype):
    wanted = (
        dtype.min,
        dtype.min + 1,
        -11,
        -4,
        -1,
        0,
        1,
        3,
        4,
        7,
        11,
        dtype.bitwidth,
        dtype.max - 1,
        dtype.max,
    )
    return sorted({x for x in wanted if dtype.min <= x})


def float_samples(dtype):
    tiny = 2.0 ** (dtype.format.min_exponent - 3)
    return [-INF, -8.5, -3.0, -0.0, 0.0, tiny, 0.1, 1.0, 3.0, 7.25, dtype.format.largest, INF, NAN]


def wrapped(x, dtype):
    return (int(x) - dtype.min) % 2**dtype.bitwidth + dtype.min


def folded(function, rows, dtype, out):
    """Like `evaluate`, but with the inputs as typed constants."""
    results = zeros((len(out), len(rows)), out[0])

    @cl.kernel(contract=False)
    def kernel(results):
        for at, row in enumerate(rows):
            for which, value in enumerate(function(*[dtype(x) for x in row])):
                results[which, at] = cl.ensure_constant(value)

    run(kernel, results)
    return results


def loaded(function, rows, dtype, out):
    return evaluate(
        function, *(array(column, dtype) for column in zip(*rows, strict=True)), out=out, contract=False
    )


def integer_operators(a, b):
    return a + b, a - b, a * b, a & b, a | b, a ^ b, -a, abs(a), min(a, b), max(a, b), a < b, a >= b, a == b


def integer_division(a, b):
    return a // b, a % b, cl.cdiv(a, b)


@pytest.mark.parametrize("compute", [loaded, folded])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_floor(dtype, compute):
    pairs = list(itertools.product(integer_samples(dtype), repeat=2))[:: 1 if compute is loaded else 5]
    for function, rows in (
        (integer_operators, pairs),
        (integer_division, [pair for pair in pairs if pair[1]]),
    ):
        expected = [[wrapped(x, dtype) for x in function(*row)] for row in rows]
        assert np.transpose(compute(function, rows, dtype, (dtype,) * len(expected[0]))).tolist() == expected


@pytest.mark.parametrize("dtype", [cl.int8, cl.int32, cl.uint32, cl.int64])
def test_division_by_constants_and_by_shapes(dtype):
    divisors = [1, 2, 3, 8, 100] + [-1, -4, -7] * dtype.is_signed_integer
    values = integer_samples(dtype)
    actual = evaluate(
        lambda a: tuple(part for d in divisors for part in divmod(a, d)),
        array(values, dtype),
        out=(dtype,) * 2 * len(divisors),
    )
    assert np.transpose(actual).tolist() == [
        [wrapped(x, dtype) for d in divisors for x in divmod(a, d)] for a in values
    ]

    def by_shape(x, out):
        out[0, cl.thread_index(0)], out[1, cl.thread_index(0)] = divmod(
            x[cl.thread_index(0)], dtype(x.shape[0])
        )

    out = zeros((2, len(values)), dtype)
    run(by_shape, array(values, dtype), out, threads=len(values))
    assert out.T.tolist() == [list(divmod(a, len(values))) for a in values]


@pytest.mark.parametrize("compute", [loaded, folded])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_shifts_by_the_width_or_more_shift_everything_out(dtype, compute):
    counts = (0, 1, dtype.bitwidth - 1, dtype.bitwidth, dtype.bitwidth + 1, 127)
    rows = list(itertools.product((dtype.min, 3, dtype.max), counts))
    actual = compute(lambda a, n: (a << n, a >> n), rows, dtype, (dtype, dtype))
    assert np.transpose(actual).tolist() == [[wrapped(a << n, dtype), a >> n] for a, n in rows]


def test_integer_powers_and_c_remainder():
    bases, exponents = array([-3, -1, 0, 2, 7, -11], cl.int32), array([3, 5, 0, 31, 12, 4], cl.int32)
    power, square, remainder = evaluate(
        lambda a, b: (a**b, a**2, cl.integer_remainder(a, b + 1)), bases, exponents, out=(cl.int32,) * 3
    )
    assert power.tolist() == [
        wrapped(int(a) ** int(b), cl.int32) for a, b in zip(bases, exponents, strict=True)
    ]
    assert square.tolist() == (bases**2).tolist()
    assert remainder.tolist() == np.fmod(bases, exponents + 1).tolist()


def float_operators(a, b):
    return a + b, a - b, a * b, a / b, -a, abs(a), a < b, a <= b, a == b, a != b, min(a, b), max(a, b)


@pytest.mark.parametrize("compute", [loaded, folded])
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_follow_ieee(dtype, compute):
    samples = array(float_samples(dtype), dtype)
    rows = list(itertools.product(samples.astype(np.float64), repeat=2))[:: 1 if compute is loaded else 4]
    with np.errstate(all="ignore"):
        expected = np.array([float_operators(*row) for row in rows]).astype(samples.dtype)
    rows = [tuple(map(float, row)) for row in rows]
    actual = compute(float_operators, rows, dtype, (dtype,) * expected.shape[1])
    assert_same_bits(np.ascontiguousarray(np.transpose(actual)), expected)


@pytest.mark.parametrize("compute", [loaded, folded])
@pytest.mark.parametrize("dtype", [cl.float32, cl.float64])
def test_float_floor_division(dtype, compute):
    samples = array([-8.5, -3.0, -0.0, 0.0, 0.1, 1.0, 3.0, 1e9, INF], dtype)
    a, b = (np.ravel(grid) for grid in np.meshgrid(samples, samples))
    with np.errstate(all="ignore"):
        expected = np.divmod(a, b)
    actual = compute(divmod, list(zip(a.tolist(), b.tolist(), strict=True)), dtype, (dtype, dtype))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("compute", [loaded, folded])
@pytest.mark.parametrize("dtype", FLOATS)
def test_maximum_and_rounding(dtype, compute):
    def functions(a, b):
        extremes = cl.maximum(a, b), cl.minimum(a, b), cl.maximum(a, b, propagate_nan=True)
        return *extremes, cl.floor(a), cl.ceil(a), cl.rint(a), cl.copysign(a, b)

    rows = [(3.0, NAN), (NAN, -2.0), (-0.0, 0.0), (2.5, -1.0), (-0.25, INF)]
    expected = [
        (3.0, 3.0, NAN, 3.0, 3.0, 3.0, 3.0),
        (-2.0, -2.0, NAN, NAN, NAN, NAN, NAN),
        (0.0, -0.0, 0.0, -0.0, -0.0, -0.0, 0.0),
        (2.5, -1.0, 2.5, 2.0, 3.0, 2.0, -2.5),
        (INF, -0.25, INF, -1.0, -0.0, -0.0, 0.25),
    ]
    assert_same_bits(
        np.ascontiguousarray(np.transpose(compute(functions, rows, dtype, (dtype,) * 7))), expected
    )


def test_promotion():
    def kernel(i8, i32, u8, f16, f64, flag):
        cases = (
            (i8 + 1, cl.int8),
            (i8 + i32, cl.int32),
            (u8 * 0.5, cl.float32),
            (i32 * f16, cl.float16),
            (f16 + 2.0, cl.float16),
            (f16 + f64, cl.float64),
            (flag + flag, cl.int32),
            (flag & flag, cl.bool_),
            (flag * u8, cl.uint8),
            (i32 / 2, cl.float32),
            (u8 << i32, cl.uint8),
            (1 << u8, cl.int32),
            (2**40, cl.int64),
            (cl.full_mask() & cl.uint32(i32), cl.uint32),
        )
        for value, dtype in cases:
            cl.static_assert(cl.dtype_of(value) is dtype, f"{value} should be {dtype}")

    assert compile_for("sm_80", kernel, np.int8(1), 1, np.uint8(1), np.float16(1), np.float64(1), True).cubin


def test_literals_keep_their_precision_until_they_meet_a_type():
    assert evaluate(
        lambda x: x * (0.1 + 0.2) + cl.sqrt(2.0), array([0.0], cl.float64), out=cl.float64
    ) == math.sqrt(2)
    assert (
        evaluate(lambda x: x + 1_500_000_000 + 1_500_000_000, array([5], cl.int32), out=cl.int64)
        == -1_294_967_291
    )


def test_truth_of_numbers():
    for dtype in FLOATS:
        assert evaluate(bool, array([0.25, NAN, -0.0, 0.0], dtype), out=cl.int32).tolist() == [1, 1, 0, 0]
    assert evaluate(bool, array([256, 0], cl.int32), out=cl.bool_).tolist() == [True, False]


def test_contraction_is_optional():
    x = array([1 + 2**-12], cl.float32)
    assert evaluate(lambda a: a * a - 1, x, out=cl.float32, contract=False) == 2**-11
    assert evaluate(lambda a: a * a - 1, x, out=cl.float32) == 2**-11 + 2**-24
    assert evaluate(lambda a: cl.mul(a, a, rounding_mode="RN") - 1, x, out=cl.float32) == 2**-11


@pytest.mark.parametrize("dtype", [cl.float32, cl.float64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "fma"])
def test_directed_rounding_brackets_the_exact_result(name, dtype):
    columns = (
        np.random.default_rng(0)
        .normal(size=(3 if name == "fma" else 2, 50))
        .astype(dtypes.numpy_dtype(dtype))
    )
    function, reference = getattr(cl, name), getattr(operator, name, lambda x, y, z: x * y + z)
    results = evaluate(
        lambda *x: tuple(function(*x, rounding_mode=mode) for mode in ("RM", "RP", "RZ")),
        *columns,
        out=(dtype,) * 3,
    )
    for row, down, up, toward_zero in zip(columns.T.tolist(), *results, strict=True):
        exact = reference(*map(Fraction, row))
        assert Fraction(float(down)) <= exact <= Fraction(float(up))
        assert up == (down if Fraction(float(down)) == exact else np.nextafter(down, up + 1))
        assert toward_zero == min(down, up, key=abs)


@pytest.mark.needs("sm_80")
def test_flushing_saturation_and_relu():
    def single(x):
        return cl.add(x, 0.0, flush_to_zero=True), cl.fma(x, 2.0, 0.0, saturation_mode="SAT")

    flushed, clamped = evaluate(single, array([1e-40, -3.0, 0.25, 4.0], cl.float32), out=(cl.float32,) * 2)
    assert (flushed.tolist(), clamped[1:].tolist()) == ([0, -3, 0.25, 4], [0, 0.5, 1])
    for dtype in (cl.float16, cl.bfloat16):
        assert evaluate(
            lambda x: cl.fma(x, 2, 1, relu=True), array([-3, 3], dtype), out=cl.float32
        ).tolist() == [0, 7]


def test_bit_functions():
    values = [0, 1, 0x80000000, 0xFFFFFFFF, 0x00F01234]

    def functions(x):
        counts = cl.popcount(x), cl.count_leading_zeros(x), cl.count_leading_zeros(cl.int8(x))
        products = cl.mul_hi(x, x), cl.mul_hi(cl.int32(x), 7), cl.mul_hi(cl.uint8(x), 200)
        return *counts, *products, cl.popcount(cl.int64(cl.int32(x))), cl.byte_permute(x, 0xAB, 0x0124)

    def reference(x):
        counts = x.bit_count(), 32 - x.bit_length(), 8 - (x & 255).bit_length()
        products = x * x >> 32, wrapped(x, cl.int32) * 7 >> 32, (x & 255) * 200 >> 8
        permuted = int.from_bytes(x.to_bytes(4, "little")[:3] + b"\xab", "big")
        return [*counts, *products, (wrapped(x, cl.int32) % 2**64).bit_count(), permuted]

    actual = evaluate(functions, array(values, cl.uint32), out=(cl.int64,) * 8)
    assert np.transpose(actual).tolist() == [reference(x) for x in values]


def test_named_operators():
    names = "floordiv mod bitwise_and bitwise_or bitwise_xor equal not_equal"
    names += " less less_equal greater greater_equal"
    a, b = array([-11, 11, 4], cl.int32), array([4, -4, 4], cl.int32)
    actual = evaluate(
        lambda x, y: (
            *[getattr(cl, name)(x, y) for name in names.split()],
            cl.negative(x),
            cl.bitwise_not(x),
        ),
        a,
        b,
        out=(cl.int32,) * 13,
    )
    references = [getattr(np, name.replace("floordiv", "floor_divide"))(a, b) for name in names.split()]
    np.testing.assert_array_equal(actual, [*references, -a, ~a])
    assert (cl.cdiv(-11, 4), cl.cdiv(11, 4)) == (-2, 3)
