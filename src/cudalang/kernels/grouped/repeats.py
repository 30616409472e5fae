"""The gradient of a gather: it adds the rows that came from one row in a fixed order, with no sort."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import tile

LISTED = 32  # places that are noted for each row. One with more must search for its own
THREADS = 128
_COLUMNS = 1024


@cl.kernel(thread_count=THREADS)
def clear(counts: Any) -> None:
    if (row := cl.block_index(0) * THREADS + cl.thread_index(0)) < len(counts):
        counts[row] = 0


@cl.kernel(thread_count=THREADS)
def note_places(rows: Any, counts: Any, places: Any) -> None:
    """List, in any order, where each row is named."""
    place = cl.block_index(0) * THREADS + cl.thread_index(0)
    row = rows[place] if place < len(rows) else -1
    if 0 <= row < len(counts):
        if (rank := cl.atomic_add(counts.pointer(row), 1, memory_order="RELAXED")) < LISTED:
            places[row, rank] = cl.int32(place)


@cl.kernel(thread_count=THREADS)
def add_in_order(parts: Any, rows: Any, counts: Any, places: Any, out: Any) -> None:
    """A block sums the `parts` that belong to one row of `out`."""
    values, sums = (tile.fragment(_COLUMNS, cl.float32) for _ in range(2))
    row, thread, end = cl.block_index(0), cl.thread_index(0), cl.int32(len(rows))
    count = counts[row]
    own = places[row, thread] if thread < min(count, LISTED) else end

    def first_from(start: Any) -> Any:
        if count <= LISTED:
            return cl.block_reduce(own if own >= start else end, "min")
        found = end
        while found == end:
            place, start = start + thread, start + THREADS
            found = cl.block_reduce(place if place < end and rows[place] == row else end, "min")
        return found

    for left in range(0, out.shape[1], _COLUMNS):
        tile.clear(sums)
        place = cl.int32(-1)
        for _ in range(count):
            place = first_from(place + 1)
            tile.copy(parts, values, origin=(place, left))
            sums += values
        tile.copy(sums, out, origin=(row, left))
