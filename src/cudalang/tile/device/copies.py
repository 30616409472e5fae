"""Copies among memory and registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.ops.allocation import allocate_shared
from cudalang.tile.buffers import Team
from cudalang.tile.device.memory import Panels, SharedView, Window
from cudalang.tile.layout import Digit, Layout

_UNROLLED_RUNS = 8
_SECTOR = 32  # bytes of global memory that are best written by one instruction


def _for_each_run(
    team: Team, shape: tuple[int, ...], run: int, action: Callable[[tuple[Any, ...]], None]
) -> None:
    runs = math.prod(shape) // run
    for turn in cl.range(cl.cdiv(runs, team.size), unroll=_UNROLLED_RUNS):
        number = turn * team.size + team.thread()
        if runs % team.size == 0 or number < runs:
            row, column = divmod(number, shape[-1] // run)
            action((row, column * run)[-len(shape) :])


def copy_by_threads(team: Team, source: Any, destination: Any) -> None:
    run = math.gcd(source.run, destination.run)
    _for_each_run(team, destination.shape, run, lambda at: destination.write(at, source.read(at, run)))
    destination.publish()


def start_cp_async(team: Team, source: Window, destination: SharedView) -> None:
    run, size = math.gcd(source.run, destination.run), source.dtype.itemsize

    def start(at: tuple[Any, ...]) -> None:
        starts_inside = source.contains(at, (1,))
        remaining = source.array.shape[source.axes[-1]] - source.index(at)[source.axes[-1]]
        address = cl.where(starts_inside, source.pointer(at), source.array.pointer())
        valid = cl.where(starts_inside, min(remaining, run) * size, 0)
        cl.copy_async_global_to_shared(
            destination.pointer(at), address, run * size, source_bytes=valid, cache_global=run * size == 16
        )

    _for_each_run(team, source.shape, run, start)


def copy_with_cp_async(team: Team, source: Window, destination: SharedView) -> None:
    start_cp_async(team, source, destination)
    cl.copy_async_commit_group()
    cl.copy_async_wait_group(0)
    destination.publish()


def _boxes(window: Window, tile: SharedView, shares: int = 1) -> tuple[Any, list[tuple[Any, Any]]]:
    """The tensor map, and the shared address and coordinates of each box in this block's share of the rows."""
    panels, rank = tile.panels, window.array.ndim
    order = (*window.axes[::-1], *[axis for axis in range(rank)[::-1] if axis not in window.axes])
    height = panels.box_rows // shares
    box = (panels.width, height, 1, 1, 1)[:rank]
    tensor_map = cl.tensor_map_tiled(
        window.array, box, order=order, swizzle=panels.swizzle, l2_promotion="L2_128B"
    )
    first = cl.block_rank_in_cluster() * height if shares > 1 else 0
    rows, columns = range(0, panels.rows, panels.box_rows), range(0, panels.columns, panels.width)
    corners = [(first + row, column) for column in columns for row in rows]
    indices = [window.index(corner[-len(window.shape) :]) for corner in corners]
    pairs = zip(corners, indices, strict=True)
    return tensor_map, [
        (tile.start + panels.offset(*at), [index[axis] for axis in order]) for at, index in pairs
    ]


def start_tma_load(
    source: Window, tile: SharedView, barrier: Any, shares: int = 1, paired: bool = False
) -> None:
    """One thread makes this call. With `shares`, each block of the cluster loads a part for all of them."""
    tensor_map, boxes = _boxes(source, tile, shares)
    for address, corner in boxes:
        cl.copy_async_bulk_tensor_global_to_shared(
            tensor_map,
            corner,
            cl.address_space_cast(address, "SHARED_CLUSTER") if shares > 1 or paired else address,
            barrier,
            multicast_mask=pipeline.multicast_mask() if shares > 1 else None,
            cta_group="CTA_2" if paired else None,
        )


def tile_bytes(panels: Panels) -> int:
    return panels.rows * panels.columns * panels.itemsize


def load_on_barrier(
    team: Team, source: Window, tile: SharedView, barrier: Any, in_leader: bool = False
) -> None:
    if team.elect():
        if not in_leader or cl.block_rank_in_cluster() % 2 == 0:
            cl.mbarrier_arrive_expect_transaction(barrier, tile_bytes(tile.panels) * (2 if in_leader else 1))
        start_tma_load(
            source, tile, cl.map_shared_to_leader_block(barrier) if in_leader else barrier, paired=in_leader
        )


def wait_for_next_phase(barrier: Any, phase: Any) -> None:
    """`phase` is a local array in which each thread counts the barrier's uses."""
    cl.mbarrier_wait_parity(barrier, phase[0])
    phase[0] ^= 1


