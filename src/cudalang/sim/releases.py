"""What atomic writes have released at each address, for the reads that acquire it."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from cudalang.sim.buffers import Buffer
from cudalang.sim.global_memory import Region
from cudalang.sim.history import NOBODY, THREAD, run_ends, run_starts
from cudalang.sim.operands import Array, Instruction
from cudalang.sim.ordering import SCOPES

if TYPE_CHECKING:
    from cudalang.sim.machine import Machine


class Semantics:
    """The order and scope of an atomic instruction."""

    def __init__(self, instruction: Instruction) -> None:
        order = instruction.choose(("acquire", "release", "acq_rel", "sc"), "relaxed")
        self.acquires, self.releases = (
            order not in ("relaxed", "release"),
            order not in ("relaxed", "acquire"),
        )
        self.scope: str = instruction.choose(SCOPES, "gpu")


def synchronize(
    machine: Machine,
    semantics: Semantics,
    buffer: Buffer,
    offsets: Array,
    lanes: Array,
    reads: bool,
    writes: Array | None,
) -> None:
    """The entries are in the order in which they took effect. `writes` marks those that wrote, if any did.

    A release reaches an acquire only within the narrower of their scopes, so each scope has its own chains.
    """
    if not machine.checks.races:
        return
    ordering, history = machine.ordering, machine.history
    narrowest = "gpu" if isinstance(buffer, Region) else "cluster" if machine.cluster_size > 1 else "cta"
    acquired = []
    for scope in SCOPES[: SCOPES.index(narrowest) + 1]:
        if scope != narrowest and scope not in machine.program.scopes:
            continue
        in_reach = SCOPES.index(scope) <= SCOPES.index(semantics.scope)
        heads = buffer.releases.setdefault(scope, {})
        releases = writes is not None and semantics.releases and in_reach
        if not (heads or releases or (writes is not None and ordering.fenced)):
            continue
        keys, order = offsets, np.arange(len(offsets))
        if scope != narrowest:
            width = machine.lanes_per_block * (machine.cluster_size if scope == "cluster" else 1)
            keys = offsets + (lanes + machine.first_thread) // width * len(buffer.data)
        if scope != narrowest or writes is None:
            order = np.argsort(keys, kind="stable")
        keys, members = keys[order], lanes[order]
        starts = run_starts(keys)
        distinct, runs = keys[starts].tolist(), starts.cumsum() - 1
        before = np.fromiter(map(heads.get, distinct, itertools.repeat(0)), np.int64, len(distinct))
        seen = before[runs]
        if writes is not None:
            actors = np.where(writes[order], ordering.actors(members, THREAD), NOBODY) * releases
            carried = ordering.known if releases else ordering.fenced.get(scope)
            lefts = np.zeros_like(members) if carried is None else carried[members] * writes[order]
            if not reads or actors.any() or lefts.any():
                # A store starts a new sequence of releases, where an update continues it.
                nodes = history.chain(starts, actors, lefts, before if reads else 0)
                heads.update(zip(distinct, nodes[run_ends(starts)].tolist(), strict=True))
                seen = np.where(starts, seen, np.roll(nodes, 1))
        if reads and seen.any():
            in_lane_order = np.argsort(members, kind="stable")
            acquired.append((scope, in_reach, members[in_lane_order], seen[in_lane_order]))
    for scope, in_reach, members, seen in acquired:
        if semantics.acquires and in_reach:
            ordering.acquire(members, seen)
        else:
            ordering.observe(members, seen, scope)
