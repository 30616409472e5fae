"""Public names: inline PTX, raw intrinsics and libdevice."""

from cudalang.ops.foreign import foreign_function, libdevice
from cudalang.ops.inline_ptx import inline_ptx, ptx_comment
from cudalang.ops.nvvm import nvvm

# The spellings of cuda.lang.
_inline_ptx, _libdevice, _nvvm = inline_ptx, libdevice, nvvm

__all__ = [
    "_inline_ptx",
    "_libdevice",
    "_nvvm",
    "foreign_function",
    "inline_ptx",
    "libdevice",
    "nvvm",
    "ptx_comment",
]
