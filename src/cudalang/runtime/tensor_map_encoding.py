"""Has the driver encode a tensor map's 128 bytes."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from cudalang import driver, dtypes
from cudalang.abi.tensor_map import TENSOR_MAP_BYTES, TensorMap, TileLayout, TMALoadMode

# TMA only moves bits, except when it reduces, so types without a name of their own go by width.
_NAMED_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
# Drivers up to CUDA 13.1 can set this bit for a small array, which makes Blackwell read past its end.
_LARGE_ARRAY_BIT = 85
_LARGE_ARRAY_BYTES = 128 * 1024
_LAST_FAULTY_DRIVER = 13010


@functools.cache
def _driver_version() -> int:
    return int(driver.check(driver.api().cuDriverGetVersion()))


def _data_type(api: Any, layout: TileLayout) -> Any:
    dtype = layout.dtype
    if dtype is dtypes.float4_e2m1fn:
        name = "16U4_ALIGN16B" if layout.padded else "16U4_ALIGN8B"
    else:
        name = dtype.name.upper() if dtype.name in _NAMED_TYPES else f"UINT{dtype.bitwidth}"
    return getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")


def _describe_failure(tensor_map: TensorMap) -> str:
    return (
        f"encoding a tensor map of shape {tensor_map.shape}, byte strides {tensor_map.byte_strides} "
        f"and tiles of {tensor_map.layout.tile_shape} {tensor_map.layout.dtype} elements"
    )


def encode_tensor_map(tensor_map: TensorMap) -> bytes:
    api, layout, box = driver.api(), tensor_map.layout, tensor_map.layout.pixel_box
    array = (
        _data_type(api, layout),
        layout.rank,
        tensor_map.array.address,
        list(map(api.cuuint64_t, tensor_map.shape)),
        list(map(api.cuuint64_t, tensor_map.byte_strides or (0,))),
    )
    steps = (1, *box.strides, 1) if box else (1,) * layout.rank
    traversal = (list(map(api.cuuint32_t, steps)), api.CUtensorMapInterleave(0))
    placement = (
        api.CUtensorMapSwizzle(layout.swizzle.value),
        api.CUtensorMapL2promotion(layout.l2_promotion.value),
        api.CUtensorMapFloatOOBfill(0),
    )
    if box is None:
        tile = list(map(api.cuuint32_t, layout.tile_shape))
        encoded = api.cuTensorMapEncodeTiled(*array, tile, *traversal, *placement)
    elif box.is_wide:
        mode = api.CUtensorMapIm2ColWideMode(int(box.mode is TMALoadMode.IM2COL_W_128))
        encoded = api.cuTensorMapEncodeIm2colWide(
            *array, box.lower[0], box.upper[0], *layout.tile_shape, *traversal, mode, *placement
        )
    else:
        encoded = api.cuTensorMapEncodeIm2col(
            *array, box.lower, box.upper, *layout.tile_shape, *traversal, *placement
        )
    descriptor = driver.check(encoded, _describe_failure(tensor_map) if encoded[0] else "")
    bits = bytearray(ctypes.string_at(descriptor.getPtr(), TENSOR_MAP_BYTES))
    start, end = tensor_map.array.byte_span()
    if end - start < _LARGE_ARRAY_BYTES and _driver_version() <= _LAST_FAULTY_DRIVER:
        bits[_LARGE_ARRAY_BIT // 8] &= ~(1 << _LARGE_ARRAY_BIT % 8)
    return bytes(bits)
