"""Combines a thread's values with consecutive elements of an array, atomically and without waiting."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.ir.context import current
from cudalang.isa.gates import SM90
from cudalang.isa.rows import memory as rows
from cudalang.ops.core.builtin import builtin
from cudalang.ops.core.emit import emit, known_space
from cudalang.ops.math.numeric.bits import to_words
from cudalang.ops.math.numeric.conversion import HALVES

COMBINE: dict[str, Any] = {"add": cl.add, "min": cl.minimum, "max": cl.maximum}
DTYPES = (cl.int32, cl.uint32, cl.int64, cl.uint64, cl.float16, cl.bfloat16, cl.float32, cl.float64)
_OPPOSITE = {"min": cl.AtomicOp.MAX, "max": cl.AtomicOp.MIN}


def update(op: str, pointer: Any, values: Any) -> None:
    """The values are at most 16 bytes, and the pointer is a multiple of their size."""
    dtype = values.dtype
    if _has_vector_form(op, pointer, len(values)):
        _update_vector(op, pointer, values)
    elif _needs_swapping(op, dtype):
        together = min(len(values), 2)
        for at in cl.static_iter(range(0, len(values), together)):
            _update_by_swapping(op, pointer + at, values[at : at + together])
    elif dtype.is_float and op != "add":
        for at in cl.static_iter(range(len(values))):
            _update_as_integer(op, pointer + at, values[at])
    else:
        cl.atomic_rmw(
            cl.AtomicOp(op), pointer, values, memory_order="RELAXED", alignment=len(values) * dtype.itemsize
        )


@cl.static_def
def longest_run(op: str, dtype: cl.DType) -> int:
    """The elements that one instruction updates. With more for each thread, a warp's would lie apart."""
    has_vectors = current().supports(SM90) and (dtype in HALVES or (dtype is cl.float32 and op == "add"))
    return max((16 if has_vectors else 4) // dtype.itemsize, 1)


@cl.static_def
def _has_vector_form(op: str, pointer: Any, count: int) -> bool:
    dtype, is_global = pointer.pointee_dtype, known_space(pointer._address) is cl.MemorySpace.GLOBAL
    least = 4 if dtype in HALVES else 2 if dtype is cl.float32 and op == "add" else None
    return least is not None and count >= least and is_global and current().supports(SM90)


@cl.static_def
def _needs_swapping(op: str, dtype: cl.DType) -> bool:
    return dtype in HALVES and (op != "add" or (dtype is cl.bfloat16 and not current().supports(SM90)))


@builtin
def _update_vector(op: str, pointer: Any, values: Any) -> None:
    dtype, elements = values.dtype, list(values.elements)
    kind, words = (HALVES[dtype] + "x2", to_words(elements)) if dtype in HALVES else ("f32", elements)
    emit(rows.VECTOR_REDUCTION, pointer._address, words, op=op, type=kind, count=len(words))


def _update_as_integer(op: str, pointer: Any, value: Any) -> None:
    """Floats that are not negative are ordered as their bits are, and negative ones the other way round."""
    signed, unsigned = (cl.int32, cl.uint32) if value.dtype is cl.float32 else (cl.int64, cl.uint64)
    if not cl.isnan(value):
        bits = cl.bitcast(value, signed)
        if bits >= 0:
            cl.atomic_rmw(cl.AtomicOp(op), _pointer_to(signed, pointer), bits, memory_order="RELAXED")
        else:
            cl.atomic_rmw(_OPPOSITE[op], _pointer_to(unsigned, pointer), bits, memory_order="RELAXED")


def _update_by_swapping(op: str, pointer: Any, values: Any) -> None:
    word = cl.int32 if len(values) == 2 else cl.int16
    target = _pointer_to(word, pointer)
    old = target.atomic_load(memory_order="RELAXED")
    while True:
        held = cl.Vector(old).reinterpret_as_vector(values.dtype, len(values))
        new = COMBINE[op](held, values).reinterpret_as_scalar(word)
        seen = old if new == old else cl.atomic_cas(target, old, new, memory_order="RELAXED")
        if seen == old:
            break
        old = seen


def _pointer_to(dtype: Any, pointer: Any) -> Any:
    return cl.bitcast(pointer, cl.pointer_dtype(dtype, pointer.memory_space))
