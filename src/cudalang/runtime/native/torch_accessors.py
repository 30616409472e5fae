"""Finds functions with which C reads one of torch's tensors in a third of the time that DLPack takes.

torch's exchange API spends that time on turning the Python object into a C++ handle, and cannot say whether a
view is lazily negated. Most functions here are libtorch's stable C interface. `is_neg` and the place of the
handle are not, so all are used only where they prove to work.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from typing import Any

# In the order of TorchAccessors in interfaces.h.
_FUNCTIONS = (
    *(
        f"aoti_torch_get_{fact}"
        for fact in ("device_type", "device_index", "layout", "dtype", "dim", "sizes", "strides", "data_ptr")
    ),
    "aoti_torch_dtype_element_size",
    "_ZN2at6native6is_negERKNS_6TensorE",  # at::native::is_neg(const at::Tensor&)
)
_HANDLE_OFFSET = object.__basicsize__  # the Python object starts with its at::Tensor, which is one pointer


@functools.cache
def find(torch: Any, device_type: str = "cuda") -> bytes | None:
    """A TorchAccessors for the tensors of this type of device."""
    try:
        library = ctypes.CDLL(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so"), os.RTLD_NOLOAD)
        addresses = [ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _FUNCTIONS]
        codes = library[f"aoti_torch_device_type_{device_type}"](), library.aoti_torch_layout_strided()
        plain = torch.empty(1, device="cpu")
        samples = [plain, plain._neg_view(), torch.nn.Parameter(plain)]
        places = [id(tensor) + _HANDLE_OFFSET for tensor in samples]
        handles = [ctypes.c_void_p.from_address(place).value for place in places]
        if handles != [tensor._cdata for tensor in samples]:
            return None
    except (AttributeError, OSError, RuntimeError):
        return None
    is_negated = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(addresses[-1])
    if list(map(is_negated, places)) != [False, True, False]:
        return None
    return struct.pack(f"{len(addresses)}P2i", *addresses, *codes)
