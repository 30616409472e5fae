"""Decides whether two accesses to arrays can meet. What depends on the arguments is asked of the launch."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import cudalang as cl
from cudalang.abi.expressions import Expression, all_of, apply
from cudalang.ir import hir, weak_numbers
from cudalang.ir.nodes import Operation, Value
from cudalang.isa.instruction import Effects
from cudalang.ops.core.host_expression import at_launch
from cudalang.ops.core.launch_conditions import assume, assume_disjoint
from cudalang.ops.values.array import name_of
from cudalang.tile.device.memory import Window


def may_overlap(first: Operation | None, second: Operation | None) -> bool:
    """Whether arrays of these origins (None: unknown) may overlap. A "no" adds a check to every launch."""
    if first is second or first is None or second is None:
        return True
    if isinstance(first, hir.Parameter) and isinstance(second, hir.Parameter):
        assert first.argument is not None and second.argument is not None
        return not assume_disjoint(first.argument, second.argument)
    return False


def _any_of(*conditions: Expression) -> Expression:
    undecided = [condition for condition in conditions if condition != 0]
    return 1 if 1 in conditions else functools.reduce(functools.partial(apply, "or"), undecided or [0])


def elements_are_apart(array: cl.Array, limits: dict[int, int] | None = None) -> Expression | None:
    """Build the launch's test that no two elements share an address, or None if only the kernel can tell.

    With `limits`, it covers only that many elements on each of those axes.
    """
    layout: list[Any] = [*map(at_launch, array._extents + array._steps)]
    if None in layout:
        return None
    shape, sizes, distances = layout[: array.ndim], [], []
    for axis in range(array.ndim) if limits is None else limits:
        stride, is_positive = layout[array.ndim + axis], array._steps[axis].low >= 0
        sizes.append(shape[axis] if limits is None else apply("min", shape[axis], limits[axis]))
        distances.append(stride if is_positive else apply("max", stride, apply("sub", 0, stride)))
    single = [apply("le", size, 1) for size in sizes]
    spans = [apply("mul", size, distance) for size, distance in zip(sizes, distances, strict=True)]
    rules = [_any_of(single[a], apply("ne", distances[a], 0)) for a in range(len(sizes))]
    for a, b in itertools.combinations(range(len(sizes)), 2):
        nested = apply("le", spans[a], distances[b]), apply("le", spans[b], distances[a])
        rules.append(_any_of(single[a], single[b], *nested))
    return _any_of(all_of(*rules), *(apply("eq", size, 0) for size in shape))


def may_overlap_itself(array: cl.Array) -> bool:
    """Whether two of its elements may share an address, as they do along a stride of zero."""
    holds, name = elements_are_apart(array), name_of(array)
    message = f"some elements of {name} are the same memory, but the code was built for an array without any"
    return holds is None or not assume(f"{name} overlaps itself", holds, message)


def linear_terms(value: Value) -> Counter[Value | None]:
    """An integer as a sum of other values times constants. The key None holds the constant term."""
    terms: Counter[Value | None] = Counter()
    pending, budget = [(value, 1)], 100  # sums may share operands, so there can be very many paths
    while pending:
        value, factor = pending.pop()
        op, budget = value.op, budget - 1
        last = op.operands[-1].constant if op is not None and op.operands else None
        if op is None:
            terms[None] += factor * int(value.constant or 0)
        elif budget <= 0:
            terms[value] += factor
        elif hir.is_binary(op, "add", "sub"):
            pending += zip(op.operands, (factor, factor if op.operator == "add" else -factor), strict=True)
        elif hir.is_binary(op, "mul", "shl") and isinstance(last, int):
            pending.append((op.operands[0], factor * (last if op.operator == "mul" else 1 << last)))
        elif isinstance(op, hir.Convert) and op.no_wrap:
            pending.append((op.operands[0], factor))
        else:
            terms[value] += factor
    return terms


def constant_difference(a: Value, b: Value) -> int | None:
    """`a - b` if it never varies. The same arithmetic, written twice, counts as one value."""
    numbers: dict[Hashable, int] = {}

    @functools.cache
    def number_of(value: Value) -> int:
        op = value.op
        key: Any = value if op else (value.constant, value.dtype)
        if isinstance(op, hir.Binary | hir.Convert | hir.Intrinsic) and op.effects is Effects.NONE:
            name = op.form.ptx if isinstance(op, hir.Intrinsic) else getattr(op, "operator", None)
            key = name, value.dtype, op.results.index(value), *map(number_of, op.operands)
        return numbers.setdefault(key, len(numbers))

    total: Counter[int | None] = Counter()
    for value, sign in (a, 1), (b, -1):
        for term, factor in linear_terms(weak_numbers.exact(value)).items():
            total[None if term is None else number_of(term)] += sign * factor
    constant = total.pop(None, 0)
    return None if any(total.values()) else constant


def keeps_to_a_grid(window: Window, varies: Callable[[Value], bool]) -> bool:
    """Whether two runs of a store miss each other or coincide, so that one thread writes each element."""
    array, extents = window.array, dict(zip(window.axes, window.shape, strict=True))
    if window.rows is not None or any(map(varies, (array._address, *array._extents, *array._steps))):
        return False
    gaps = [_spacing(index.value, varies) for index in window.origin]
    is_spaced = all(not 0 < gap < extents.get(axis, 1) for axis, gap in enumerate(gaps))
    return is_spaced and not may_overlap_itself(array)


def _spacing(value: Value, varies: Callable[[Value], bool]) -> int:
    """A number that divides the difference between any two results of an integer; 0 if it never changes."""
    terms = linear_terms(value).items()
    return math.gcd(*(factor * _own_spacing(term, varies) for term, factor in terms if term and varies(term)))


def _own_spacing(term: Value, varies: Callable[[Value], bool]) -> int:
    loop = term.made_by(hir.For)
    if loop is None or term is not loop.index:
        return term.multiple
    start, _, step = loop.control
    factors = (factor * (part.multiple if part else 1) for part, factor in linear_terms(step).items())
    return math.gcd(_spacing(start, varies), *factors)
