"""Happens-before, kept as a graph that only grows and is searched only when two accesses conflict.

A node stands for a body of knowledge: all that its two parents stand for, and perhaps one fact, which says
that everything an actor did before the node was made has happened. Node 0 knows nothing. Nodes are numbered
in order of time, and an access is stamped with such a number, so a search for it never goes below its stamp.
Vector clocks would cost time and space in proportion to the number of threads at each synchronisation.
"""

from __future__ import annotations

import array
import heapq
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cudalang.sim.arrays import run_starts
from cudalang.sim.ptx.operands import Array, Instruction

# An actor is its number times ACTOR_KINDS, plus its kind. An operation's number is the stamp of its access,
# and an atomic write's is its stamp and thread.
ACTOR_KINDS = 8
NOBODY, THREAD, WARP, BLOCK, COPIES, OPERATION, GATE, ATOMIC_WRITE = range(8)
# The number of a GATE is a set of the flags below. Only a search that names one sees the gate's left parent.
FENCES_SHARED, FENCES_GLOBAL = 1, 2  # it has passed through a proxy fence; such a search counts nothing else
IN_TIME = 4  # it was executed earlier, but its memory accesses are not ordered
BY_ATOMIC = 8  # an atomic acquired it, and might not have if the threads had run in another order
FENCES = FENCES_SHARED | FENCES_GLOBAL

_REMEMBERED_SEARCHES = 4096
_SEARCHES_BEHIND = 4


class History:
    def __init__(self) -> None:
        self.actors = array.array("q", [0])
        self.lefts, self.rights = array.array("i", [0]), array.array("i", [0])
        self._sites: dict[tuple[Instruction, str | None], int] = {}
        self._searches: dict[tuple[int, int], _Search] = {}
        self.gates_made = 0  # their flags
        self.hubs: set[int] = set()  # nodes that many threads have acquired, whose one search serves them all

    def __len__(self) -> int:
        return len(self.actors)

    def add(self, actor: int, left: int, right: int) -> int:
        self.actors.append(actor)
        self.lefts.append(left)
        self.rights.append(right)
        return len(self.actors) - 1

    def join(self, left: int, right: int) -> int:
        return self.add(NOBODY, left, right) if left and right and left != right else left or right

    def gate(self, flag: int, node: int) -> int:
        self.gates_made |= flag
        return self.add(flag * ACTOR_KINDS + GATE, node, 0)

    def gates(self, flag: int, nodes: Array) -> Array:
        """Each of `nodes` behind a gate."""
        self.gates_made |= flag
        starts = run_starts(nodes)
        behind: Array = self.add_many(flag * ACTOR_KINDS + GATE, nodes[starts], 0)[starts.cumsum() - 1]
        return np.where(nodes, behind, 0)

    def add_many(self, actors: Any, lefts: Array, rights: Any) -> Array:
        first, count = len(self.actors), len(lefts)
        for column, values, dtype in (
            (self.actors, actors, np.int64),
            (self.lefts, lefts, np.int32),
            (self.rights, rights, np.int32),
        ):
            column.frombytes(np.full(count, values, dtype).tobytes())
        return np.arange(first, first + count)

    def chain(self, starts: Array, actors: Any, lefts: Array, onto: Any = 0) -> Array:
        """Add nodes that each also know the one before, or at a start, that run's entry of `onto`."""
        rights = np.arange(len(self.actors) - 1, len(self.actors) - 1 + len(lefts))
        rights[starts] = onto
        return self.add_many(actors, lefts, rights)

    def stamp(self, instruction: Instruction, what: str | None) -> int:
        """A node that only marks a time. Nothing links to it, so its left side can name the instruction."""
        return self.add(NOBODY, self._sites.setdefault((instruction, what), len(self._sites)), 0)

    def site(self, stamp: int) -> tuple[Instruction, str | None]:
        return list(self._sites)[self.lefts[stamp]]

    def knows(self, node: int, actors: Sequence[int], stamp: int, gates: int) -> bool:
        """Whether `node` has a fact after `stamp` on any of `actors`, looking through these `gates`."""
        # Each operation of a thread has a node of its own, but they can share the search from its parent.
        if node >= stamp and not self.rights[node] and self.actors[node] % ACTOR_KINDS == THREAD:
            if self.actors[node] in actors and not gates & FENCES:
                return True
            node = self.lefts[node]
        if node < stamp:
            return False
        search = self._searches.get((node, gates))
        if search is None:
            if len(self._searches) >= _REMEMBERED_SEARCHES:
                self._searches = dict(list(self._searches.items())[_REMEMBERED_SEARCHES // 2 :])
            search = self._searches[node, gates] = _Search(node, gates)
        return (
            search.has(actors, stamp)
            or any(self.knows(hub, actors, stamp, gates & ~FENCES) for hub in search.hubs)
            or self._extend(search, actors, stamp, gates)
        )

    def _extend(self, search: _Search, wanted: Sequence[int], stamp: int, gates: int) -> bool:
        frontier, facts, past_fence = search.frontier, search.facts, gates & ~FENCES
        while frontier and -frontier[0] >> 1 >= stamp:
            entry = -heapq.heappop(frontier)
            if entry == search.latest:
                continue
            search.latest, node, counts = entry, entry >> 1, entry & 1
            if counts and node in self.hubs and search.root not in self.hubs:
                search.hubs.append(node)
                if self.knows(node, wanted, stamp, past_fence):
                    return True
                continue
            actor, left, right = self.actors[node], self.lefts[node], self.rights[node]
            if right:
                heapq.heappush(frontier, -(2 * right + counts))
            if actor % ACTOR_KINDS == GATE:
                if opened := actor // ACTOR_KINDS & (past_fence if counts else gates):
                    heapq.heappush(frontier, -(2 * left + (1 if opened & FENCES else counts)))
                continue
            if left:
                heapq.heappush(frontier, -(2 * left + counts))
            if counts and actor and facts.get(actor, 0) < node:
                facts[actor] = node
                if actor in wanted:
                    return True
            earlier = self._searches.get((node, past_fence if counts else gates))
            if earlier is not None and earlier is not search:
                search.behind = [earlier.facts, *search.behind[: _SEARCHES_BEHIND - 1]]
                if search.has(wanted, stamp):
                    return True
        return False


class _Search:
    """A search from one node, newest first, that goes only as far back as questions have needed."""

    __slots__ = ("behind", "facts", "frontier", "hubs", "latest", "root")

    def __init__(self, node: int, gates: int) -> None:
        # An entry is twice a node, plus one if its facts count, negated for the sake of the heap.
        self.frontier = [-(2 * node + (not gates & FENCES))]
        self.facts: dict[int, int] = {}
        self.behind: list[dict[int, int]] = []  # the facts of searches from nodes that this one has passed
        self.root, self.latest = node, -1
        self.hubs: list[int] = []

    def has(self, actors: Iterable[int], stamp: int) -> bool:
        for facts in (self.facts, *self.behind):
            for actor in actors:
                if (node := facts.get(actor, 0)) >= stamp:
                    self.facts[actor] = node
                    return True
        return False
