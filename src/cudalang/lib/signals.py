"""Flags by which kernels on different GPUs, or in different processes, hand data to each other."""

from __future__ import annotations

from typing import Any

from cudalang import dtypes
from cudalang.errors import TypeCheckingError
from cudalang.ir import build, hir
from cudalang.ir.context import current
from cudalang.ir.protocol import describe
from cudalang.isa.rows.threads import VOLATILE_REGISTER_64
from cudalang.ops.core.arguments import expect_integer
from cudalang.ops.core.builtin import builtin
from cudalang.ops.core.emit import emit
from cudalang.ops.output.failure import watch
from cudalang.ops.values.pointer import Pointer
from cudalang.ops.values.scalar import Scalar


@builtin
def _check(flag: object, value: object) -> None:
    expect_integer(value, "value")
    if (
        not isinstance(flag, Pointer)
        or flag.opaque
        or flag.pointee_dtype not in (dtypes.int32, dtypes.uint32)
    ):
        raise TypeCheckingError(f"'flag' must be a pointer to int32 or uint32, not {describe(flag)}")


@builtin
def _nanoseconds() -> Scalar:
    return Scalar(emit(VOLATILE_REGISTER_64, register="globaltimer"))


@builtin
def _give_up() -> None:
    """It prints nothing on a GPU, since a kernel that calls a function cannot overlap its `wgmma`."""
    if current().simulated:
        one = build.constant(1, dtypes.int32)
        watch("value", one, one, "wait_for_signal: the signal did not come in time")
    current().append(hir.Trap())


def signal(flag: Pointer, value: Any) -> None:
    """Store `value` in a flag, which may be on another GPU, after this thread's earlier accesses.

    To include those of the whole block, call `syncthreads()` first.
    """
    _check(flag, value)
    flag.atomic_store(flag.pointee_dtype(value), memory_order="RELEASE", memory_scope="SYS")


def wait_for_signal(flag: Pointer, value: Any, *, seconds: Any = 60) -> None:
    """Wait until a flag has reached `value`. This thread then sees what was written before the `signal`.

    A flag counts up, and may wrap: it has reached the values less than 2^31 behind it. After `seconds` the
    kernel traps, and on a GPU the next synchronisation raises a launch failure.
    """
    _check(flag, value)
    start = _nanoseconds()
    while dtypes.int32(dtypes.uint32(flag.atomic_load(memory_scope="SYS")) - dtypes.uint32(value)) < 0:
        if not dtypes.float32(dtypes.int64(_nanoseconds() - start)) <= seconds * 1e9:  # or it is NaN
            _give_up()
