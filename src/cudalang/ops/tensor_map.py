"""Tensor maps, which tell TMA how an array is laid out and what a tile of it is."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from typing import Any

from cudalang import dtypes
from cudalang.abi.foreign_arrays import read_array
from cudalang.abi.plan import TensorMapRecipe
from cudalang.abi.tensor_map import SwizzleMode, TensorMap as HostTensorMap, TensorMapL2Promotion, TileLayout
from cudalang.errors import TypeCheckingError
from cudalang.ir import build
from cudalang.ir.context import active, current
from cudalang.ir.nodes import Value
from cudalang.ir.protocol import RuntimeValue
from cudalang.isa.gates import SM90
from cudalang.isa.rows.copy_bulk import PREFETCH_TENSOR_MAP
from cudalang.ops.arguments import expect_constant_int, expect_enum, operation, wrong_type, wrong_value
from cudalang.ops.builtin import builtin, host_and_device
from cudalang.ops.emit import emit_if
from cudalang.ops.host_expression import host_expression
from cudalang.ops.values.array import Array
from cudalang.ops.values.pointer import Pointer
from cudalang.ops.values.scalar import Real

TENSOR_MAP_POINTER = dtypes.pointer_to(None)


class TMALoadMode(enum.Enum):
    """How a TMA load picks its elements."""

    TILE = "tile"


class TMAStoreMode(enum.Enum):
    """How a TMA store places its elements."""

    TILE = "tile"


class TensorMap(RuntimeValue):
    """A tensor map in a kernel."""

    __slots__ = ("address", "layout")

    def __init__(self, address: Value, layout: TileLayout | None) -> None:
        self.address = address
        self.layout = layout

    @operation
    def get_transaction_bytes(self, *, mode: TMALoadMode | str = TMALoadMode.TILE) -> int:
        """The bytes that one load counts on its mbarrier, including any that are out of bounds."""
        expect_enum(mode, TMALoadMode, "mode")
        if self.layout is None:
            raise TypeCheckingError(
                "this tensor map's tile is unknown", "Give its TensorMapConstraint a layout."
            )
        return self.layout.transaction_bytes

    def as_opaque_ptr(self) -> Pointer:
        """The address of the 128-byte descriptor."""
        return Pointer(self.address)

    def parts(self) -> Sequence[object]:
        return (self.address,)

    def with_parts(self, parts: Sequence[Any]) -> Any:
        return TensorMap(parts[0], self.layout)

    def type_key(self) -> Hashable:
        return self.layout

    def type_name(self) -> str:
        return f"TensorMap[{self.layout.dtype}, {self.layout.tile_shape}]" if self.layout else "TensorMap"


def expect_tensor_map(value: object) -> TensorMap:
    if isinstance(value, Pointer):
        return TensorMap(value.address, None)
    if not isinstance(value, TensorMap):
        raise wrong_type("a tensor map", value, "tensor_map", "Make one with cl.tensor_map_tiled.")
    return value


def descriptor_axes(order: object, rank: int) -> tuple[int, ...]:
    """The array axis of each descriptor axis."""
    if isinstance(order, str) and order in ("C", "F"):
        return tuple(range(rank))[:: 1 if order == "C" else -1]
    axes = (
        tuple(expect_constant_int(axis, "order") for axis in order)
        if isinstance(order, tuple | list)
        else None
    )
    if axes is None or sorted(axes) != list(range(rank)):
        raise wrong_value(f'order must be "C", "F" or a permutation of the {rank} axes, not {order!r}')
    return axes


def tile_layout(
    dtype: dtypes.DType, rank: int, tile_shape: object, swizzle: object, l2_promotion: object
) -> TileLayout:
    extents = tile_shape if isinstance(tile_shape, tuple | list) else [tile_shape]
    if len(extents) != rank:
        raise wrong_value(f"tile_shape has {len(extents)} entries, but the array has {rank} axes")
    return TileLayout(
        dtype,
        tuple(expect_constant_int(extent, "tile_shape") for extent in extents),
        expect_enum(swizzle, SwizzleMode, "swizzle"),
        expect_enum(l2_promotion, TensorMapL2Promotion, "l2_promotion"),
    )


@host_and_device
def tensor_map_tiled(
    array: Any,
    tile_shape: int | Sequence[int],
    *,
    order: str | Sequence[int] = "C",
    swizzle: SwizzleMode | str = SwizzleMode.SWIZZLE_NONE,
    l2_promotion: TensorMapL2Promotion | str = TensorMapL2Promotion.NONE,
) -> Any:
    """Describe tiles of an array: in a kernel an array parameter or a view of one, or any on the host.

    Descriptor axis `i` is array axis `order[i]`: "C" keeps the axes and "F" reverses them. Axis 0 must
    have stride 1, so a row-major array needs "F". `tile_shape` and coordinates are in descriptor order.
    """
    if active() is None:
        if (found := read_array(array)) is None:
            raise wrong_type("an array", array, "array")
        axes = descriptor_axes(order, len(found.shape))
        shape, strides = (tuple(values[axis] for axis in axes) for values in (found.shape, found.strides))
        layout = tile_layout(found.dtype, len(axes), tile_shape, swizzle, l2_promotion)
        return HostTensorMap(layout, found._replace(shape=shape, strides=strides))
    if (
        not isinstance(array, Array)
        or array.address.origin is None
        or array.address.origin.opcode != "parameter"
    ):
        raise wrong_type("an array parameter of the kernel", array, "array")
    layout = tile_layout(array.dtype, array.ndim, tile_shape, swizzle, l2_promotion)
    axes = descriptor_axes(order, array.ndim)
    ctx = current()
    ctx.require(SM90)
    recipe = TensorMapRecipe(
        layout,
        array.address.origin.attributes["argument"],
        host_expression(array.address, "the array's address"),
        tuple(host_expression(array.extents[axis], "the array's shape") for axis in axes),
        tuple(host_expression(array.steps[axis], "the array's strides") for axis in axes),
    )
    for slot in ctx.function.slots:
        if slot.attributes["source"] == recipe:
            return TensorMap(slot.result, layout)
    return TensorMap(
        build.slot("tensor_map", TENSOR_MAP_POINTER, source=recipe, argument=recipe.argument), layout
    )


@builtin
def prefetch_tensor_map(tensor_map: TensorMap | Pointer, /, *, predicate: Real | None = None) -> None:
    """Start fetching the descriptor, so that the first copy does not wait for it."""
    emit_if(predicate, PREFETCH_TENSOR_MAP, expect_tensor_map(tensor_map).address)
