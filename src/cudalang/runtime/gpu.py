"""Loads cubins and launches them through the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import struct
import threading
from collections.abc import Iterator
from typing import Any

from cudalang import driver, dtypes
from cudalang.abi.launch import DeviceProperties, Launch
from cudalang.abi.plan import LaunchPlan
from cudalang.abi.tensor_map import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES
from cudalang.dtypes import DType
from cudalang.runtime.shapes import PORTABLE_CLUSTER_SIZE
from cudalang.runtime.tensor_map_encoding import encode_tensor_map
from cudalang.target import TargetInfo, best_target


@functools.cache
def target_of(device: int) -> TargetInfo:
    return best_target(driver.compute_capability(device))


@functools.cache
def properties_of(device: int) -> DeviceProperties:
    name = driver.check(driver.api().cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    attributes = (
        "MULTIPROCESSOR_COUNT",
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
        "MAX_THREADS_PER_MULTIPROCESSOR",
        "MAX_BLOCKS_PER_MULTIPROCESSOR",
        "L2_CACHE_SIZE",
    )
    limits = [driver.attribute(device, attribute) for attribute in attributes]
    return DeviceProperties(name, driver.compute_capability(device), *limits)


@functools.cache
def _primary_context(device: int) -> Any:
    return driver.check(driver.api().cuDevicePrimaryCtxRetain(device), f"opening GPU {device}")


@contextlib.contextmanager
def current_context(device: int) -> Iterator[None]:
    """Keep this thread's context if it is on `device`. Otherwise use the one that other libraries share."""
    api = driver.api()
    status, current = api.cuCtxGetDevice()
    if not status and int(current) == device:
        yield
        return
    driver.check(api.cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        api.cuCtxPopCurrent()


def _struct_code(dtype: DType | None) -> str:
    if dtype is None:
        return f"{TENSOR_MAP_BYTES}s"
    letter = {8: "b", 16: "h", 32: "i", 64: "q"}[dtype.bitwidth]
    return letter if dtype.is_signed_integer else letter.upper()


class _ParameterBuffer(threading.local):
    """A kernel's slots, and the table of their addresses that the driver takes. Each thread has its own."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.memory = ctypes.create_string_buffer(plan.buffer_size + TENSOR_MAP_ALIGNMENT)
        self.start = -ctypes.addressof(self.memory) % TENSOR_MAP_ALIGNMENT
        addresses = [ctypes.addressof(self.memory) + self.start + slot.offset for slot in plan.slots]
        self.table = (ctypes.c_void_p * len(addresses))(*addresses)


class LoadedKernel:
    """An entry function, ready to launch on one device. That device's context must be current."""

    def __init__(self, cubin: bytes, plan: LaunchPlan, device: int) -> None:
        api, action = driver.api(), f"loading {plan.name}"
        # Never unloaded: a captured graph may still refer to it.
        library = driver.check(api.cuLibraryLoadData(cubin, [], [], 0, [], [], 0), action)
        self._kernel = driver.check(api.cuLibraryGetKernel(library, plan.symbol.encode()), action)
        self._device = device
        self.function = api.CUfunction(int(self._kernel))
        static = driver.check(
            api.cuKernelGetAttribute(_function_attribute("SHARED_SIZE_BYTES"), self._kernel, device), action
        )
        self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", properties_of(device).max_shared_memory_per_block - static)
        self._buffer = _ParameterBuffer(plan)
        layout, end = "<", 0
        for offset, dtype, _ in plan.slots:
            layout += f"{offset - end}x{_struct_code(dtype)}"
            end = offset + (dtype.itemsize if dtype else TENSOR_MAP_BYTES)
        self._struct = struct.Struct(layout)
        self._encoded = [
            (at, slot.dtype) for at, slot in enumerate(plan.slots) if slot.dtype is None or slot.dtype.format
        ]

    def _set(self, name: str, value: int) -> None:
        result = driver.api().cuKernelSetAttribute(
            _function_attribute(name), value, self._kernel, self._device
        )
        driver.check(result, f"setting {name}")

    def launch(self, launch: Launch, stream: int) -> None:
        api, buffer = driver.api(), self._buffer
        values: list[Any] = list(launch.slot_values)
        for at, dtype in self._encoded:
            values[at] = encode_tensor_map(values[at]) if dtype is None else _float_bits(values[at], dtype)
        self._struct.pack_into(buffer.memory, buffer.start, *values)
        table = ctypes.addressof(buffer.table) if values else 0
        config = self.configuration(launch, stream)
        driver.check(api.cuLaunchKernelEx(config, self.function, table, 0), f"launching {launch.plan.name}")

    def configuration(self, launch: Launch, stream: int) -> Any:
        api = driver.api()
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.inputs.block_count
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.inputs.thread_count
        config.sharedMemBytes, config.hStream = launch.dynamic_shared_bytes, stream
        shapes = (launch.block_in_cluster_count, launch.preferred_block_in_cluster_count)
        if max(math.prod(shape or ()) for shape in shapes) > PORTABLE_CLUSTER_SIZE:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        wanted = zip(
            _LAUNCH_ATTRIBUTES,
            (*shapes, launch.cooperative, launch.programmatic_dependent_launch),
            strict=True,
        )
        if attributes := [_launch_attribute(*names, value) for names, value in wanted if value]:
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def _float_bits(number: dtypes.Number, dtype: DType) -> int:
    return dtypes.to_bits(dtypes.cast_number(number, dtype), dtype)


def _function_attribute(name: str) -> Any:
    return getattr(driver.api().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


_LAUNCH_ATTRIBUTES = (
    ("CLUSTER_DIMENSION", "clusterDim"),
    ("PREFERRED_CLUSTER_DIMENSION", "preferredClusterDim"),
    ("COOPERATIVE", "cooperative"),
    ("PROGRAMMATIC_STREAM_SERIALIZATION", "programmaticStreamSerializationAllowed"),
)


def _launch_attribute(name: str, member: str, value: Any) -> Any:
    api = driver.api()
    attribute = api.CUlaunchAttribute()
    attribute.id = getattr(api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    if isinstance(value, tuple):
        shape = getattr(attribute.value, member)
        shape.x, shape.y, shape.z = value
    else:
        setattr(attribute.value, member, 1)
    return attribute
