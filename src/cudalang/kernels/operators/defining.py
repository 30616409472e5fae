"""What the library's operators share."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable
from types import NoneType
from typing import Any, get_args

import numpy as np
import torch

from cudalang.errors import TypeCheckingError, UnsupportedFeatureError
from cudalang.interop.torch_gradients import refuse_lost_derivatives, register_backward
from cudalang.interop.torch_operator import add_to_cache_key
from cudalang.version import VERSION

# By a parameter's annotation: what to call it, and the types that it accepts.
_KINDS: dict[Any, tuple[str, tuple[type, ...]]] = {
    torch.Tensor: ("a tensor", (torch.Tensor,)),
    float: ("a number", (numbers.Real, torch.SymFloat, torch.SymInt)),
    int: ("an int", (numbers.Integral, torch.SymInt)),
    bool: ("a bool", (numbers.Integral, np.bool_, torch.SymBool)),
    str: ("a string", (str,)),
    NoneType: ("None", (NoneType,)),
}


def operator(
    run: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes an annotated shape function the operator `cudalang::name`.

    `run` takes the same inputs, checks them, and allocates and fills the outputs. The shape function stands
    in for it on tensors without data. `backward` is as for `cl.torch_op`.
    """

    def decorate(shapes: Callable[..., Any]) -> Any:
        signature, name = inspect.signature(shapes, eval_str=True), f"cudalang::{shapes.__name__.lstrip('_')}"
        body: Any = functools.wraps(shapes)(lambda *inputs: run(*inputs))
        body.__signature__ = signature
        result = torch.library.custom_op(name, body, mutates_args=())
        result.register_fake(shapes)
        refuse_lost_derivatives(result)
        if backward is None:
            result.register_autograd(functools.partial(_refuse_derivative, name))
        else:
            register_backward(result, backward, list(signature.parameters))
        add_to_cache_key(torch.compiler.config, (name, VERSION), [shapes, backward])
        return result

    return decorate


def _refuse_derivative(name: str, *_: Any) -> None:
    raise UnsupportedFeatureError(
        f"there is no second derivative through operator {name}", "Leave out create_graph."
    )


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse arguments that the annotations rule out. torch would take a parameter for a plain number."""
    parameters = inspect.signature(function, eval_str=True).parameters
    title, names, rules = function.__name__, list(parameters), {}
    for name, parameter in parameters.items():
        options = get_args(parameter.annotation) or [parameter.annotation]
        if all(each in _KINDS for each in options):
            words, types = zip(*(_KINDS[each] for each in options), strict=True)
            rules[name] = " or ".join(words), sum(types, ())

    def call(*args: Any, **keywords: Any) -> Any:
        for name, value in (*zip(names, args, strict=False), *keywords.items()):
            if name in rules and not isinstance(value, rules[name][1]):
                raise TypeCheckingError(
                    f"{title}: '{name}' must be {rules[name][0]}, not {type(value).__name__}"
                )
        return function(*args, **keywords)

    return call


def autocast(*tensors: Any) -> list[Any]:
    """Round operands as autocast does those of torch's own products. None stays None."""
    return [each.to(_autocast_type(each)) if isinstance(each, torch.Tensor) else each for each in tensors]


def _autocast_type(tensor: torch.Tensor) -> torch.dtype:
    device, is_eligible = tensor.device.type, tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    is_on = is_eligible and not tensor.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else tensor.dtype


def row_major_like(tensor: torch.Tensor) -> torch.Tensor:
    """For a shape function: what `cl.empty_like` allocates."""
    return tensor.new_empty(tensor.shape)
