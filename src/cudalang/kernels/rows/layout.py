"""Works out, on the host, where the rows of some arrays are and how wide their accesses can be."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.rows.dealing import RowAxes


@dataclass(frozen=True)
class Rows:
    count: Any
    width: Any
    rank: Any  # how many of the axes are in use
    axes: tuple[tuple[Any, ...], ...]  # a size and each array's stride; the outermost first, then unit axes
    steps: tuple[Any, ...]
    vector: Any  # elements in one access
    ragged: Any

    def layouts(self) -> Any:
        """Each rank makes another kernel. So this lists all their layouts, and whether each is the one."""
        wide = tuple([tuple([cl.int64(number) for number in axis]) for axis in self.axes])
        steps = tuple([cl.int64(step) for step in self.steps])
        return [
            (rank == self.rank, RowAxes(cl.int64(self.count), self.width, wide[:rank][::-1], steps))
            for rank in tuple(range(1, len(wide) + 1))
        ]


def rows_of(arrays: Any, weights: Any = (), per_row: Any = ()) -> Rows:
    """The rows of arrays that have one shape and type.

    `weights` are None or have an element for each column. `per_row` have one for each row.
    """
    first, strides = arrays[0], [each.strides[:-1] for each in arrays] + [each.strides for each in per_row]
    rank, axes = merged(list(zip(first.shape[:-1], *strides, strict=True)), len(strides))
    size, width = first.dtype.itemsize, first.shape[-1]
    vector = operands.ALIGNMENT // size
    offsets = [
        [operands.address_of(each) // size for each in arrays],
        *[axis[1 : len(arrays) + 1] for axis in axes],
    ]
    # Vectors need contiguous rows that start equally far from a multiple of 16 bytes in all the arrays.
    is_wide = all(
        [each.strides[-1] == 1 for each in arrays]
        + [(other - group[0]) % vector == 0 for group in offsets for other in group[1:]]
        + [operands.has_aligned_rows(each, 0) for each in weights if each is not None]
    )
    ragged = is_wide and any([width % vector != 0] + [group[0] % vector != 0 for group in offsets])
    steps = tuple([each.strides[-1] for each in arrays] + [0] * len(per_row))
    return Rows(math.prod(first.shape[:-1]), width, rank, axes, steps, vector if is_wide else 1, ragged)


def merged(leading: Any, arrays: int) -> tuple[Any, tuple[tuple[Any, ...], ...]]:
    """Merge axes where all the arrays allow it, which saves the kernel a division for each.

    An axis is a size and each array's stride. Returns how many are left, and those, padded with unit axes.
    """
    rank = 0
    axes: tuple[Any, ...] = ((1, *[0] * arrays),) * max(len(leading), 1)
    for size, *strides in reversed(leading):
        inner_size, *inner = axes[0]
        if rank and strides == [inner_size * stride for stride in inner]:
            axes = ((inner_size * size, *inner), *axes[1:])
        elif size > 1:
            rank, axes = rank + 1, ((size, *strides), *axes[:-1])
    return max(rank, 1), axes
