"""Python's own functions that iterate, apply operators or call back into the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import typing
from collections.abc import Callable
from typing import Any

from cudalang.errors import TypeCheckingError
from cudalang.frontend import calls, operators, source, structure
from cudalang.frontend.calls import EVALUATED_FUNCTIONS
from cudalang.frontend.dependencies import MISSING
from cudalang.frontend.evaluator import Evaluator, immutable_error
from cudalang.frontend.operators import iterate
from cudalang.ir.protocol import LoopRange, describe


def _range(ev: Evaluator, *bounds: Any) -> range | LoopRange:
    if all(isinstance(bound, int) for bound in bounds) or not 1 <= len(bounds) <= 3:
        return range(*bounds)
    plain = structure.to_plain(bounds)
    if all(isinstance(bound, int) and abs(bound) < 1 << 31 for bound in plain):
        return range(*plain)
    return LoopRange.of(bounds)


def _len(ev: Evaluator, value: Any, /) -> Any:
    method = calls.special_method(ev, value, "__len__")
    if method is not None:
        return calls.call(ev, method, value)
    return value.shape[0] if getattr(value, "ndim", 0) else len(value)


def _reversed(ev: Evaluator, iterable: Any, /) -> Any:
    return iterable[::-1] if isinstance(iterable, range) else tuple(reversed(iterate(ev, iterable)))


def _enumerate(ev: Evaluator, iterable: Any, start: Any = 0) -> tuple[Any, ...]:
    return tuple(
        (operators.binary(ev, "add", start, at), item) for at, item in enumerate(iterate(ev, iterable))
    )


def _zip(ev: Evaluator, *iterables: Any, strict: bool = False) -> tuple[Any, ...]:
    return tuple(zip(*(iterate(ev, iterable) for iterable in iterables), strict=strict))


def _reduce(ev: Evaluator, function: Any, iterable: Any, /, *initial: Any) -> Any:
    return functools.reduce(functools.partial(calls.call, ev, function), iterate(ev, iterable), *initial)


def _sum(ev: Evaluator, iterable: Any, /, start: Any = 0) -> Any:
    return _reduce(ev, operator.add, iterable, start)


def _divmod(ev: Evaluator, x: Any, y: Any, /) -> Any:
    for name, receiver, other in (("__divmod__", x, y), ("__rdivmod__", y, x)):
        if (method := calls.special_method(ev, receiver, name)) is not None:
            return calls.call(ev, method, receiver, other)
    return divmod(x, y)


def _replace(ev: Evaluator, instance: Any, /, **changes: Any) -> Any:
    if not structure.is_frozen_dataclass(type(instance)):
        raise TypeCheckingError(f"replace() needs a frozen dataclass, not {describe(instance)}")
    kept = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
    return calls.construct(ev, type(instance), (), kept | changes)


def _getattr(ev: Evaluator, owner: Any, name: str, /, *default: Any) -> Any:
    if default and not _hasattr(ev, owner, name):
        return default[0]
    return calls.read_attribute(ev, owner, name)


def _hasattr(ev: Evaluator, owner: Any, name: str, /) -> bool:
    if hasattr(type(owner), name):
        return True
    calls.note_attribute(ev, owner, name, getattr(owner, name, MISSING))
    return hasattr(owner, name)


def _set_field(ev: Evaluator, instance: Any, name: str, value: Any, /) -> None:
    if ev.under_construction.get(id(instance)) is not ev.ctx.region:
        raise immutable_error("outside the straight-line code of its initializer, a dataclass")
    object.__setattr__(instance, name, value)


def _super(ev: Evaluator, *arguments: Any) -> Any:
    if not arguments:
        parameters = source.find_node(ev.frame.scope.function).args
        names = ["__class__", *(parameter.arg for parameter in parameters.posonlyargs + parameters.args)]
        arguments = tuple(map(ev.look_up, names[:2]))
    return super(*arguments)


def _context_manager(ev: Evaluator, function: Any, /) -> Callable[..., calls.GeneratorManager]:
    return lambda *arguments, **keywords: calls.GeneratorManager(function, arguments, keywords)


def _named(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    return lambda ev, *operands: method(ev, name, *operands)


EVALUATED_FUNCTIONS.update(
    {
        range: _range,
        len: _len,
        reversed: _reversed,
        enumerate: _enumerate,
        zip: _zip,
        sum: _sum,
        divmod: _divmod,
        getattr: _getattr,
        hasattr: _hasattr,
        super: _super,
        iter: lambda ev, iterable, /: tuple(iterate(ev, iterable)),
        tuple: lambda ev, iterable=(), /: tuple(iterate(ev, iterable)),
        list: lambda ev, iterable=(), /: iterate(ev, iterable),
        map: lambda ev, function, *iterables: tuple(
            calls.call(ev, function, *x) for x in _zip(ev, *iterables)
        ),
        any: lambda ev, iterable, /: operators.combine(ev, "or", iterate(ev, iterable)),
        all: lambda ev, iterable, /: operators.combine(ev, "and", iterate(ev, iterable)),
        bool: lambda ev, value=False, /: operators.as_value(ev, operators.truth(ev, value)),
        abs: _named(operators.unary, "abs"),
        object.__setattr__: _set_field,
        contextlib.contextmanager: _context_manager,
        dataclasses.replace: _replace,
        functools.partial: lambda ev, function, /, *rest, **named: functools.partial(
            function, *rest, **named
        ),
        functools.reduce: _reduce,
        typing.cast: lambda ev, typ, val: val,
        operator.not_: operators.logical_not,
        operator.truth: lambda ev, value, /: operators.as_value(ev, operators.truth(ev, value)),
        operator.contains: operators.contains,
        operator.getitem: operators.get_item,
        operator.setitem: operators.set_item,
        **{
            getattr(operator, name): _named(operators.unary, name) for name in ("neg", "pos", "invert", "abs")
        },
        **{
            getattr(operator, f"__{name}__"): _named(operators.binary, name)
            for name in operators.BINARY_NAMES + operators.COMPARISON_NAMES
        },
    }
)
