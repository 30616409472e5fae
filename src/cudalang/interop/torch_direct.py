"""Describes an operator to operators.c, which skips torch's dispatcher when nothing could tell."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef
from torch.compiler import is_dynamo_compiling

from cudalang.interop.torch_inputs import protects, refuse_write
from cudalang.runtime import writes
from cudalang.runtime.native import torch_accessors, torch_modes
from cudalang.runtime.native._launcher import call_operator

_TYPES = {
    "Tensor": torch.Tensor,
    "int": int,
    "SymInt": int,
    "float": float,
    "bool": bool,
    "str": str,
    "ScalarType": torch.dtype,
    "Device": torch.device,
}
_SCHEMA_TYPE = re.compile(r"(Optional\[)?(List\[)?(Optional\[)?(\w+)\]*")
# A rule for one of these keys would run in a plain call. Other keys need a mode or a special tensor.
_PLAIN_KEYS = "CPU CUDA AutocastCPU AutocastCUDA BackendSelect CompositeExplicitAutogradNonFunctional".split()


class Torch(NamedTuple):
    """What all operators share."""

    dispatch: bytes
    accessors: bytes
    tensor: type
    parameter: type
    registered: set[str]  # each rule of torch.library, as "library/operator/key"
    guard: ContextVar[Any]
    guard_type: type
    protects: Callable[..., bool]
    refuse_write: Callable[..., None]
    get_dynamo_callback: Callable[[], object]


class Input(NamedTuple):
    name: str
    item_type: type | None  # None if only the dispatcher converts it
    is_optional: bool
    is_list: bool
    may_hold_none: bool
    is_mutated: bool


class Direct(NamedTuple):
    shared: Torch
    parameters: tuple[Input, ...]
    defaults: tuple[Any, ...]
    output_count: int  # -1 for a list
    rules: tuple[str, ...]  # any of which needs the dispatcher, once it is registered
    allocate: Callable[..., Any]
    start: Callable[..., object]
    is_spread: bool
    may_use_torch: bool
    hand_over: Callable[..., Any]


class DirectOperator(CustomOpDef):  # type: ignore[misc]
    _direct: Direct | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile reads this method, so it cannot be in C.
        if is_dynamo_compiling() or (result := call_operator(self._direct, args, kwargs)) is NotImplemented:
            return self._opoverload(*args, **kwargs)
        return result

    def register_kernel(self, *args: Any, **kwargs: Any) -> Any:
        self._direct = None  # a kernel for every device takes the place of ours, and adds no rule
        return super().register_kernel(*args, **kwargs)


def allow_direct_calls(
    operator: Any,
    allocate: Callable[..., Any],
    body: tuple[Callable[..., object], bool, bool],
    hand_over: Callable[..., Any],
) -> None:
    """Let `operator` skip the dispatcher, if C knows its types and this version of torch."""
    schema, defaults = operator._opoverload._schema, allocate.__defaults__ or ()
    parameters, output_count = tuple(map(_input, schema.arguments)), _output_count(schema)
    shared = _shared()
    if not shared or output_count is None or not all(map(_suits, parameters[::-1], defaults[::-1])):
        return
    keys = _PLAIN_KEYS if schema.is_mutable else [*_PLAIN_KEYS, "ADInplaceOrView"]
    rules = tuple(f"{operator._namespace}/{operator._name}/{key}" for key in keys)
    operator._direct = Direct(shared, parameters, defaults, output_count, rules, allocate, *body, hand_over)
    operator.__class__ = DirectOperator


def _input(argument: Any) -> Input:
    if not (parts := _SCHEMA_TYPE.fullmatch(str(argument.real_type))):
        return Input(argument.name, None, False, False, False, argument.is_write)
    is_optional, is_list, may_hold_none = map(bool, parts.groups()[:3])
    item_type = _TYPES.get(parts[4])
    return Input(argument.name, item_type, is_optional, is_list, may_hold_none, argument.is_write)


def _suits(parameter: Input, default: object) -> bool:
    """Tell whether Python and torch agree on which values equal this default."""
    types = (int, float) if parameter.item_type is float else (parameter.item_type,)
    return default is None or (type(default) in types and not parameter.is_list)


def _output_count(schema: Any) -> int | None:
    types = [str(each.type) for each in schema.returns]
    return -1 if types == ["List[Tensor]"] else len(types) if set(types) <= {"Tensor"} else None


@functools.cache
def _shared() -> Torch | None:
    accessors = torch_accessors.find(torch)
    dispatch = torch_accessors.without_modes(torch_modes.describe_dispatch, torch)
    registered = getattr(torch.library, "_impls", None)
    if not accessors or not dispatch or type(registered) is not set:
        return None
    guarding = writes.guard, writes.Guard, protects, refuse_write
    callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
    return Torch(dispatch, accessors, torch.Tensor, torch.nn.Parameter, registered, *guarding, callback)
