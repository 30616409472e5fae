"""Turns what ptxas reports about lost speed into warnings, each with a remedy."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cudalang.backend.ptxas import Assembly
from cudalang.compilation.options import KernelOptions
from cudalang.errors import is_library_file
from cudalang.ir.nodes import Function

_FEWER_VALUES = (
    "Keep fewer values live (smaller tiles, less unrolling), or allow more registers: "
    "see max_registers_per_thread, min_blocks_per_sm and the number of threads"
)
# By a phrase of ptxas's note; the first that matches counts.
_WAYS_OUT = {
    "'setmaxnreg' ignored": "Fix the kernel's thread_count, and leave out print, assert and checked=True",
    "call": "Leave out print, assert and checked=True, which call functions, and give tile copies an origin=",
    "insufficient register": _FEWER_VALUES,
    "divergent path": "Run the fence, the products and the commit with no branch between them",
    "registers": "Leave a wgmma's registers alone from its fence until the wait that releases them",
}
_NOISE = re.compile(r"Potential Performance Loss: | (?:in|for) (?:the )?function '\w+'| in line 0$")


def performance_warnings(assembly: Assembly, function: Function, options: KernelOptions) -> Iterator[str]:
    """Yield the warnings for one entry function."""
    name, used = function.name, assembly.resources(function.symbol)
    # Without optimisation ptxas always spills, and the library's kernels are not the user's to change.
    avoidable = options.opt_level > 0 and not is_library_file(function.location.file)
    if used.spill_store_bytes and options._ptx_compiler_warn_on_spills and avoidable:
        largest = function.tiles and function.tiles.describe_largest()
        yield (
            f"{name} spills {used.spill_store_bytes} bytes of registers to local memory, "
            f"with {used.registers} registers a thread. {_FEWER_VALUES}"
            + f". Its largest fragment, {largest}"
            * bool(largest)
        )
    if used.local_bytes and options._ptx_compiler_warn_on_local_memory_usage:
        yield f"{name} uses {used.local_bytes} bytes of local memory"
    for code, note in assembly.performance_notes(function.symbol):
        text = re.sub(r"\bline (\d+)", r"PTX line \1", " ".join(_NOISE.sub("", note).split())).rstrip(".")
        way_out = next((f". {way}" for phrase, way in _WAYS_OUT.items() if phrase in text), "")
        yield f"{name} loses speed, says ptxas ({code}): {text}{way_out}"
