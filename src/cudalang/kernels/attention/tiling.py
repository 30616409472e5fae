"""How attention is cut into tiles of queries, and which block takes each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl

GROUP_ROWS = 64  # the queries of one warpgroup
_GAIN_OF_THREE_GROUPS = 1.2  # in queries a second, at dim 64 on an H100


@dataclass(frozen=True)
class Config:
    dim: int
    causal: bool
    negate: bool = False  # the scores, for a negative scale
    groups: int = 2  # warpgroups that multiply
    keys: int = 128  # in one block
    stages: int = 2

    @property
    def rows(self) -> int:
        """The queries of a tile."""
        return GROUP_ROWS * self.groups

    @property
    def has_uneven_groups(self) -> bool:
        """Whether a tile's early warpgroups may need one block fewer than its last."""
        return self.causal and self.keys % self.rows != 0

    def blocks_seen(self, end_row: Any, key_count: Any) -> Any:
        """How many blocks of keys the queries before `end_row` need."""
        seen = min(end_row, key_count) if self.causal else key_count
        return cl.int32(cl.uint32(seen + self.keys - 1) // self.keys)


def choose_config(shape: tuple[int, ...], multiprocessors: int, causal: bool, negate: bool) -> Config:
    """At dim 64 a softmax outlasts a turn, so three warpgroups are faster if there is work for them."""
    batch, heads, length, dim = *shape[:3], 64 if shape[3] <= 64 else 128  # TMA pads with zeros
    two, three = Config(dim, causal, negate), Config(dim, causal, negate, groups=3, stages=3)

    def rows_in_series(config: Config) -> int:
        return int(cl.cdiv(batch * heads * cl.cdiv(length, config.rows), multiprocessors) * config.rows)

    return (
        three if dim == 64 and rows_in_series(three) <= _GAIN_OF_THREE_GROUPS * rows_in_series(two) else two
    )


@dataclass(frozen=True)
class Schedule:
    """Deals units of work to the blocks, left to right and back again. Heads go in order, to stay in L2.

    Causal tiles differ in cost. So the first units are `pairs` of a head's late and early tiles, which all
    cost the same; and the tiles of the `last_heads` follow singly, longest first, to even out the ends.
    """

    pairs: Any
    units: Any
    tiles: cl.FastDivisor  # in one head
    heads: cl.FastDivisor  # in one batch
    heads_per_key_head: cl.FastDivisor
    blocks: cl.FastDivisor
    last_heads: cl.FastDivisor

    def tile_count(self, config: Config) -> Any:
        """This block's; at least 1."""
        return self._rounds(self.units) + (self._rounds(self.pairs) if config.causal else 0)

    def tile(self, index: Any, config: Config) -> tuple[Any, Any, Any]:
        """The first query, the head and the batch of one of this block's tiles."""
        # There are fewer than 2^31 tiles, so the types keep 32 bits even where the arrays need more.
        index, pairs = cl.int32(index), cl.int32(self.pairs)
        last, paired_rounds = cl.int32(self.tiles.value) - 1, self._rounds(pairs)
        if not config.causal:
            head, tile = divmod(self._unit(index), self.tiles)
        elif index < 2 * paired_rounds:
            head, at = divmod(2 * self._unit(index // 2) + index % 2, self.tiles)
            # With an odd number of tiles, every other head runs backwards, so that two middles meet.
            at = last - at if head & self.tiles.value & 1 else at
            tile = at // 2 if at % 2 else last - at // 2
        else:
            rank, head = divmod(self._unit(index - paired_rounds) - pairs, self.last_heads)
            head, tile = head + 2 * pairs // self.tiles, last - rank
        batch, head = divmod(head, self.heads)
        return tile * config.rows, head, batch

    def _unit(self, deal: Any) -> Any:
        own, blocks = cl.int32(cl.block_index(0)), cl.int32(self.blocks.value)
        return deal * blocks + (blocks - 1 - own if deal % 2 else own)

    def _rounds(self, units: Any) -> Any:
        """How many of the first `units` this block gets."""
        whole = units // self.blocks
        return whole + (self._unit(whole) < units)


def plan_schedule(shape: tuple[int, ...], key_heads: int, multiprocessors: int, config: Config) -> Schedule:
    batch, heads, length, _ = shape
    tiles, all_heads = cl.cdiv(length, config.rows), batch * heads
    blocks = min(all_heads * tiles, multiprocessors)
    last_heads = min(all_heads, cl.cdiv(2 * blocks, tiles)) if config.causal else all_heads
    last_heads += (all_heads - last_heads) * tiles % 2
    pairs = (all_heads - last_heads) * tiles // 2
    divisors = map(cl.FastDivisor, (tiles, heads, heads // key_heads, blocks, last_heads))
    return Schedule(pairs, pairs + last_heads * tiles, *divisors)
