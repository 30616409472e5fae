"""How the gradients of attention on Hopper are cut into shares of work, and the order of those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl

KEYS = 128  # in a tile
_MOST_PARTS = 6
_STEPS_TO_START = 3  # what a part costs beyond its steps


@dataclass(frozen=True)
class Config:
    dim: int
    causal: bool

    @property
    def queries(self) -> int:
        """In a step."""
        return 8192 // self.dim


@dataclass(frozen=True)
class Share:
    """Some of a tile's steps. They go through each head that reads its keys."""

    batch: Any
    key_head: Any
    start: Any  # the first key
    head: Any  # of the first step
    top: Any  # the first step's first query
    steps: Any
    tops: tuple[Any, Any]  # of each head's first step and of its last

    def after(self, head: Any, top: Any, config: Config) -> tuple[Any, Any]:
        """The head and the first query of the next step."""
        return (head + 1, self.tops[0]) if top == self.tops[1] else (head, top + config.queries)


@dataclass(frozen=True)
class Shares:
    """Heads go in order, to stay in L2, but the `last_heads` go together, longest tiles first.

    Tiles that would leave multiprocessors idle at the end are each split into `parts`.
    """

    whole_tiles: Any
    split_tiles: Any
    early_heads: Any
    parts: cl.FastDivisor
    tiles: cl.FastDivisor  # in one head
    key_heads: cl.FastDivisor  # in one batch
    last_heads: cl.FastDivisor

    @property
    def count(self) -> Any:
        return self.whole_tiles + self.split_tiles * self.parts.value

    def tile(self, index: Any) -> tuple[Any, Any, Any]:
        """A tile's batch, key head and first key."""
        if (late := cl.int32(index - self.early_heads * self.tiles.value)) < 0:
            head, rank = divmod(cl.int32(index), self.tiles)
        else:
            rank, head = divmod(late, self.last_heads)
            head += cl.int32(self.early_heads)
        return (*divmod(head, self.key_heads), rank * KEYS)

    def share(self, index: Any, queries: Any, group: Any, config: Config) -> Share:
        extra = cl.int32(index - self.whole_tiles)
        later, part = divmod(max(extra, 0), self.parts)
        batch, key_head, start = self.tile(min(index, self.whole_tiles) + later)
        low, high = start if config.causal else 0, (queries - 1) // config.queries * config.queries
        each = max((high - low) // config.queries + 1, 0)
        head, top, steps = key_head * group, low, each * group
        if extra >= 0 and steps > 0:
            first, end = (steps * at // self.parts for at in (part, part + 1))
            heads, within = divmod(first, each)
            head, top, steps = head + heads, low + within * config.queries, end - first
        return Share(batch, key_head, start, head, top, steps, (low, high))


def plan_shares(
    shape: tuple[int, ...], key_shape: tuple[int, ...], multiprocessors: int, config: Config
) -> Shares:
    (batch, key_heads, keys, _), enough = key_shape, 2 * multiprocessors
    tiles, all_heads = cl.cdiv(keys, KEYS), batch * key_heads
    count, steps = all_heads * tiles, cl.cdiv(shape[2], config.queries) * (shape[1] // key_heads)
    if config.causal:  # the longest tile takes twice the mean
        last_heads, split = min(all_heads, cl.cdiv(enough, tiles)), count
        parts = max(min(cl.cdiv(enough, count), _MOST_PARTS, steps // (4 * _STEPS_TO_START)), 1)
    else:
        last_heads, split = 1, count % multiprocessors

        def estimate(parts: int) -> Any:
            """Its low bits hold `parts`."""
            waves = cl.cdiv(split * parts, multiprocessors)
            return waves * (cl.cdiv(steps, parts) + _STEPS_TO_START * (parts > 1)) * 8 + parts

        parts = min([estimate(parts) for parts in range(1, _MOST_PARTS + 1)]) % 8
    split = split if parts > 1 else 0
    divisors = map(cl.FastDivisor, (parts, tiles, key_heads, last_heads))
    return Shares(count - split, split, all_heads - last_heads, *divisors)
