"""`cl.launch`: checks everything, compiles if need be, and starts the kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudalang.compilation.options import Shape
from cudalang.errors import (
    CudaLangError,
    without_compiler_frames,
)
from cudalang.runtime import shapes
from cudalang.runtime.call import prepare, refusing
from cudalang.runtime.device import occupancy_of
from cudalang.runtime.kernel import Kernel


def launch(
    stream: Any,
    block_count: Shape,
    thread_count: Shape | None,
    kernel: Kernel,
    args: Sequence[Any],
    /,
    *,
    cooperative: bool = False,
    block_in_cluster_count: Shape | None = None,
    preferred_block_in_cluster_count: Shape | None = None,
    programmatic_dependent_launch: bool = False,
) -> None:
    """Run `kernel(*args)` in `block_count` blocks of `thread_count` threads, without waiting for it.

    `stream` is a torch, CuPy, Numba or cuda.core stream, a raw handle, a `Simulator`, or None: torch's
    current stream if an argument is one of its tensors, and otherwise `default_stream()`. A count is
    one to three ints, and a zero launches nothing. `thread_count` may be None if the kernel fixes it.
    """
    try:
        call = prepare(stream, kernel, args)
        with refusing(kernel):
            grid = shapes.grid_shape(block_count)
        checked = call.check(grid, thread_count, block_in_cluster_count, preferred_block_in_cluster_count)
        if 0 in grid or 0 in checked.inputs.thread_count:
            return
        checked = checked._replace(
            cooperative=cooperative, programmatic_dependent_launch=programmatic_dependent_launch
        )
        with refusing(kernel):
            shapes.check_scheduling(checked, call.compiled.target, lambda: occupancy_of(call, checked).blocks)
        call.run(checked)
    except CudaLangError as error:
        raise without_compiler_frames(error) from error.__cause__
