import contextlib
import dataclasses
import enum
import functools
import math
import operator
import typing
from dataclasses import dataclass

import numpy as np
import pytest

import cudalang as cl
from support import assert_like_python, refused, run, zeros


def every_kind_of_parameter(a, /, b, c=3, *rest, d, e=5, **others):
    return a + 2 * b + 3 * c + 5 * sum(rest) + 7 * d + 11 * e + 13 * sum(others.values())


def argument_binding(n):
    first, *middle, last = n, 1, 2, n + 1
    return every_kind_of_parameter(first, d=last, b=2), every_kind_of_parameter(*middle, 3, n, d=1, x=n)


def closures(n):
    def counter(step):
        count = 0

        def advance():
            nonlocal count
            count += step
            return count

        return advance

    tick, late = counter(n), [lambda: k for k in range(3)]  # noqa: B023
    for i in range(n):
        if i % 2:
            tick()
    bound_now = [lambda k=k: k * n for k in range(3)]
    return tick(), late[0](), bound_now[2]()


def recursion_on_constants(n):
    def power(x, exponent):
        return 1 if exponent == 0 else x * power(x, exponent - 1)

    return power(n, 4)


def comprehensions(n):
    products = [i * j * n for i in range(4) if i != 2 for j in (1, i)]
    table = {name: len(name) + n for name in ("a", "bcd")}
    return sum(products), table["bcd"], max(x - n for x in products), len(products)


def builtins_on_values(n):
    pairs = tuple(zip((n, 2), reversed((5, n)), strict=True))
    return (
        min(n, 3, 7),
        max((n, -n)),
        abs(n),
        *divmod(n, -4),
        int(n / 2),
        float(n) * 0.5,
        bool(n),
        round(n / 2),
        n in (1, 5, 7),
        n not in range(2, 4),
        pairs == ((5, 5), (2, 5)),
        all(x > 0 for x in (n, 9 - n)),
        isinstance(n, int) + 2 * isinstance(n, float | tuple),
        typing.cast(int, n),
    )


def standard_library(n):
    scale = functools.partial(operator.mul, 3)
    return (
        functools.reduce(operator.xor, map(scale, (n, 2, 5))),
        math.floor(n / 4) + math.ceil(n / 4) + math.trunc(n / 4),
        math.prod((n, 2, 3)),
        math.copysign(2, n),
        math.sqrt(n * n),
        math.fmod(n, 3),
        (12).bit_length() + math.comb(5, 2),
    )


class Color(enum.Enum):
    RED = 1
    GREEN = 2

    def doubled(self):
        return self.value * 2


@dataclass(frozen=True)
class Point:
    x: int
    y: int = 10

    @property
    def norm(self):
        return abs(self.x) + abs(self.y)

    @classmethod
    def diagonal(cls, size):
        return cls(size, size)

    @staticmethod
    def origin():
        return Point(0, 0)

    def __add__(self, other):
        return dataclasses.replace(self, x=self.x + other.x, y=self.y + other.y)

    def __rmul__(self, factor):
        return Point(self.x * factor, self.y * factor)

    def __neg__(self):
        return -1 * self

    def __getitem__(self, axis):
        return self.x if axis == 0 else self.y

    def __call__(self, t):
        return self.x * t + self.y

    def __bool__(self):
        return self.x != 0


@dataclass(frozen=True)
class Weighted(Point):
    weight: int = dataclasses.field(default_factory=lambda: 2)
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "total", self.__secret() * self.weight)

    def __secret(self):
        return self.x + self.y

    @property
    def norm(self):
        return super().norm * self.weight


class Span(typing.NamedTuple):
    start: int
    stop: int

    def length(self):
        return self.stop - self.start


def classes(n):
    p = Point(n)
    for i in range(n):
        p += Point.diagonal(i) if i % 2 else -Point(1)
    q = 2 * p if p else Point.origin()
    heavy = Weighted(n, y=1)
    span = Span(n, 9) if n < 4 else Span(stop=n, start=0)
    return p.norm, q[n % 2], q(3), p == Point(n), p != q, heavy.norm, heavy.total, span.length()


def enums(n):
    color = Color["GREEN"]
    return n * color.doubled(), Color(1) is Color.RED, len([member.name for member in Color])


@pytest.mark.parametrize(
    "function",
    [
        argument_binding,
        closures,
        recursion_on_constants,
        comprehensions,
        builtins_on_values,
        standard_library,
        classes,
        enums,
    ],
)
def test_means_what_it_means_in_python(function):
    assert_like_python(function, range(-3, 10))


