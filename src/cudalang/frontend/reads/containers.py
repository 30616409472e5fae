"""Lists what a container holds just now, so that it can be compared later."""

from __future__ import annotations

import array
import ctypes
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import numpy as np

from cudalang.weak import cached_by_class

Lister = Callable[[Any], tuple[Any, ...]]


def _of_array(values: Any) -> tuple[Any, ...]:
    data = values.tolist() if values.dtype.hasobject else values.tobytes()
    return values.dtype, values.shape, *(values.flat if values.dtype == object else [data])


def _of_buffer(buffer: Any) -> tuple[Any, ...]:
    try:
        return (bytes(buffer),)
    except ValueError:  # a memoryview that was released
        return ()


def _of_tensor(tensor: Any) -> tuple[Any, ...]:
    """List a tensor's contents. On a GPU use its version counter, as fetching would stall each launch."""
    try:
        import torch

        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    except (TypeError, RuntimeError):
        data = None if tensor.is_inference() else tensor._version
    return tensor.dtype, tuple(tensor.shape), data


DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
# A subclass's own methods are not called: what they read is watched like any other code's.
_LISTERS: dict[Any, Lister] = {
    OrderedDict: lambda items: (*OrderedDict.keys(items), *OrderedDict.values(items)),
    dict: lambda items: (*dict.keys(items), *dict.values(items)),
    MappingProxyType: lambda items: (*items, *items.values()),
    list: lambda items: (*list.__iter__(items),),
    deque: lambda items: (*deque.__iter__(items),),
    set: lambda items: (frozenset(items),),
    DICT_VIEWS: tuple,
    (np.ndarray, np.void): _of_array,
    _BUFFERS: _of_buffer,
    ContextVar: lambda variable: (variable.get(None),),
    weakref.ref: lambda reference: (weakref.ref.__call__(reference),),
}


def lister_of(value: object) -> Lister | None:
    """Return the function that lists a mutable container's items, or None for any other value."""
    cls: type = type(value)
    return _lister_of_class(cls)


@cached_by_class
def _lister_of_class(cls: type) -> Lister | None:
    if any((base.__module__, base.__name__) == ("torch", "Tensor") for base in cls.__mro__):
        return _of_tensor
    return next((lister for kind, lister in _LISTERS.items() if issubclass(cls, kind)), None)


def is_tensor(value: object) -> bool:
    return lister_of(value) is _of_tensor
