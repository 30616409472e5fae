"""`cl.torch_op`, which registers a kernel as a PyTorch custom operator."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

from cudalang.errors import InvalidValueError, LaunchError, TypeCheckingError
from cudalang.frontend.reads.dependencies import Dependencies
from cudalang.runtime import native
from cudalang.runtime.kernel import Kernel
from cudalang.runtime.launch import launch
from cudalang.tuning import records
from cudalang.tuning.space import SHAPES, ShapeSource, by_name, picker
from cudalang.tuning.tuned_kernel import TunedKernel

_CACHE_TAG = " cudalang "

_operators: dict[str, Any] = {}  # by name
_handed_over: ContextVar[tuple[Any, bool] | None] = ContextVar("handed_over", default=None)


class _Body(NamedTuple):
    """What fills an operator's outputs. Its arguments are the inputs and then the outputs."""

    start: Callable[..., object]
    is_spread: bool  # it is called as `start(*arguments)`, and not as `start(inputs, arguments)`
    may_use_torch: bool = False  # a plain function, which also takes lists

    def bound(self, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Callable[[], object]:
        arguments = inputs + outputs if self.may_use_torch else _without_lists(inputs + outputs)
        return functools.partial(self.start, *(arguments if self.is_spread else (inputs, arguments)))


def torch_op(
    kernel: Kernel | TunedKernel | Callable[..., object],
    *,
    block_count: ShapeSource = None,
    thread_count: ShapeSource = None,
    block_in_cluster_count: ShapeSource = None,
    backward: Callable[..., Any] | None = None,
    mutates: Sequence[str] = (),
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes a shape function a PyTorch operator running `kernel(*inputs, *outputs)`.

    The shape function has type annotations, and only allocates the outputs: a tensor, a tuple, or None.

    Args:
        kernel: A kernel, a tuned kernel, or a host entry or other function that launches kernels on those
            same arguments.
        block_count, thread_count, block_in_cluster_count: For a kernel. Each is a shape, or a function whose
            parameters are named after inputs.
        backward: Returns a gradient, or None, for each tensor input, and a list for a list of tensors. Its
            parameters are named after inputs, `output` and `grad`, the output's gradient. Only those that
            it names are saved for it.
        mutates: The inputs that the kernel writes.
        name: As in "library::operator"; it replaces an earlier operator of that name. By default it comes
            from the shape function's module and name, with a number if that is taken.
    """
    shapes = dict(zip(SHAPES, (block_count, thread_count, block_in_cluster_count), strict=True))
    mutated = [mutates] if isinstance(mutates, str) else list(mutates)

    def decorate(allocate: Callable[..., Any]) -> Any:
        import torch

        from cudalang.interop.torch_gradients import refuse_lost_derivatives, register_backward
        from cudalang.interop.torch_inputs import start_guarded, start_watched

        signature = inspect.signature(allocate, eval_str=True)
        if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in signature.parameters.values()):
            raise InvalidValueError(f"{allocate.__name__} can have no starred or keyword-only parameters")
        names, defaults = list(signature.parameters), allocate.__defaults__ or ()
        body = _body(kernel, shapes, names)
        declared = picker([at for at, name in enumerate(names) if name in mutated])
        supervise = start_watched if body.may_use_torch else start_guarded

        @functools.wraps(allocate)
        def run(*inputs: Any) -> Any:
            inputs += defaults[len(defaults) - (len(names) - len(inputs)) :]  # torch leaves them out
            if handed := _handed_over.get():
                _handed_over.set(None)  # it is not for the operators that this one calls
            result, is_filled = handed or (allocate(*inputs), False)
            several = result if isinstance(result, tuple | list) else () if result is None else (result,)
            if 1 < output_count < len(several):  # torch would crash
                raise InvalidValueError(
                    f"{allocate.__name__} returned {len(several)} outputs, and declares {output_count}"
                )
            if not is_filled:
                supervise(body.bound(inputs, outputs := tuple(several)), inputs, outputs, declared(inputs))
            return result

        run.__signature__ = signature  # type: ignore[attr-defined]
        operator_name = name or _unused_name(allocate)
        operator = torch.library.custom_op(operator_name, run, mutates_args=mutated)
        output_count = len(operator._opoverload._schema.returns)
        if (replaced := _operators.get(operator_name)) is not None:
            replaced._opoverload = functools.partial(_refuse_replaced, operator_name)
            replaced._direct = None
        _operators[operator_name] = operator
        operator.register_fake(allocate)
        refuse_lost_derivatives(operator)
        if backward is not None:
            register_backward(operator, backward, names)
        if native.is_used():
            from cudalang.interop.torch_direct import allow_direct_calls

            allow_direct_calls(operator, allocate, body, functools.partial(_hand_over, operator))
        # It is pickled and copied by name, as a function is.
        vars(operator).update(__module__=allocate.__module__, __reduce_ex__=lambda _: allocate.__qualname__)
        add_to_cache_key(torch.compiler.config, (operator_name, mutated), [allocate, backward])
        return operator

    return decorate


def _hand_over(operator: Any, inputs: tuple[Any, ...], result: Any, is_filled: bool) -> Any:
    """Let the dispatcher convert or refuse the unusual result of a direct call, with nothing run twice."""
    outer = _handed_over.set((result, is_filled))
    try:
        return operator._opoverload(*inputs)
    finally:
        _handed_over.reset(outer)


def _unused_name(allocate: Callable[..., Any]) -> str:
    names = allocate.__module__, allocate.__qualname__
    parts = (re.sub(r"\W", "_", part, flags=re.ASCII) for part in names)
    plain = "cudalang_{}::{}".format(*parts)
    numbered = (f"{plain}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([plain], numbered) if name not in _operators)


def _refuse_replaced(name: str, /, *_: object, **__: object) -> NoReturn:
    raise LaunchError(
        f"this operator was replaced by a later one that is also called {name}",
        "Give each its own name=, or none.",
    )


def add_to_cache_key(config: Any, facts: object, functions: Sequence[Any]) -> None:
    """Add a digest of `functions` to torch.compile's cache key, which has only the operator's name."""
    dependencies, parts = Dependencies(), list(functions)
    for each in parts:
        if isinstance(each, FunctionType):
            dependencies.note_all_that_it_may_read(each)
        elif isinstance(each, functools.partial):
            parts += [each.func, each.args, each.keywords]
        elif inspect.ismethod(each):
            parts += [each.__func__, getattr(each.__self__, "__dict__", None)]
    reads = sorted(records.describe((read.name, read.value)) for read in dependencies.freeze())
    digest = records.digest(records.describe((config.cache_key_tag, facts, parts, reads)))
    config.cache_key_tag = config.cache_key_tag.partition(_CACHE_TAG)[0] + _CACHE_TAG + digest


def _body(kernel: Any, shapes: dict[str, ShapeSource], names: list[str]) -> _Body:
    if isinstance(kernel, Kernel):
        if shapes["block_count"] is None:
            raise InvalidValueError("torch_op needs a block_count for a kernel")
        return _Body(_launching(kernel, shapes, names), False)
    if not callable(kernel):
        raise TypeCheckingError(f"torch_op needs a kernel or a function, not {kernel!r}")
    if any(shape is not None for shape in shapes.values()):
        raise InvalidValueError(f"{kernel!r} chooses its own launch, so torch_op takes no shapes for it")
    if isinstance(kernel, TunedKernel):
        return _Body(lambda _, arguments: kernel.launch(None, arguments), False)
    return _Body(kernel, True, may_use_torch=not _is_host_entry(kernel))


def _is_host_entry(function: Any) -> bool:
    """A decorator's wrapper has a copy of the entry's attributes, but may do anything."""
    entry = getattr(function, "__cudalang_host__", None)
    return entry is not None and getattr(function, "__wrapped__", None) is entry.definition.function


def _launching(kernel: Kernel, shapes: dict[str, ShapeSource], names: list[str]) -> Callable[..., object]:
    """The functions for shapes stay in Python: they may use all of torch, and state that changes."""
    blocks, threads, cluster = (by_name(what, source, names) for what, source in shapes.items())
    fixed: Any = shapes["thread_count"]
    if shapes["block_in_cluster_count"] is None and not callable(fixed):
        return lambda inputs, arguments: launch(None, blocks(inputs), fixed, kernel, arguments)
    return lambda inputs, arguments: launch(
        None, blocks(inputs), threads(inputs), kernel, arguments, block_in_cluster_count=cluster(inputs)
    )


def _without_lists(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if list not in map(type, values):
        return values
    return tuple([tuple(value) if type(value) is list else value for value in values])
