"""Chooses how many blocks share attention with few queries, and launches them."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels.attention.problem import SMALLEST_SCALE, Band, Scoring
from cudalang.kernels.decoding import merging
from cudalang.kernels.decoding.kernel import Cache, Config, decode
from cudalang.kernels.decoding.work import ROWS, Rows, Work
from cudalang.kernels.dependent_launches import can_start_early

# Each takes 96 KiB, which every GPU has.
_CONFIGS = (Config(64, 32, 4, 3), Config(128, 16, 4, 3), Config(256, 16, 2, 3))
_BLOCK_BYTES = 98 * 1024  # with what the driver keeps
_NEARLY_FULL = 0.8  # of the multiprocessors


def config_for(dim: Any) -> Config:
    return _CONFIGS[0] if dim <= 64 else _CONFIGS[1] if dim <= 128 else _CONFIGS[2]


def count_units(shape: tuple[Any, ...], key_heads: Any) -> Any:
    return shape[0] * key_heads * cl.cdiv(shape[1] // key_heads * shape[2], ROWS)


def attend(
    stream: Any, q: Any, cache: Cache, lengths: Any, out: Any, lse: Any, band: Band, scoring: Scoring
) -> None:
    """All rows start at multiples of 16 bytes, and `q` is not empty."""
    config, properties = config_for(q.shape[3]), cl.device_properties(stream)
    keys = cache.k.shape[2] * (1 if lengths is None else cache.table.shape[1])
    seen = min(q.shape[2] + band.right, keys) if lengths is None else keys
    units, steps = count_units(q.shape, cache.k.shape[1]), max(cl.cdiv(seen, config.step), 1)
    multiprocessors = properties.multiprocessor_count
    resident = multiprocessors * max(properties.max_shared_memory_per_multiprocessor // _BLOCK_BYTES, 1)
    # Equal units that fill most of the GPU need no merging.
    is_whole = steps == 1 or (lengths is None and _NEARLY_FULL * multiprocessors <= units <= resident)
    if is_whole:
        blocks = units
    elif 4 * units <= resident:  # few blocks stay idle if no block's stretch spans two units
        blocks = units * min(resident // units, steps)
    else:
        blocks = min(units * steps, resident)
    rows = Rows.of(q.shape, cache.k.shape[1], ROWS)
    work = Work(len(q), lengths, keys, band, rows, cl.FastDivisor(blocks), config.step)
    scale = 1.0 if scoring.function is not None else max(abs(scoring.scale), SMALLEST_SCALE)
    results = merging.Results(out, lse, scale)
    slots = merging.create_slots(q, 1 if is_whole else units + blocks, rows.height, config.width, stream)
    arguments = q, cache, results, slots, work, scoring, config
    cl.launch(stream, blocks, None, decode, arguments, programmatic_dependent_launch=can_start_early(stream))
    if not is_whole:
        merging.merge(stream, slots, results, work, cl.cdiv(blocks, units) + 1, config.width)
