import math

import numpy as np
import pytest

import cudalang as cl
from support import array, evaluate

X = np.linspace(0.05, 2.9, 40)
REFERENCES = {
    name: getattr(np, name) for name in "exp exp2 log log2 sin cos tan sinh cosh tanh sqrt".split()
} | {
    "rsqrt": lambda x: x**-0.5,
    "rcp": lambda x: 1 / x,
    "erf": np.vectorize(math.erf),
}
# Four units in the last place; one for the types that are rounded from float32.
TOLERANCES = {cl.float16: 2**-10, cl.bfloat16: 2**-7, cl.float32: 4 * 2**-23, cl.float64: 4 * 2**-52}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_elementary_functions(dtype):
    def functions(x):
        return (*[getattr(cl, name)(x) for name in REFERENCES], cl.atan2(x, 1.5), x**1.25, cl.sincos(x)[1])

    x = array(X, dtype)
    exact = x.astype(np.float64)
    expected = [*(f(exact) for f in REFERENCES.values()), np.arctan2(exact, 1.5), exact**1.25, np.cos(exact)]
    actual = evaluate(functions, x, out=(cl.float64,) * len(expected))
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["exp", "log", "log2", "sin", "cos", "tan", "tanh", "sqrt", "rsqrt", "rcp"])
def test_approximations(name):
    x = array(X / 2.5, cl.float32)
    actual = evaluate(lambda value: getattr(cl, name)(value, approx=True), x, out=cl.float32)
    bound = 2**-10 if name == "tanh" else 2**-18
    np.testing.assert_allclose(actual, REFERENCES[name](x.astype(np.float64)), rtol=bound, atol=2**-20)


def test_approximate_power_and_division():
    x = array(X, cl.float32)
    actual = evaluate(
        lambda a: (cl.pow(a, 1.5, approx=True), cl.truediv(3, a, approx=True)), x, out=(cl.float32,) * 2
    )
    np.testing.assert_allclose(actual, [x**1.5, 3 / x], rtol=2**-18)


def test_math_module():
    names = "acos asin asinh atan atanh cbrt erfc expm1 gamma log10 log1p degrees radians fabs".split()

    def functions(x):
        return (
            *[getattr(math, name)(x) for name in names],
            math.log(x, 3),
            math.hypot(x, 2),
            math.ldexp(x, 3),
        )

    x = X / 3
    actual = evaluate(functions, x, out=(cl.float64,) * (len(names) + 3))
    np.testing.assert_allclose(np.transpose(actual), [functions(value) for value in x], rtol=1e-14)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_classification(dtype):
    smallest = 2.0**dtype.format.min_exponent
    x = array([math.nan, -math.inf, 0.0, smallest / 2, -smallest, 1.0], dtype)
    actual = evaluate(
        lambda a: (cl.isnan(a), cl.isinf(a), cl.isfinite(a), cl.isnormal(a)), x, out=(cl.int32,) * 4
    )
    assert np.array(actual).tolist() == [
        [1, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0],
        [0, 0, 1, 1, 1, 1],
        [0, 0, 0, 0, 1, 1],
    ]
