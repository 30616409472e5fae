"""Sends a call of a library function to its host entry, or to its torch operator if torch must see it.

It does not import torch: without torch there are no tensors.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from cudalang.host.entry import HostEntry
from cudalang.host.gradients import without_gradient
from cudalang.runtime import native
from cudalang.runtime.tracers import active_tracer, imported_torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ONLY_FOR_ENTRIES = ("out", "stream", "epilogue")


def library_function(function: _Function) -> _Function:
    """As `cl.host_entry`, but calls that torch must see go to the function of that name in `operators`.

    That one reaches the entry through `entry_of`.
    """
    entry, name = HostEntry(function), function.__name__
    plain = native.in_front_of_entry(entry, without_gradient)

    def route(*args: Any, **keywords: Any) -> Any:
        if not _needs_operator(args, keywords):
            return plain(*args, **keywords)
        from cudalang.kernels import operators

        kept = {key: value for key, value in keywords.items() if key not in _ONLY_FOR_ENTRIES}
        return getattr(operators, name)(*args, **kept)

    # C makes the calls that it knows, unless they need a gradient or are being traced.
    quick = native.in_front_of_entry(entry, lambda _: route)

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        torch = sys.modules.get("torch")
        if hasattr(torch, "compile") and _changes_calls(torch):
            return route(*args, **keywords)
        return quick(*args, **keywords)

    # Dynamo limits how often it compiles one code object, so each function gets its own.
    call.__code__ = call.__code__.replace()  # type: ignore[attr-defined]
    vars(call).update(__cudalang_host__=entry, _plain=plain)
    return cast(_Function, call)


def entry_of(function: _Function) -> _Function:
    """The host entry behind a library function, which never goes through an operator."""
    return cast(_Function, vars(function)["_plain"])


def _changes_calls(torch: Any) -> Any:
    return torch.compiler.is_dynamo_compiling() or torch._C._is_any_autocast_enabled()


def _needs_operator(args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    torch, values = imported_torch(), (*args, *keywords.values())
    if torch is None or any(keywords.get(key) is not None for key in _ONLY_FOR_ENTRIES):
        return False
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    others = [each for each in values if not isinstance(each, (torch.Tensor, int, float))]
    if not tensors or any(getattr(each, "ndim", 0) for each in others):
        return False
    if _changes_calls(torch) or active_tracer() is not None or torch._C._are_functorch_transforms_active():
        return True
    is_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta for each in tensors)
    return not is_plain or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
