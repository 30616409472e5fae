"""An operator cannot take a function, so attention's take the number of a place where one is kept."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import guards, variables
from torch._dynamo.comptime import comptime

from cudalang.errors import InvalidValueError, TypeCheckingError, UnsupportedFeatureError
from cudalang.frontend.reads.dependencies import Read, first_change
from cudalang.frontend.reads.static_reads import StaticReads
from cudalang.runtime.tracers import active_tracer

ScoreFunction = Callable[..., Any]


@dataclass
class Loan:
    """The function of an eager call. Only that call and its autograd node keep it alive."""

    function: ScoreFunction
    reads: tuple[Read, ...]


# A loan's place is negative. A traced graph keeps its place for good, and functions that are alike share one.
_loans: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()
_functions: list[ScoreFunction | None] = [None]
_places: dict[Hashable, int] = {}
_lock, _tracing = threading.Lock(), threading.local()


def function_at(place: int) -> ScoreFunction | None:
    return _loans[place].function if place < 0 else _functions[place]


def note_forward(place: int, lse: torch.Tensor) -> None:
    """A graph's place serves many calls, so what each has read goes with the memory of its `lse`."""
    if place > 0:
        lse.untyped_storage().cudalang_reads = _reads_of(_functions[place])


def function_for_backward(place: int, lse: torch.Tensor) -> ScoreFunction | None:
    reads = _loans[place].reads if place < 0 else getattr(lse.untyped_storage(), "cudalang_reads", ())
    if (name := first_change(reads)) is not None:
        raise InvalidValueError(
            f"attention: 'score_mod' reads '{name}', which has changed since the forward pass",
            f"Pass it in 'score_args', or bind it to a parameter of the function with {name}={name}.",
        )
    return function_at(place)


def _reads_of(function: Any) -> tuple[Read, ...]:
    reads = StaticReads()
    reads.note_call(function, ())
    return reads.freeze()


def lend(score_mod: ScoreFunction | None) -> tuple[int, Loan | None]:
    """Return the function's place, and what must live as long as it is used."""
    if score_mod is None:
        return 0, None
    if torch.compiler.is_dynamo_compiling():
        comptime(_guard_and_keep)
        return _place_just_kept(), None
    if torch.compiler.is_compiling() or active_tracer() or torch._C._are_functorch_transforms_active():
        return _keep(score_mod, is_guarded=False), None
    loan = Loan(score_mod, _reads_of(score_mod) if torch.is_grad_enabled() else ())
    _loans[-id(loan)] = loan
    return -id(loan), loan


def _keep(function: ScoreFunction, is_guarded: bool) -> int:
    """A guarded graph runs only with the modules that it was traced with, so it need not keep them alive."""
    with _lock:
        if (place := _places.setdefault((_key(function), is_guarded), len(_functions))) == len(_functions):
            _functions.append(_copy(function, is_guarded))
    return place


def _is_plain_function(value: Any, outer: tuple[Any, ...]) -> bool:
    """Whether it is a function with no attributes. `outer` has the functions that hold it."""
    return type(value) is FunctionType and not vars(value) and value not in outer


def _held_by(function: Any) -> tuple[Any, ...]:
    cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
    return cells, function.__defaults__, tuple((function.__kwdefaults__ or {}).items())