@contextlib.contextmanager
def bracket(log, digit):
    log[0] = log[0] * 10 + digit
    try:
        yield digit + 1
    finally:
        log[0] = log[0] * 10 + digit


@dataclass(frozen=True)
class Marker:
    log: object

    def __enter__(self):
        self[0] = 7
        return self

    def __exit__(self, *exception):
        self[0] = 8

    def __setitem__(self, at, digit):
        self.log[at] = self.log[at] * 10 + digit


def logged(log, n):
    for i in range(2):
        with bracket(log, 1) as digit, Marker(log) as marker:
            if n == i:
                continue
            if n == 2:
                break
            if n == 3:
                return
            marker[0] = digit


@pytest.mark.parametrize("n", range(5))
def test_context_managers_are_left_on_every_path(n):
    actual, expected = zeros(1, cl.int64), zeros(1, cl.int64)
    run(logged, actual, n)
    logged(expected, n)
    assert actual == expected


@dataclass(frozen=True)
class Ring:
    size: cl.Constant[int]
    index: int = 0

    def advanced(self):
        return Ring(self.size, (self.index + 1) % cl.ensure_constant(self.size))


def test_constant_fields_stay_constant_in_a_loop():
    def position(n):
        ring = Ring(3)
        for _ in range(n):
            ring = ring.advanced()
        return ring.index

    assert_like_python(position, range(8))


@dataclass(frozen=True)
class Table:
    values: tuple
    scale: object

    @cl.static_def
    def __init__(self, count, scale):
        object.__setattr__(self, "values", tuple(np.cumsum(range(count)).tolist()))
        object.__setattr__(self, "scale", scale * 2)


@cl.static_def
def polynomial(x, coefficients):
    result = 0
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


def test_compile_time_code_is_plain_python_that_can_emit():
    def mixed(n):
        table = Table(5, n)
        total = polynomial(n, table.values) + table.scale
        for k, name in cl.static_iter(sorted({3: "c", 1: "a"}.items())):
            cl.static_assert(type(k) is int, f"{name} is not plain")
            total += cl.static_eval([n * j for j in range(k)][-1])
        add_total = cl.static_eval(lambda x: x + total if x > 2 else x)
        return add_total(n)

    assert_like_python(mixed, range(6))


def test_run_time_values_describe_themselves_at_compile_time():
    def kernel(x, n):
        v, p, two = cl.Vector(n, n), x.pointer(), cl.int64(2)
        cl.static_assert(isinstance(x, cl.Array) and x.dtype is cl.float32 and x.ndim == 2)
        cl.static_assert(isinstance(n, cl.Scalar) and n.dtype is cl.int32 and n.shape == ())
        cl.static_assert(isinstance(v, cl.Vector) and v.shape == (2,))
        cl.static_assert(isinstance(p, cl.Pointer) and p.memory_space is cl.MemorySpace.GENERIC)
        cl.static_assert(type(two) is int)
        x[0, 0] = cl.current_target().major

    x = zeros((1, 1), cl.float32)
    run(kernel, x, 1)
    assert x[0, 0] == cl.get_compute_capability().major


def test_static_errors():
    def asserts(out):
        cl.static_assert(out.ndim == 2, f"need 2 axes, not {out.ndim}")

    def raises(out):
        out[0] = cl.static_eval({}["missing"])

    def branches_on_run_time_value(out):
        x = out[0]
        out[0] = cl.static_eval(1 if x else 2)

    def not_constant(out):
        cl.ensure_constant((1, out[0]))

    with refused(cl.StaticAssertionError, "need 2 axes, not 1", at="static_assert"):
        run(asserts, zeros(1))
    with refused(cl.StaticEvalError, "KeyError", at="static_eval") as caught:
        run(raises, zeros(1))
    assert isinstance(caught.value.__cause__, KeyError)
    with refused(cl.TypeCheckingError, "only at run time", at="static_eval"):
        run(branches_on_run_time_value, zeros(1))
    with refused(cl.TypeCheckingError, "compile-time value", at="ensure_constant"):
        run(not_constant, zeros(1))


def test_function_decorator():
    @cl.function
    def anywhere(x):
        return x + 1

    @cl.function(host=False)
    def device_only(x):
        return x * 2 if x > 0 else 0

    def kernel(out):
        out[0] = device_only(anywhere(out[0]))

    out = zeros(1)
    run(kernel, out)
    assert (out[0], anywhere(1)) == (2, 2)
    with pytest.raises(cl.TypeCheckingError, match="only be called in a kernel"):
        device_only(1)
