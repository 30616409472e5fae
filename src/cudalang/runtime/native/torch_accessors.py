"""Finds what C needs to read one of torch's tensors in a fraction of the time that DLPack takes.

torch's exchange API spends that time on turning the Python object into a C++ handle, and cannot say whether a
view is lazily negated or has outgrown its storage. Most functions here are libtorch's stable C interface.
`is_neg`, `is_leaf` and the places of a tensor's fields are not, so all are first tried on samples.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import c_size_t as _Word
from typing import Any, TypeVar

_Result = TypeVar("_Result")

# In the order of TorchAccessors in interfaces.h.
_FACTS = ("device_type", "device_index", "dtype", "sizes", "data_ptr")
_FUNCTIONS = (
    *(f"aoti_torch_get_{fact}" for fact in _FACTS),
    "aoti_torch_dtype_element_size",
    "_ZN2at6native6is_negERKNS_6TensorE",  # at::native::is_neg(const at::Tensor&)
    "_ZN2at6native7is_leafERKNS_6TensorE",
)
_HANDLE_OFFSET = object.__basicsize__  # the Python object starts with its at::Tensor, which is one pointer
_LAYOUT_OFFSETS = (56, 64)  # in a TensorImpl; it depends on torch's version
_KIND_MASK = (1 << 40) - 1  # the element type, and the device's type and index


# Parts of torch's objects, as in interfaces.h.
class _Storage(ctypes.Structure):
    _fields_ = (("_", _Word * 2), ("memory", _Word), ("__", _Word * 3), ("size", _Word))


class _Counter(ctypes.Structure):
    _fields_ = (("_", _Word * 2), ("version", ctypes.c_uint32))


class _Tensor(ctypes.Structure):
    _fields_ = (("_", _Word * 2), ("storage", _Word), ("autograd", _Word), ("__", _Word), ("counter", _Word))


class _Layout(ctypes.Structure):
    _fields_ = (("ndim", _Word), ("axes", _Word * 10), ("_", _Word * 2), ("kind", _Word), ("keys", _Word))


def without_modes(probe: Callable[..., _Result], *arguments: Any) -> _Result | None:
    """Call `probe` in a new thread, which has none of torch's modes, such as those of a compiled graph."""
    results: list[_Result] = []
    thread = threading.Thread(target=lambda: results.append(probe(*arguments)))
    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no thread
        thread.start()
        thread.join()
    return next(iter(results), None)


@functools.cache
def find(torch: Any, device_type: str = "cuda") -> bytes | None:
    """Build the TorchAccessors struct for this type of device, or return None if the samples disagree."""
    return without_modes(_try_on_samples, torch, device_type)


def _try_on_samples(torch: Any, device_type: str) -> bytes | None:
    try:
        library = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so"), os.RTLD_NOLOAD)
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        code = library[f"aoti_torch_device_type_{device_type}"]()
        if not _samples_agree(torch, *addresses[-2:]):
            return None
        offset = next((each for each in _LAYOUT_OFFSETS if _has_layout_at(torch, each)), None)
    except (AttributeError, OSError, RuntimeError):
        return None
    return None if offset is None else struct.pack(f"{len(addresses)}P2i", *addresses, code, offset)


def _samples_agree(torch: Any, is_negated: int, is_leaf: int) -> bool:
    """Check the accessors on sample tensors. Each step reads only memory that earlier ones have validated."""
    plain, parameter = torch.empty(3, device="cpu"), torch.nn.Parameter(torch.empty(1, device="cpu"))
    with torch.inference_mode():
        inferred = torch.empty(1, device="cpu")
    samples = [plain, plain._neg_view(), parameter, parameter + 1, inferred]
    places = [id(tensor) + _HANDLE_OFFSET for tensor in samples]
    if [_Word.from_address(place).value for place in places] != [tensor._cdata for tensor in samples]:
        return False
    predicate = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)
    if [list(map(predicate(each), places)) for each in (is_negated, is_leaf)] != [
        [False, True, False, False, False],
        [True, True, True, False, True],
    ]:
        return False
    own, view, needs_gradient, result, inference = (_Tensor.from_address(each._cdata) for each in samples)
    if (own.autograd, inference.counter) != (0, 0) or not (needs_gradient.autograd and result.autograd):
        return False
    memory = plain.untyped_storage()
    if own.storage != memory._cdata or not 1 << 16 < own.counter == view.counter != result.counter:
        return False
    storage, counter = _Storage.from_address(own.storage), _Counter.from_address(own.counter)
    return (storage.memory, storage.size) == (memory.data_ptr(), memory.nbytes()) and all(
        plain.zero_()._version == counter.version == count for count in (1, 2, 3)
    )


def _has_layout_at(torch: Any, offset: int) -> bool:
    plain = torch.empty(3, 7, dtype=torch.float32, device="cpu")
    if (layout := _Layout.from_address(plain._cdata + offset)).ndim != 2:
        return False
    samples = [plain.t(), plain._neg_view(), plain.int(), plain.to("meta"), plain.view(1, 1, 1, 1, 3, 7)]
    turned, negated, integers, meta, long = (_Layout.from_address(each._cdata + offset) for each in samples)
    kinds = [each.kind & _KIND_MASK for each in (layout, turned, integers, meta)]
    return (
        (layout.axes[:2], layout.axes[5:7], long.ndim) == ([3, 7], [7, 1], 6)
        and kinds[0] == kinds[1] not in kinds[2:]
        and layout.keys == turned.keys == torch._C._dispatch_keys(plain).raw_repr() != negated.keys
        and (_Word * 12).from_address(long.axes[0])[:] == [*samples[-1].shape, *samples[-1].stride()]
    )


def accessors_for(array: object) -> bytes | None:
    """Return the accessors if `array` is a plain tensor or parameter. Subclasses may override methods."""
    torch = sys.modules.get("torch")
    return find(torch) if torch and type(array) in (torch.Tensor, torch.nn.Parameter) else None
