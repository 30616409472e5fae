"""Python's operators, truth and iteration, on any mix of compile-time and run-time values."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from cudalang.errors import InvalidValueError, RecursionLimitError, TypeCheckingError
from cudalang.frontend import native, structure
from cudalang.frontend.calls import call, special_method
from cudalang.frontend.evaluator import Evaluator, immutable_error
from cudalang.ir import build
from cudalang.ir.nodes import Value
from cudalang.ir.protocol import LoopRange, RuntimeText, RuntimeValue, describe

MAX_UNROLL = 100_000
_MAX_LITERAL_BITS = 4096

BINARY_NAMES = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
COMPARISON_NAMES = list(_REFLECTED)
_REFLECTED |= {name: "r" + name for name in BINARY_NAMES}
_NUMBERS = (bool, int, float)


def binary(ev: Evaluator, name: str, left: Any, right: Any) -> Any:
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        return _on_literals(name, left, right)
    for method_name, receiver, other in ((name, left, right), (_REFLECTED[name], right, left)):
        if (method := special_method(ev, receiver, f"__{method_name}__")) is not None:
            if (result := call(ev, method, receiver, other)) is not NotImplemented:
                return result
    if name == "ne" and (special_method(ev, left, "__eq__") or _compares_by_fields(left, right)):
        return logical_not(ev, binary(ev, "eq", left, right))
    if name == "eq" and _compares_by_fields(left, right):
        return _all_equal(ev, left, right)
    if isinstance(left, RuntimeText) or isinstance(right, RuntimeText):
        raise TypeCheckingError("an f-string with run-time values can only be printed")
    if name == "mul" and isinstance(left, tuple | list) and isinstance(right, int):
        _check_unroll(len(left) * right)
    try:
        return native.run(getattr(operator, f"__{name}__"), left, right)
    except TypeCheckingError as error:
        if "operand type" in error.message or "not supported between" in error.message:
            raise TypeCheckingError(
                f"cannot apply {name} to {describe(left)} and {describe(right)}"
            ) from None
        raise


def _on_literals(name: str, left: Any, right: Any) -> Any:
    grows = (name == "pow" and abs(left) > 1) or (name == "lshift" and left != 0)
    if grows and isinstance(left, int) and isinstance(right, int) and right > _MAX_LITERAL_BITS:
        raise InvalidValueError(f"this literal would have more than {_MAX_LITERAL_BITS} bits")
    result = native.run(getattr(operator, f"__{name}__"), left, right)
    if isinstance(result, complex):
        raise InvalidValueError(f"{left} ** {right} is a complex number")
    return result


def _compares_by_fields(left: object, right: object) -> bool:
    if isinstance(left, tuple) and isinstance(right, tuple):
        return True
    by_fields = type(left) is list or native.is_generated(native.find_in_class(type(left), "__eq__"))
    return type(left) is type(right) and by_fields


def _all_equal(ev: Evaluator, left: Any, right: Any) -> Any:
    if not isinstance(left, tuple | list):
        names = [name for name, field in left.__dataclass_fields__.items() if field.compare]
        left, right = ([getattr(instance, name) for name in names] for instance in (left, right))
    if len(left) != len(right):
        return False
    pairs = zip(left, right, strict=True)
    return combine(ev, "and", (binary(ev, "eq", ev.lift(a), ev.lift(b)) for a, b in pairs))


def combine(ev: Evaluator, opcode: str, conditions: Iterable[object]) -> Any:
    """The "and" or "or" of conditions that have no side effects."""
    decisive = opcode == "or"
    unknown = []
    for condition in conditions:
        outcome = truth(ev, condition)
        if outcome is decisive:
            return decisive
        if isinstance(outcome, Value):
            unknown.append(outcome)
    if not unknown:
        return not decisive
    return ev.semantics.wrap(functools.reduce(functools.partial(build.binary, opcode), unknown))


def unary(ev: Evaluator, name: str, operand: Any) -> Any:
    if (method := special_method(ev, operand, f"__{name}__")) is not None:
        return call(ev, method, operand)
    return native.run(getattr(operator, name), operand)


def truth(ev: Evaluator, value: Any) -> bool | Value:
    if isinstance(value, RuntimeValue):
        return ev.semantics.truth(value)
    if (method := special_method(ev, value, "__bool__") or special_method(ev, value, "__len__")) is not None:
        return truth(ev, call(ev, method, value))
    if isinstance(value, LoopRange | RuntimeText):
        raise TypeCheckingError("the truth of this value is not known at compile time")
    return bool(native.run(bool, value))


def negate(condition: bool | Value) -> bool | Value:
    return not condition if isinstance(condition, bool) else build.binary("xor", condition, True)


def as_value(ev: Evaluator, condition: bool | Value) -> Any:
    return condition if isinstance(condition, bool) else ev.semantics.wrap(condition)


def logical_not(ev: Evaluator, value: Any) -> Any:
    return as_value(ev, negate(truth(ev, value)))


def contains(ev: Evaluator, container: Any, item: Any) -> Any:
    if (method := special_method(ev, container, "__contains__")) is not None:
        return as_value(ev, truth(ev, call(ev, method, container, item)))
    if not structure.holds_run_time_value((container, item)) and not isinstance(container, LoopRange):
        return native.run(operator.contains, structure.to_plain(container), structure.to_plain(item))
    return combine(ev, "or", (binary(ev, "eq", item, member) for member in iterate(ev, container)))


def get_item(ev: Evaluator, container: Any, index: Any) -> Any:
    if (method := special_method(ev, container, "__getitem__")) is not None:
        return call(ev, method, container, index)
    if not isinstance(container, RuntimeValue):
        parts = (index.start, index.stop, index.step) if isinstance(index, slice) else index
        if structure.holds_run_time_value(parts) or isinstance(container, LoopRange):
            raise TypeCheckingError(
                f"{describe(container)} exists only at compile time, so it needs a compile-time index",
                "Loop with cl.static_iter, put the numbers in a cl.Vector, or pass an array as an argument.",
            )
        if hasattr(container, "__dlpack__") and not isinstance(container, np.ndarray):
            raise TypeCheckingError("a kernel cannot read a captured tensor", "Pass it as an argument.")
        index = structure.to_plain(index)
    return native.run(operator.getitem, container, index)


def set_item(ev: Evaluator, container: Any, index: Any, value: Any) -> None:
    if (method := special_method(ev, container, "__setitem__")) is not None:
        call(ev, method, container, index, value)
    elif isinstance(container, RuntimeValue):
        native.run(operator.setitem, container, index, value)
    else:
        raise immutable_error(f"a compile-time {type(container).__name__}")


def iterate(ev: Evaluator, iterable: Any) -> list[Any]:
    """The items of something whose length is known at compile time."""
    if isinstance(iterable, LoopRange):
        raise TypeCheckingError(
            "a run-time range can only be the iterable of a `for` statement",
            "Use a compile-time bound here, or write the loop out.",
        )
    if (method := special_method(ev, iterable, "__iter__")) is not None:
        iterable = call(ev, method, iterable)
    elif special_method(ev, iterable, "__getitem__"):
        raise TypeCheckingError(f"{describe(iterable)} needs an __iter__ method that returns iter(a_tuple)")
    elif isinstance(iterable, Iterable) and hasattr(iterable, "__next__"):
        raise TypeCheckingError(
            "an iterator from outside the kernel would be used up by compiling it", "Make it a tuple."
        )
    return [ev.lift(item) for item in native.run(bounded_tuple, iterable)]


def bounded_tuple(iterable: Iterable[Any]) -> tuple[Any, ...]:
    items = tuple(itertools.islice(iterable, MAX_UNROLL + 1))
    _check_unroll(len(items))
    return items


def _check_unroll(count: int) -> None:
    if count > MAX_UNROLL:
        raise RecursionLimitError(f"cannot unroll more than {MAX_UNROLL:,} items", "Use a run-time loop.")
