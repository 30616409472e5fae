"""A tile product on each generation of tensor cores."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.layouts.fragments import Layout
from cudalang.layouts.mma import HALVES, MMA_SHAPES, MmaShape
from cudalang.layouts.shared_tiles import SWIZZLE_ROWS, Panels
from cudalang.ops.tensor_cores.wgmma import pin
from cudalang.tile.device.memory import SharedView
from cudalang.tile.recording.buffers import WARP, WARPGROUP, Team

# The tensor cores of Ada and Hopper keep only 13 bits of a sum of fp8 products, so they sum this many.
FP8_DEPTH = 128
_PARTIAL_COLUMNS = 128  # of such a sum, whose registers come on top of the accumulator's
_K_BYTES = 32  # of a row, that one instruction multiplies
_TCGEN05_TYPES = {
    cl.float16: ("F16", cl.Tcgen05InstructionDescriptor.F16Type.F16),
    cl.bfloat16: ("F16", cl.Tcgen05InstructionDescriptor.F16Type.BF16),
    cl.tfloat32: ("TF32", cl.Tcgen05InstructionDescriptor.Tf32Type.TF32),
    cl.float8_e4m3fn: ("F8F6F4", cl.Tcgen05InstructionDescriptor.F8F6F4Type.E4M3),
    cl.float8_e5m2: ("F8F6F4", cl.Tcgen05InstructionDescriptor.F8F6F4Type.E5M2),
}


class Product(NamedTuple):
    instruction: str
    layout: Layout  # the accumulator's
    rows: int = 0  # of one warp, or of one warpgroup
    columns: int = 0
    depth: int = 0
    operand_layout: Layout | None = None  # that of A, if it is a fragment
    promotes: bool = False  # whether short sums are added up outside the tensor cores


def suits_descriptor(tile: Any, k_major: bool) -> bool:
    """Tell whether `wgmma` and `tcgen05` can read a shared tile. They transpose only 16-bit types."""
    panels, part = Panels.of(tile.buffer.shape, tile.dtype), tile._own_part()
    is_in_panels = part.starts_at_multiple(-1, panels.width) == panels.width
    if k_major:  # a step of K may start anywhere in a panel, but a descriptor must know where
        step = _K_BYTES // panels.itemsize
        is_in_panels |= isinstance(part.corner[-1], int) and part.corner[-1] % step == 0
    else:
        is_in_panels &= tile.dtype in HALVES and part.extents[-1] % panels.width == 0
    is_in_rows = part.starts_at_multiple(-2, SWIZZLE_ROWS) == SWIZZLE_ROWS
    return bool(panels.swizzled and part.is_dense and is_in_rows and is_in_panels)


@dataclass(frozen=True)
class Matrix:
    """A shared operand, addressed by its M or N index and its K index."""

    tile: SharedView
    k_major: bool

    def descriptor(self, kind: Any, outer: Any, k: int) -> Any:
        panels, (row, column) = self.tile.panels, self.tile.part.corner
        if self.k_major and not isinstance(column, cl.Scalar):
            column, k = 0, column + k
        row, column = (row + outer, column) if self.k_major else (row, column + outer)
        first = self.tile.start + panels.offset(row, column)
        return panels.descriptor(first, kind) + panels.descriptor_offset(k, self.k_major)

    def load(self, first: Any, outer: int, k: int, lines: int, outer_first: bool) -> Any:
        """Load one step of K of 8 or 16 `lines`, as 8 × 16-byte matrices, along M or N if `outer_first`.

        The first line is `first + outer`.
        """
        dtype, run = self.tile.dtype, 4 // self.tile.dtype.itemsize  # the elements of a register

        def corner(matrix: Any) -> tuple[Any, Any]:
            down, along = divmod(matrix if lines == 16 else matrix % 2, 2)[:: -1 if outer_first else 1]
            return first + 8 * down, 4 * run * along

        # load_matrix needs whole chunks, and transposes only 16-bit elements.
        if self.tile.run < 4 * run or (not self.k_major and dtype not in HALVES):
            line, quad = divmod(cl.lane_index(), 4)
            corners = [corner(matrix) for matrix in range(lines // 4)]
            places = [
                (k + left + run * quad + at, outer + top + line) for top, left in corners for at in range(run)
            ]
            return cl.Vector(
                *[self.tile.pointer(place[:: -1 if self.k_major else 1]).load() for place in places]
            )
        matrix, line = divmod(cl.lane_index(), 8)
        top, left = corner(matrix)
        own = (top + line, left) if self.k_major else (left + line, top)
        address = self.tile.pointer_after(own, (outer, k) if self.k_major else (k, outer))
        words = cl.load_matrix(address, shape="M8N8", count=lines // 4, transpose=not self.k_major)
        return words.reinterpret_as_vector(dtype, lines // 4 * run)


@cl.static_def
def _register_operand(mma: MmaShape, a: Any, row: int, k: int, depth: int) -> Any:
    """Return this thread's part of A for the instruction at `row` and `k` of the A fragment."""
    count = mma.operand_a((mma.m, mma.k)).register_count
    first = (row // mma.m * depth + k) // mma.k * count
    return a[first : first + count]


def with_mma_sync(team: Team, a: Any, b: Matrix, sums: Any, product: Product) -> Any:
    mma, (_, layout, rows, columns, depth, _, promotes) = MMA_SHAPES["mma_sync", b.tile.dtype], product
    top, left = layout.first_element(team.thread() // WARP * WARP)
    c_length, b_length = mma.accumulator((mma.m, mma.n)).register_count, mma.operand_b().register_count
    blocks, width = [sums[at : at + c_length] for at in range(0, len(sums), c_length)], math.gcd(columns, 16)

    def added(x: Any, y: Any, block: Any) -> Any:
        return (
            block + cl.mma_sync(x, y, cl.Vector.fill(0.0, c_length)) if promotes else cl.mma_sync(x, y, block)
        )

    for k in cl.static_iter(range(0, depth, mma.k)):
        if isinstance(a, Matrix):
            lefts = [a.load(top, row, k, mma.m, outer_first=True) for row in range(0, rows, mma.m)]
        else:
            lefts = [_register_operand(mma, a, row, k, depth) for row in range(0, rows, mma.m)]
        pairs = [b.load(left, at, k, width, outer_first=False) for at in range(0, columns, width)]
        rights = [pair[at : at + b_length] for pair in pairs for at in range(0, len(pair), b_length)]
        operands = [(x, y) for x in lefts for y in rights]
        blocks = [added(*pair, block) for pair, block in zip(operands, blocks, strict=True)]
    return cl.Vector(*blocks)


def _multiply(
    team: Team, a: Any, b: Matrix, product: Product, sums: Any, corner: Any, k: int, adds: Any
) -> Any:
    """Start one wgmma, for the part of the warpgroup's result that begins at `corner`."""
    mma, describe = MMA_SHAPES["wgmma", b.tile.dtype], cl.WgmmaSharedMemoryDescriptor
    top, left = product.layout.first_element(team.warp() // 4 * WARPGROUP)
    is_shared = isinstance(a, Matrix)
    return cl.wgmma(
        sums,
        a.descriptor(describe, top + corner[0], k)
        if is_shared
        else _register_operand(mma, a, corner[0], k, product.depth),
        b.descriptor(describe, left + corner[1], k),
        a.tile.dtype if is_shared else a.dtype,
        b_dtype=b.tile.dtype,
        accumulate=adds,
        transpose_a=is_shared and not a.k_major,
        transpose_b=not b.k_major,
    )


def start_wgmma(team: Team, a: Any, b: Matrix, product: Product, sums: Any, accumulate: Any) -> list[Any]:
    """Start a product as one group, and return its accumulators. `sums` is None if it overwrites them."""
    mma, length = MMA_SHAPES["wgmma", b.tile.dtype], product.columns // 2
    slabs, dtype = range(product.rows // mma.m), cl.int32 if b.tile.dtype.is_integer else cl.float32
    starts = [product.columns if sums is None else sums[slab * length :][:length] for slab in slabs]
    *running, a = _fenced(*[cl.wgmma_accumulator(start, dtype) for start in starts], a)
    for k in cl.static_iter(range(0, product.depth, mma.k)):
        adds = k > 0 or accumulate
        running = [_multiply(team, a, b, product, running[x], (x * mma.m, 0), k, adds) for x in slabs]
    cl.wgmma_commit_group()
    return running


def _fenced(*operands: Any) -> tuple[Any, ...]:
    """Fence accumulators, and operand A after them if it is in registers."""
    if not isinstance(operands[-1], Matrix):
        return tuple(cl.wgmma_fence(*operands))
    fenced = cl.wgmma_fence(*operands[:-1])
    return (*fenced, operands[-1]) if len(operands) > 2 else (fenced, operands[-1])


def compute_now(values: Any) -> None:
    """Use the values in an empty instruction, which libNVVM cannot move."""
    size = len(values) * values.dtype.bitwidth
    if size % 32 == 0 and not values.dtype.is_bool:
        is_single = values.dtype is cl.float32
        for word in values if is_single else values.reinterpret_as_vector(cl.uint32, size // 32):
            cl.inline_ptx("", ("f" if is_single else "r", word))


@cl.static_def
def set_now(values: Any) -> Any:
    """Pass an accumulator's values through an empty instruction, so that libNVVM no longer knows them."""
    return cl.Vector.of([pin("tie", [each])[0] for each in values.elements])


def finish_wgmma(running: int, accumulators: list[Any]) -> Any:
    """Wait, and return a Vector for each accumulator."""
    released = cl.wgmma_wait_group(running, *accumulators)
    return (released,) if len(accumulators) == 1 else released or ()


def with_promoted_wgmma(team: Team, a: Any, b: Matrix, sums: Any, product: Product) -> Any:
    mma = MMA_SHAPES["wgmma", b.tile.dtype]

    def added(values: Any, corner: tuple[int, int]) -> Any:
        for first in cl.static_iter(range(0, product.depth, FP8_DEPTH)):
            partial, left = _fenced(cl.wgmma_accumulator(2 * len(values)), a)
            for k in cl.static_iter(range(first, min(first + FP8_DEPTH, product.depth), mma.k)):
                partial = _multiply(team, left, b, product, partial, corner, k, k > first)
            cl.wgmma_commit_group()
            values += cl.wgmma_wait_group(0, partial)
        return values

    length = product.columns // 2
    width = _PARTIAL_COLUMNS if length <= _PARTIAL_COLUMNS // 2 else _PARTIAL_COLUMNS // 2
    slabs = [(row, sums[row // mma.m * length :][:length]) for row in range(0, product.rows, mma.m)]
    lefts = range(0, product.columns, width)
    return cl.Vector(
        *[added(slab[at // 2 :][: width // 2], (row, at)) for row, slab in slabs for at in lefts]
    )


def start_tcgen05(
    team: Team,
    a: Matrix,
    b: Matrix,
    c: Any,
    shape: tuple[int, int],
    depth: int,
    accumulate: Any,
    barriers: Any,
    paired: bool,
) -> None:
    mma = MMA_SHAPES["tcgen05", b.tile.dtype]
    (kind, a_type), (_, b_type) = _TCGEN05_TYPES[a.tile.dtype], _TCGEN05_TYPES[b.tile.dtype]
    group = "CTA_2" if paired else "CTA_1"
    instruction = cl.Tcgen05InstructionDescriptor(
        d_type="F32",
        transpose_a=not a.k_major,
        transpose_b=not b.k_major,
        m=mma.m * (1 + paired),
        n=shape[1],
        a_type=a_type,
        b_type=b_type,
    ).encode()
    if (not paired or cl.block_rank_in_cluster() % 2 == 0) and team.elect():
        cl.tcgen05_fence_after_thread_sync()
        for slab, k in [(slab, k) for slab in range(shape[0] // mma.m) for k in range(0, depth, mma.k)]:
            left = a.descriptor(cl.Tcgen05SharedMemoryDescriptor, slab * mma.m, k)
            right = b.descriptor(cl.Tcgen05SharedMemoryDescriptor, 0, k)
            sums, adds = c + slab * shape[1], k > 0 or accumulate
            cl.tcgen05_mma(kind, sums, left, right, instruction, accumulate=adds, cta_group=group)
        for barrier in barriers:
            cl.tcgen05_commit(barrier, multicast_mask=0b11 if paired else None, cta_group=group)
