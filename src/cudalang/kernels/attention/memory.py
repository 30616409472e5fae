"""How attention's tiles move: from global memory into rings of stages, and the result back out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.layouts.mma import MMA_SHAPES, WARP_ROWS
from cudalang.layouts.shared_tiles import CHUNK, Panels


@dataclass(frozen=True)
class Stages:
    """The tiles of one operand in shared memory."""

    source: cl.TensorMap
    tiles: cl.Array  # by stage, panel, row and column
    panels: Panels

    def fill(self, stage: pipeline.Stage, row: Any, head: Any, batch: Any) -> None:
        for panel in cl.static_iter(range(self.tiles.shape[1])):
            place = (panel * self.panels.width, row, head, batch)
            tile = self.tiles.pointer((stage.index, panel))
            cl.copy_async_bulk_tensor_global_to_shared(self.source, place, tile, stage.barrier)

    def descriptor(self, stage: Any, row: Any = 0, panel: Any = 0) -> Any:
        first = self.panels.descriptor(self.tiles.pointer((0, panel, row)))
        return first + cl.uint32(stage * (self.panels.bytes // CHUNK))

    def offsets(self, k_major: bool = True) -> list[int]:
        """Return what each wgmma that reads a stage adds to its descriptor."""
        return self.panels.descriptor_offsets(MMA_SHAPES["wgmma", self.tiles.dtype].k, k_major)


@dataclass(frozen=True)
class Ring(Stages):
    """Stages with a pipeline of their own."""

    pipe: pipeline.Pipeline

    def load(self, state: pipeline.State, row: Any, head: Any, batch: Any) -> pipeline.State:
        self.fill(self.pipe.acquire(state), row, head, batch)
        return state.advance()

    def wait(self, state: pipeline.State, row: Any = 0) -> Any:
        """The descriptor of a stage from that row on, once it is full."""
        self.pipe.wait(state)
        return self.descriptor(state.index, row)

    def release(self, state: pipeline.State) -> pipeline.State:
        self.pipe.release(state)
        return state.advance()


@dataclass(frozen=True)
class Outlet:
    """Where results wait for TMA. Each warp sends its own rows, and so waits for no other."""

    destination: cl.TensorMap
    tile: cl.Array  # by panel, row and column
    panels: Panels

    def store(self, values: Any, warp: Any, row: Any, head: Any, batch: Any) -> None:
        self.drain()
        store_rows(values.astype(self.tile.dtype), self.tile, self.panels, warp)
        cl.syncwarp()
        if cl.elect_sync():
            for panel in cl.static_iter(range(self.tile.shape[0])):
                rows = self.tile.pointer((panel, warp * WARP_ROWS))
                place = (panel * self.panels.width, row, head, batch)
                cl.copy_async_bulk_tensor_shared_to_global(rows, self.destination, place)
            cl.copy_async_bulk_commit_group()
        cl.syncwarp()  # or ptxas takes the caller's loop for divergent, and avoids uniform registers

    def leading_to(self, array: Any) -> Outlet:
        """Another, with the same shared memory."""
        return Outlet(_tensor_map(array, self.panels, WARP_ROWS), self.tile, self.panels)

    def drain(self) -> None:
        cl.copy_async_bulk_wait_group(0, read=True)
        cl.syncwarp()


def store_rows(values: Any, tile: Any, panels: Panels, warp: Any) -> None:
    """Write a warp's rows of an accumulator to a swizzled tile, for TMA or the tensor cores to read."""
    lane, (count, _, width) = cl.lane_index(), tile.shape
    own_row = warp * WARP_ROWS + lane % 16
    squares = [  # this lane's address in each 16 × 16 piece of the warp's rows
        tile.pointer((panel, own_row, panels.swizzled_chunk(chunk + lane // 16, lane % 8) * 8))
        for panel in range(count)
        for chunk in range(0, width // 8, 2)
    ]
    for at, square in enumerate(squares):
        cl.store_matrix(square, values[8 * at : 8 * at + 8], shape="M8N8")
    cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())


def create_stages(array: Any, dim: int, rows: int, count: int) -> Stages:
    panels = Panels.of((rows, dim), array.dtype)
    tiles = cl.shared_array((count, *panels.shape), array.dtype, dynamic=True, alignment=1024)
    return Stages(_tensor_map(array, panels, rows), tiles, panels)


def create_ring(array: Any, dim: int, rows: int, count: int, consumer: Any) -> Ring:
    stages = create_stages(array, dim, rows, count)
    pipe = pipeline.create(count, pipeline.Tma(stages.tiles[0]), consumer, synchronize=False)
    return Ring(stages.source, stages.tiles, stages.panels, pipe)


def create_outlet(array: Any, dim: int, rows: int) -> Outlet:
    panels = Panels.of((rows, dim), array.dtype)
    tile = cl.shared_array(panels.shape, array.dtype, dynamic=True, alignment=1024)
    return Outlet(_tensor_map(array, panels, WARP_ROWS), tile, panels)


def _tensor_map(array: Any, panels: Panels, rows: int) -> Any:
    box = (panels.width, rows, 1, 1)
    return cl.tensor_map_tiled(array, box, order="F", swizzle=panels.swizzle, l2_promotion="L2_128B")