def _function_of(code: Any, globals_: Any, cells: Any, defaults: Any, keywords: Any) -> FunctionType:
    function = FunctionType(code, globals_, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = dict(keywords or ()) or None
    return function


def _key(value: Any, outer: tuple[Any, ...] = ()) -> Hashable:
    """Equal for values that are alike. Where it has an address, the copy keeps that object alive."""
    if isinstance(value, torch.nn.Module):
        return weakref.ref(value)
    if isinstance(value, (int, float, str)):
        return id(type(value)), repr(value)
    if type(value) is tuple:
        return tuple(_key(each, outer) for each in value)
    if isinstance(value, MethodType):
        return MethodType, id(value.__func__), _key(value.__self__, outer)
    if type(value) is functools.partial:
        return functools.partial, _key((value.func, value.args, *value.keywords.items()), outer)
    if _is_plain_function(value, outer):
        return id(value.__code__), id(value.__globals__), _key(_held_by(value), (*outer, value))
    return id(value)


def _copy(value: Any, is_weak: bool, outer: tuple[Any, ...] = ()) -> Any:
    """A function that is alike, and stays so if the original's variables are assigned."""
    if isinstance(value, torch.nn.Module):
        return weakref.proxy(value) if is_weak else value
    if type(value) is tuple:
        return tuple(_copy(each, is_weak, outer) for each in value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copy(value.__self__, is_weak, outer))
    if _is_plain_function(value, outer):
        return _function_of(
            value.__code__, value.__globals__, *_copy(_held_by(value), is_weak, (*outer, value))
        )
    return value


def _guard_and_keep(context: Any) -> None:
    """Dynamo runs this as it traces `lend`. By itself it guards a function's code, but not what it holds."""
    variable = context.get_local("score_mod")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    function = _guarded_value(variable, tracer.output)
    for read in _reads_of(function):
        if _is_assigned_by(tracer, read):
            raise UnsupportedFeatureError(
                f"attention: 'score_mod' reads '{read.name}', which the compiled code has assigned",
                "Pass it in 'score_args'.",
            )
    _tracing.place = _keep(function, is_guarded=True)


def _is_assigned_by(tracer: Any, read: Read) -> bool:
    """Dynamo makes an assignment only after its graph has run, so the kernel would get the old value."""
    effects = tracer.output.side_effects
    if isinstance(read.owner, dict):
        return read.name in tracer.symbolic_globals
    name = "cell_contents" if isinstance(read.owner, CellType) else read.name
    return read.owner in effects and bool(effects.has_pending_mutation_of_attr(effects[read.owner], name))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_just_kept() -> int:
    return int(_tracing.place)


def _guarded_value(variable: Any, graph: Any) -> Any:
    """Return the object that one of Dynamo's variables stands for."""
    if variable is None:
        return None
    variable = variable.realize()
    if variable.source is not None and not isinstance(variable, variables.NestedUserFunctionVariable):
        value = variable.source.get_value({"G": graph.root_tx.f_globals, "L": graph.root_tx.f_locals}, {}, {})
        key = _key(value)

        def score_mod_match(builder: Any, guard: Any) -> None:
            reason = [f"{guard.name} is the score_mod that was traced, or holds the same values"]
            builder.get_guard_manager(guard).add_lambda_guard(lambda new: _key(new) == key, reason, None)

        guards.install_guard(variable.source.make_guard(score_mod_match))
        return value
    if isinstance(variable, variables.NestedUserFunctionVariable):  # which the traced code has defined
        cells = [graph.side_effects.load_cell(each) for each in getattr(variable.closure, "items", ())]
        held = [_guarded_value(each, graph) for each in (*cells, variable.defaults, variable.kwdefaults)]
        return _function_of(variable.get_code(), variable.f_globals, held[:-2], *held[-2:])
    if isinstance(variable, variables.TupleVariable):
        return tuple(_guarded_value(each, graph) for each in variable.items)
    if isinstance(variable, variables.ConstDictVariable):
        return {
            key.vt.as_python_constant(): _guarded_value(each, graph) for key, each in variable.items.items()
        }
    if isinstance(variable, variables.FunctoolsPartialVariable):
        keywords = {name: _guarded_value(each, graph) for name, each in variable.keywords.items()}
        arguments = [_guarded_value(each, graph) for each in variable.args]
        return functools.partial(_guarded_value(variable.func, graph), *arguments, **keywords)
    if isinstance(variable, variables.UserMethodVariable):
        return MethodType(variable.fn, _guarded_value(variable.obj, graph))
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr(graph)
    if isinstance(variable, variables.TensorVariable):
        raise TypeCheckingError("attention: 'score_mod' cannot capture a tensor", "Pass it in 'score_args'.")
    return variable.as_python_constant()
