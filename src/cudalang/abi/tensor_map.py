"""Tensor maps as validated data. The driver or the simulator encodes them at launch."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from cudalang import dtypes
from cudalang.abi.arguments import ArrayArgument
from cudalang.dtypes import DType
from cudalang.errors import InvalidValueError

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
_MAX_RANK = 5
_MAX_TILE_EXTENT = 256
_GRANULE = 16  # TMA moves memory in units of this many bytes


class SwizzleMode(enum.Enum):
    """How the 16-byte chunks of a tile's rows are permuted in shared memory. The values are the driver's."""

    SWIZZLE_NONE = 0
    SWIZZLE_32B = 1
    SWIZZLE_64B = 2
    SWIZZLE_128B = 3
    SWIZZLE_128B_ATOM_32B = 4
    SWIZZLE_128B_ATOM_32B_FLIP_8B = 5
    SWIZZLE_128B_ATOM_64B = 6

    @property
    def span(self) -> int:
        """The width in bytes of the rows that are permuted."""
        return _GRANULE << min(self.value, 3)


class TensorMapL2Promotion(enum.Enum):
    """The granularity at which a copy fills the L2 cache. The values are the driver's."""

    NONE = 0
    L2_64B = 1
    L2_128B = 2
    L2_256B = 3


@dataclass(frozen=True)
class TileLayout:
    """The part of a tensor map that is known at compile time. Axis 0 is the contiguous one."""

    dtype: DType
    tile_shape: tuple[int, ...]
    swizzle: SwizzleMode = SwizzleMode.SWIZZLE_NONE
    l2_promotion: TensorMapL2Promotion = TensorMapL2Promotion.NONE

    def __post_init__(self) -> None:
        if not self.dtype.is_number or self.dtype is dtypes.float4_e2m1fn:
            raise InvalidValueError(f"a tensor map cannot hold {self.dtype}")
        if not 1 <= self.rank <= _MAX_RANK:
            raise InvalidValueError(f"a tensor map has 1 to {_MAX_RANK} axes, not {self.rank}")
        if not all(1 <= extent <= _MAX_TILE_EXTENT for extent in self.tile_shape):
            raise InvalidValueError(f"tile extents must be 1 to {_MAX_TILE_EXTENT}, not {self.tile_shape}")
        row = f"a tile row of {self.tile_shape[0]} {self.dtype} elements is {self.row_bytes} bytes"
        hint = "tile_shape is in descriptor order: its first entry is the contiguous axis."
        if self.row_bytes % _GRANULE:
            raise InvalidValueError(f"{row}, but TMA needs a multiple of {_GRANULE}", hint)
        if self.swizzle is not SwizzleMode.SWIZZLE_NONE and self.row_bytes > self.swizzle.span:
            raise InvalidValueError(f"{row}, but {self.swizzle.name} allows {self.swizzle.span}", hint)

    @property
    def rank(self) -> int:
        return len(self.tile_shape)

    @property
    def row_bytes(self) -> int:
        return self.tile_shape[0] * self.dtype.itemsize

    @property
    def transaction_bytes(self) -> int:
        return math.prod(self.tile_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TensorMap:
    """A layout applied to an array, whose axes are in descriptor order."""

    layout: TileLayout
    array: ArrayArgument

    def __post_init__(self) -> None:
        shape, strides = self.array.shape, self.array.strides
        if self.array.address % _GRANULE:
            raise InvalidValueError(
                f"TMA needs an address that is a multiple of {_GRANULE} bytes, "
                f"but the array starts {self.array.address % _GRANULE} past one"
            )
        if not all(1 <= size <= 1 << 32 for size in shape):
            raise InvalidValueError(f"TMA needs 1 to 2^32 elements on each axis, but the shape is {shape}")
        if strides[0] != 1 and shape[0] > 1:
            raise InvalidValueError(
                f"axis 0 of a tensor map must have stride 1, but has stride {strides[0]}",
                'For a row-major array pass order="F", which makes its last axis the descriptor\'s first.',
            )
        for axis, stride in enumerate(self.byte_strides, start=1):
            if stride % _GRANULE or not 0 <= stride < 1 << 40:
                raise InvalidValueError(
                    f"the stride of descriptor axis {axis} is {strides[axis]} elements ({stride} bytes), "
                    f"but TMA needs a non-negative multiple of {_GRANULE} bytes below 2^40",
                    "Pad the rows, and pass a view of the padded array.",
                )

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """The strides of the axes after the first. That of an axis of length 1 is never used."""
        axes = zip(self.array.shape[1:], self.array.strides[1:], strict=True)
        return tuple(stride * self.layout.dtype.itemsize if size > 1 else _GRANULE for size, stride in axes)

    def get_transaction_bytes(self) -> int:
        """The bytes that one copy of a tile counts on its mbarrier."""
        return self.layout.transaction_bytes