def store_with_tma(team: Team, tile: SharedView, destination: Window, is_read_later: bool) -> None:
    if any([index < 0 for index in destination.origin]):  # TMA would fault, where threads can mask
        copy_by_threads(team, tile, destination)
    elif team.elect():
        tensor_map, boxes = _boxes(destination, tile)
        for address, corner in boxes:
            cl.copy_async_bulk_tensor_shared_to_global(address, tensor_map, corner)
        cl.copy_async_bulk_commit_group()
        cl.copy_async_bulk_wait_group(0, read=not is_read_later)


def _runs(team: Team, layout: Layout, run: int) -> list[tuple[int, tuple[Any, ...]]]:
    """The first register of each of this thread's runs, and its element."""
    first, offsets = layout.first_element(team.thread()), layout.offsets()
    return [(at, tuple(map(cl.add, first, offsets[at]))) for at in range(0, len(offsets), run)]


def load_registers(team: Team, source: Any, layout: Layout) -> Any:
    run = math.gcd(source.run, layout.run)
    if source.is_whole():
        return cl.Vector(*[source.read(at, run, inside=True) for _, at in _runs(team, layout, run)])
    return cl.Vector(*[source.read(at, 1) for _, at in _runs(team, layout, 1)])


def store_registers(team: Team, values: Any, layout: Layout, destination: Any) -> None:
    values = values.astype(destination.dtype)
    if isinstance(destination, Window) and _fills_half_sectors(layout, destination):
        values, layout = _double_runs(team, values, layout)
    run = math.gcd(destination.run, layout.run)
    if layout.is_first_copy(team.thread()):
        if destination.is_whole():
            for register, at in _runs(team, layout, run):
                destination.write(at, values[register : register + run], inside=True)
        else:
            for register, at in _runs(team, layout, 1):
                destination.write(at, values[register : register + 1])
    destination.publish()


@cl.static_def
def _fills_half_sectors(layout: Layout, destination: Window) -> bool:
    """As an accumulator of 16-bit elements does: four lanes hold two neighbours each."""
    is_accumulator = layout.threads[:1] == (Digit(4, 1, 2),) and layout.registers[:2] == (
        Digit(2, 1, 1),
        Digit(2, 0, 8),
    )
    has_pairs = (
        len(layout.registers) > 2 and layout.registers[2][1:] == (1, 8) and layout.registers[2].size % 2 == 0
    )
    return (
        is_accumulator
        and has_pairs
        and 16 * destination.dtype.itemsize == _SECTOR
        and destination.aligned_run() >= 4
    )


def _double_runs(team: Team, values: Any, layout: Layout) -> tuple[Any, Layout]:
    """Neighbouring lanes trade pairs, so that each has four consecutive elements."""
    is_odd = team.thread() % 2 == 1

    def traded(left: Any, right: Any) -> Any:
        words = left.reinterpret_as_scalar(cl.int32), right.reinterpret_as_scalar(cl.int32)
        received = cl.shfl_xor_sync(cl.where(is_odd, *words), 1)
        run = cl.Vector(cl.where(is_odd, received, words[0]), cl.where(is_odd, words[1], received))
        return run.reinterpret_as_vector(values.dtype, 4)

    starts = [first + half for first in range(0, len(values), 8) for half in (0, 2)]
    threads = [(2, 1, 8), (2, 1, 4), *layout.threads[1:]]
    registers = [(4, 1, 1), (2, 0, 8), (layout.registers[2].size // 2, 1, 16), *layout.registers[3:]]
    wider = cl.Vector(*[traded(values[at : at + 2], values[at + 4 : at + 6]) for at in starts])
    return wider, Layout(layout.shape, threads, registers)


@cl.static_def
def gather(values: Any, layout: Layout, offsets: list[tuple[int, ...]]) -> Any:
    """The elements at these offsets, from a thread's `values` in `layout`."""
    registers = {offset: at for at, offset in enumerate(layout.offsets())}
    return cl.Vector.of([values.elements[registers[offset]] for offset in offsets])


def scratch_tile(shape: tuple[int, ...], dtype: Any) -> SharedView:
    rows, columns = (1, *shape)[-2:]
    start = allocate_shared(rows * columns, dtype, alignment=16).pointer()
    return SharedView(start, shape, Panels(rows, columns, dtype.itemsize, columns, False), False)


def change_layout(team: Team, values: Any, source: Layout, destination: Layout) -> Any:
    if source.threads == destination.threads:
        return gather(values, source, destination.offsets())
    scratch = scratch_tile(source.shape, values.dtype)
    team.sync()  # an earlier pass through here may still be reading
    store_registers(team, values, source, scratch)
    team.sync()
    return load_registers(team, scratch, destination)
