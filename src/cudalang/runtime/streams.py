"""Where a launch goes: a CUDA stream of any library, or a simulator."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cudalang import driver
from cudalang.abi.arguments import ArrayArgument
from cudalang.abi.foreign_arrays import is_torch_tensor
from cudalang.errors import LaunchError
from cudalang.runtime.gpu import current_context

if TYPE_CHECKING:
    from cudalang.sim import Simulator


class Stream(NamedTuple):
    """A CUDA stream, and its device if that is known."""

    handle: int
    device: int | None = None

    def synchronize(self) -> None:
        """Wait for the work in this stream."""
        with current_context(driver.current_device() if self.device is None else self.device):
            driver.check(driver.api().cuStreamSynchronize(self.handle), "the stream's work")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _simulator(arch: str) -> Simulator:
    from cudalang.sim import Simulator

    return Simulator(arch)


@functools.cache
def _fallback_simulator() -> Simulator:
    simulator = _simulator("sm_90a")
    print(
        f"cudalang: no GPU was found, so kernels run on the simulator ({simulator.target})", file=sys.stderr
    )
    return simulator


def default_stream() -> Stream | Simulator:
    """The GPU's default stream. With no GPU, or with CUDALANG_SIMULATE set, a simulator."""
    return resolve_stream(None) or Stream(0)


def resolve_stream(stream: Any) -> Stream | Simulator | None:
    """None is the GPU's current stream, which depends on the arguments."""
    if hasattr(stream, "__cudalang_simulator__"):
        return stream  # type: ignore[no-any-return]
    found = None if stream is None else _read_stream(stream)
    if arch := os.environ.get("CUDALANG_SIMULATE"):
        return _simulator(arch)
    return _fallback_simulator() if stream is None and not driver.has_gpu() else found


def _read_stream(stream: Any) -> Stream:
    if isinstance(stream, Stream):
        return stream
    if hasattr(stream, "cuda_stream"):  # torch
        return Stream(stream.cuda_stream, getattr(stream, "device_index", None))
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return Stream(int((protocol() if callable(protocol) else protocol)[1]))
    handle = getattr(stream, "ptr", getattr(stream, "handle", stream))  # CuPy, Numba
    handle = getattr(handle, "value", handle) or 0 if hasattr(handle, "_type_") else handle  # ctypes
    if type(handle).__name__ in ("CUstream", "cudaStream_t") or (
        type(handle) is int and 0 <= handle < 1 << 64
    ):
        return Stream(int(handle))
    raise LaunchError(
        f"the first argument of launch must be a stream, not {type(stream).__name__}",
        "Pass None, a torch, CuPy, Numba or cuda.core stream, a raw handle, or a cl.Simulator.",
    )


def current_stream(arrays: Sequence[ArrayArgument], device: int) -> Stream:
    """torch's current stream if an argument is one of its tensors, or else the default one."""
    if any(array.device is not None and is_torch_tensor(array.owner) for array in arrays):
        torch = sys.modules["torch"]
        # The public way to ask takes as long as a whole launch.
        get_handle = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return Stream(
            get_handle(device) if get_handle else torch.cuda.current_stream(device).cuda_stream, device
        )
    return Stream(0, device)
