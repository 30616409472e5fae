"""TMA copies. One thread starts the copy of a whole tile; its shared address is a multiple of 128."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cudalang.dtypes import MemorySpace
from cudalang.isa.rows import copy_bulk as rows
from cudalang.ops.arguments import (
    expect_constant_int,
    expect_enum,
    expect_flag,
    expect_integer,
    expect_pointer,
    pointer_type,
    wrong_value,
)
from cudalang.ops.builtin import builtin
from cudalang.ops.emit import emit, emit_if
from cudalang.ops.mbarrier import expect_mbarrier
from cudalang.ops.tensor_map import TensorMap, TMALoadMode, TMAStoreMode, expect_tensor_map
from cudalang.ops.values.pointer import Pointer
from cudalang.ops.values.scalar import Integer, Real


def _tile_operands(tensor_map: object, coordinates: object, cache_hint: object) -> dict[str, Any]:
    descriptor = expect_tensor_map(tensor_map)
    position = list(coordinates) if isinstance(coordinates, tuple | list) else [coordinates]
    if descriptor.layout is not None and len(position) != descriptor.layout.rank:
        raise wrong_value(
            f"{len(position)} coordinates were given for a tensor map of {descriptor.layout.rank} axes"
        )
    return {
        "tensor_map": descriptor.address,
        "coordinates": position,
        "rank": len(position),
        "hinted": cache_hint is not None,
        "cache_policy": None if cache_hint is None else expect_integer(cache_hint, "l2_cache_hint", bits=64),
    }


@builtin
def copy_async_bulk_tensor_global_to_shared(
    tensor_map: TensorMap | Pointer,
    coordinates: Sequence[Integer],
    dst: Pointer,
    mbarrier: Pointer,
    /,
    *,
    multicast_mask: Integer | None = None,
    l2_cache_hint: Integer | None = None,
    mode: TMALoadMode | str = TMALoadMode.TILE,
    predicate: Real | None = None,
) -> None:
    """Start loading the tile at `coordinates`; elements out of bounds become zero.

    The tile's bytes count on `mbarrier` as they land. With a SHARED_CLUSTER `dst`, `multicast_mask`
    names the blocks that each get the tile, and the count, at the same offsets.
    """
    expect_enum(mode, TMALoadMode, "mode")
    destination = expect_pointer(dst, "dst", MemorySpace.SHARED, MemorySpace.SHARED_CLUSTER)
    in_block = pointer_type(destination).memory_space is MemorySpace.SHARED
    emit_if(
        predicate,
        rows.TENSOR_LOAD,
        dst=destination,
        mbar=expect_mbarrier(mbarrier, "mbarrier"),
        space="shared::cta" if in_block else "shared::cluster",
        multicast=multicast_mask is not None,
        multicast_mask=multicast_mask,
        **_tile_operands(tensor_map, coordinates, l2_cache_hint),
    )


@builtin
def copy_async_bulk_tensor_shared_to_global(
    src: Pointer,
    tensor_map: TensorMap | Pointer,
    coordinates: Sequence[Integer],
    /,
    *,
    l2_cache_hint: Integer | None = None,
    mode: TMAStoreMode | str = TMAStoreMode.TILE,
    predicate: Real | None = None,
) -> None:
    """Start storing a tile at `coordinates`; elements out of bounds are dropped. It joins the open group."""
    expect_enum(mode, TMAStoreMode, "mode")
    source = expect_pointer(src, "src", MemorySpace.SHARED)
    emit_if(
        predicate, rows.TENSOR_STORE, src=source, **_tile_operands(tensor_map, coordinates, l2_cache_hint)
    )


@builtin
def copy_async_bulk_commit_group() -> None:
    """Close a group of the bulk stores that this thread has started since the last one."""
    emit(rows.COMMIT_GROUP)


@builtin
def copy_async_bulk_wait_group(number_of_groups: int, *, read: bool = False) -> None:
    """Wait until at most the latest `number_of_groups` of this thread's groups are unfinished.

    With `read`, only until their sources have been read and may be overwritten.
    """
    groups = expect_constant_int(number_of_groups, "number_of_groups")
    emit(rows.WAIT_GROUP, groups=groups, read=expect_flag(read, "read"))
