"""How the operands of a product on Hopper reach the tensor cores: by TMA, through rings of tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.layouts.mma import MMA_SHAPES
from cudalang.layouts.shared_tiles import BANK_ROW, CHUNK, Panels

SLAB = 64  # rows of A or columns of B in one panel


def map_of(matrices: Any, box: tuple[int, int], inner: int, **options: Any) -> Any:
    """Its coordinates are a matrix's axis `inner`, then the other one, and then the batch's."""
    rank = matrices.ndim - 2
    order = (rank + inner, rank + 1 - inner, *range(rank))
    return cl.tensor_map_tiled(matrices, box + (1,) * rank, order=order, **options)


@dataclass(frozen=True)
class Operand:
    """The ring of tiles of A or of B: `extent` of its rows or columns, and one step of K, in each stage."""

    tensor_map: Any
    tiles: Any
    slab: Panels  # a stage is a stack of these
    extent: int
    size: Any  # the matrix's rows or columns
    box: int  # of those in one copy
    k_major: bool
    shares: int  # the blocks that each load a part

    @staticmethod
    def of(
        matrix: Any, k_axis: int, k_major: bool, extent: int, shares: int, stages: int, memory: Any = None
    ) -> Operand:
        """`memory` points to shared memory for the ring, which otherwise gets its own."""
        depth, slabs = BANK_ROW // matrix.dtype.itemsize, cl.cdiv(extent, SLAB)
        slab = Panels.of((SLAB, depth) if k_major else (depth, SLAB), matrix.dtype)
        is_in_slabs = not k_major or (memory is None and extent // shares % SLAB == 0)
        lines = SLAB if is_in_slabs else extent // shares
        box = (depth, lines) if k_major else (SLAB, depth // shares)
        inner = k_axis if k_major else 1 - k_axis
        tensor_map = map_of(matrix, box, inner, swizzle=slab.swizzle, l2_promotion="L2_256B")
        shape = (stages, extent if k_major else slabs * SLAB, depth)
        if memory is None:
            tiles = cl.shared_array(shape, matrix.dtype, dynamic=True, alignment=1024)
        else:
            tiles = cl.Array.from_parts(cl.bitcast(memory, cl.pointer_dtype(matrix.dtype, "SHARED")), shape)
        size = cl.int32(matrix.shape[-1 - k_axis])
        return Operand(tensor_map, tiles, slab, extent, size, lines, k_major, shares)

    @property
    def stage_bytes(self) -> int:
        return int(self.tiles.shape[1] * BANK_ROW)

    def last_start(self, lines: int) -> Any:
        """Where that many lines start if they end with the matrix, rounded up as TMA needs."""
        return max(self.size - lines + 7, 0) & -8

    def load(self, stage: pipeline.Stage, batch: tuple[Any, ...], first: Any, step: Any) -> None:
        """TMA fills a line with zeros several times more slowly than it loads one.

        So a box that lies outside the matrix, and whose products are dropped, loads the last lines again.
        """

        def start(at: Any) -> Any:
            return cl.where(first + at < self.size, first + at, self.last_start(self.box))

        depth = self.tiles.shape[2]
        share = cl.block_rank_in_cluster() if self.shares > 1 else 0
        if self.k_major:
            rows = [
                share * (self.extent // self.shares) + at
                for at in range(0, self.extent // self.shares, self.box)
            ]
            boxes = [(row, (step * depth, start(row))) for row in rows]
        else:
            k = share * (depth // self.shares)
            boxes = [(at + k, (start(at), step * depth + k)) for at in range(0, self.extent, SLAB)]
        for row, corner in boxes:
            destination, mask = self.tiles.pointer((stage.index, row)), None
            if self.shares > 1:
                destination = cl.address_space_cast(destination, "SHARED_CLUSTER")
                mask = pipeline.multicast_mask()
            cl.copy_async_bulk_tensor_global_to_shared(
                self.tensor_map, corner + batch, destination, stage.barrier, multicast_mask=mask
            )

    def descriptors(self, stage: pipeline.Stage, first: Any) -> list[Any]:
        """Return the descriptor of each wgmma in a stage, from row or column `first` on."""
        base = self.slab.descriptor(self.tiles.pointer((0, first)))
        base += cl.uint32(stage.index * (self.tiles.shape[1] * BANK_ROW // CHUNK))
        mma = MMA_SHAPES["wgmma", self.tiles.dtype]
        return [base + offset for offset in self.slab.descriptor_offsets(mma.k, self.k_major)]


def start_step(
    sums: Any,
    operands: tuple[Operand, Operand],
    stage: pipeline.Stage,
    corner: tuple[Any, Any],
    accumulate: Any,
) -> Any:
    """Start a warpgroup's products for one stage. `corner` is their first row and column in the tile."""
    (left, right), sums = operands, cl.wgmma_fence(sums)
    lefts, rights = left.descriptors(stage, corner[0]), right.descriptors(stage, corner[1])
    options = {
        "b_dtype": right.tiles.dtype,
        "transpose_a": not left.k_major,
        "transpose_b": not right.k_major,
    }
    for part, pair in enumerate(zip(lefts, rights, strict=True)):
        sums = cl.wgmma(sums, *pair, left.tiles.dtype, accumulate=part > 0 or accumulate, **options)
    cl.wgmma_commit_group()
    return sums
