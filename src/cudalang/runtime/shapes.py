"""Checks the shapes of a launch against the hardware's limits and the kernel's own."""

from __future__ import annotations

import math
from typing import Any

from cudalang.abi.expressions import Dim3
from cudalang.abi.plan import LaunchPlan
from cudalang.compilation.options import check_block_shape, check_cluster_shape, to_dim3
from cudalang.errors import InvalidValueError
from cudalang.target import TargetInfo

_MAX_BLOCK_COUNT = (2**31 - 1, 65535, 65535)
_REGISTERS_PER_PARTITION = 16384  # a multiprocessor has four, and each warp lives in one
_REGISTER_GRANULE = 8
WARP_SIZE = 32


def grid_shape(block_count: Any) -> Dim3:
    shape = to_dim3("block_count", block_count, least=0)
    if any(size > limit for size, limit in zip(shape, _MAX_BLOCK_COUNT, strict=True)):
        raise InvalidValueError(f"block_count is {shape}, but the limits are {_MAX_BLOCK_COUNT}")
    return shape


def warps_that_fit(registers: int) -> int:
    """How many warps of a kernel the registers of one multiprocessor hold."""
    per_warp = max(math.ceil(registers / _REGISTER_GRANULE), 1) * _REGISTER_GRANULE * WARP_SIZE
    return 4 * (_REGISTERS_PER_PARTITION // per_warp)


def block_shape(thread_count: Any, plan: LaunchPlan, registers: int) -> Dim3:
    if thread_count is None and plan.thread_count is None:
        raise InvalidValueError("thread_count is None, but the kernel does not fix one")
    shape = _as_declared("thread_count", thread_count, plan.thread_count, least=0)
    threads = math.prod(check_block_shape("thread_count", shape))
    if plan.max_threads_per_block is not None and threads > plan.max_threads_per_block:
        raise InvalidValueError(
            f"thread_count is {shape}, but max_threads_per_block is {plan.max_threads_per_block}"
        )
    if threads > (limit := warps_that_fit(registers) * WARP_SIZE):
        raise InvalidValueError(
            f"thread_count is {shape}, but with {registers} registers each, only {limit} threads fit in a block",
            f"Declare @cl.kernel(max_threads_per_block={threads}), so that the compiler uses fewer.",
        )
    return shape


def cluster_shape(name: str, given: Any, declared: Dim3 | None, grid: Dim3, gpu: TargetInfo) -> Dim3 | None:
    if given is None and declared is None:
        return None
    shape = check_cluster_shape(name, _as_declared(name, given, declared, least=1))
    if gpu.major < 9:
        if shape == (1, 1, 1):
            return None
        raise InvalidValueError(f"{name} needs compute capability 9.0 or later, but the GPU is {gpu}")
    if any(blocks % size for blocks, size in zip(grid, shape, strict=True)):
        raise InvalidValueError(f"block_count {grid} is not a multiple of {name} {shape}")
    return shape


def _as_declared(name: str, given: Any, declared: Dim3 | None, least: int) -> Dim3:
    shape = to_dim3(name, declared if given is None else given, least)
    if declared is not None and shape != declared:
        raise InvalidValueError(f"{name} is {shape}, but the kernel declares {declared}")
    return shape
