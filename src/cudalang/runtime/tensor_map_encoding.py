"""Has the driver encode a tensor map's 128 bytes."""

from __future__ import annotations

import ctypes

from cudalang import driver
from cudalang.abi.tensor_map import TENSOR_MAP_BYTES, TensorMap

# TMA only moves bits, except when it fills or reduces, so types without a name of their own go by width.
_TENSOR_MAP_TYPES = {
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
}


def encode_tensor_map(tensor_map: TensorMap) -> bytes:
    api, layout, array = driver.api(), tensor_map.layout, tensor_map.array
    name = layout.dtype.name if layout.dtype.name in _TENSOR_MAP_TYPES else f"uint{layout.dtype.bitwidth}"
    encoded = api.cuTensorMapEncodeTiled(
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name.upper()}"),
        layout.rank,
        array.address,
        list(map(api.cuuint64_t, array.shape)),
        list(map(api.cuuint64_t, tensor_map.byte_strides or (0,))),
        list(map(api.cuuint32_t, layout.tile_shape)),
        [api.cuuint32_t(1)] * layout.rank,
        api.CUtensorMapInterleave(0),
        api.CUtensorMapSwizzle(layout.swizzle.value),
        api.CUtensorMapL2promotion(layout.l2_promotion.value),
        api.CUtensorMapFloatOOBfill(0),
    )
    descriptor = driver.check(encoded, "encoding a tensor map")
    return ctypes.string_at(descriptor.getPtr(), TENSOR_MAP_BYTES)
