"""Infers each fragment's layout from its uses.

Some uses want a layout. The others are sites at which several fragments should line up; layouts spread
through them, and what is still open at the end gets a coalesced one. They spread first where a conversion
would cost most, so two layouts that differ meet, and are converted, where that costs least.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.errors import Location
from cudalang.ir import hir
from cudalang.ir.context import current
from cudalang.ir.dataflow import reachable
from cudalang.ir.nodes import Function, Operation, Region
from cudalang.layouts import index_maps
from cudalang.layouts.fragments import Layout, Shape
from cudalang.layouts.index_maps import IndexMap
from cudalang.layouts.matrices import thread_bits
from cudalang.layouts.shared_tiles import CHUNK
from cudalang.tile.analysis.element_accesses import distributed_fragments, index_map_of
from cudalang.tile.analysis.handles import moves_at
from cudalang.tile.analysis.tensor_cores import choose_product
from cudalang.tile.analysis.wide_accesses import Runs, element_bytes
from cudalang.tile.device import tensor_memory
from cudalang.tile.device.products import Product
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import FragmentBuffer, Reason, Team, TensorBuffer
from cudalang.tile.recording.program import Program, is_parallel, step_of, team_of
from cudalang.tile.values import Fragment, TensorTile

_SMALL_TABLE = 32  # elements, up to which replicating a fragment is what the user means
_LOOP_TRIPS = 16  # how much more often a loop's body is taken to run than the code around it
# The order in which layouts spread. Replication must reach what a table is computed from, since producer
# warps cannot convert. A vector's layout is only a guess at a matrix's.
_REPLICATION, _ORDINARY, _GUESS = range(3)


class Member(NamedTuple):
    buffer: FragmentBuffer
    axes: tuple[int, ...]  # the site's axis for each of its own that varies
    is_written: bool = False
    part: IndexMap | None = None  # its map to the site, where `axes` do not say it all

    @staticmethod
    def of(buffer: FragmentBuffer, index_map: IndexMap, is_written: bool = False) -> Member:
        axes = tuple(along.axis for along in index_map if along.axis is not None)
        return Member(buffer, axes, is_written, index_map)

    @property
    def index_map(self) -> IndexMap:
        return self.part or index_maps.whole(self.buffer.shape, self.axes)


def _whole(buffer: FragmentBuffer, is_written: bool = False) -> Member:
    return Member(buffer, tuple(range(len(buffer.shape))), is_written)


@dataclass(eq=False)
class Site:
    """An operation or a parallel loop that is cheapest if the layouts of its member fragments line up."""

    shape: Shape
    team: Team
    location: Location | None
    members: list[Member] = field(default_factory=list)
    converts: bool = False  # whether converting is its purpose, so that even stated layouts may differ
    layout: Layout | None = None
    reason: Reason = field(default_factory=Reason)
    trips: int = 1  # an estimate of how often it runs
    itemsize: int = 0  # of the widest elements that it can move to or from memory in runs


class _Wish(NamedTuple):
    """The layout in which an instruction needs a fragment."""

    buffer: FragmentBuffer
    layout: Layout
    reason: Reason
    trips: int


class Inference:
    def __init__(self, function: Function, tiles: Program) -> None:
        self.tiles = tiles
        self.sites: list[Site] = []
        self.site_of: dict[Operation, Site] = {}  # of parallel loops
        self.loop_maps: dict[Operation, IndexMap] = {}  # of accesses that follow a parallel loop's indices
        self.products: dict[Operation, Product] = {}
        self.replicated: dict[FragmentBuffer, Operation] = {}  # each with the first access that caused it
        self._wishes: list[_Wish] = []
        self._trips = 1  # of the operation that is being noted
        self._distributed = distributed_fragments(function, tiles)
        gemms = [step for step in map(step_of, function.body.walk()) if type(step) is steps.Gemm]
        self._chained = any(isinstance(step.a, Fragment) for step in gemms)
        self._accumulators = {step.c.buffer for step in gemms}
        self._collect(function.body, None, 1)
        self._solve()
        self._warn_of_replication()

    def _collect(self, region: Region, loop: hir.For | None, trips: int) -> None:
        for op in region.operations:
            self._trips, earlier = trips, len(self.sites)
            for source, destination in moves_at(op, self.tiles):
                members = [_whole(source), _whole(destination, is_written=True)]
                self.sites.append(Site(source.shape, source.team, op.location, members, converts=True))
            if (step := step_of(op)) is not None:
                self._note(op, step, loop)
            elif isinstance(op, hir.For) and op.parallel:
                if loop is not None:
                    raise cl.TypeCheckingError("parallel loops cannot be nested", location=op.location)
                sizes = map(element_bytes, Runs(op, CHUNK).widths)
                self.site_of[op] = Site(op.parallel, team_of(op), op.location, itemsize=max(sizes, default=0))
                self.sites.append(self.site_of[op])
            for site in self.sites[earlier:]:
                site.trips = trips
            inner_trips = trips * _LOOP_TRIPS if isinstance(op, hir.Loop) else trips
            for inner in op.regions:
                self._collect(inner, op if is_parallel(op) else loop, inner_trips)

    def _note(self, op: Operation, step: steps.Step, loop: hir.For | None) -> None:
        team: Team = team_of(op)
        if loop is not None and step.is_collective:
            message = "a parallel loop can only read and write single elements of tiles"
            raise cl.TypeCheckingError(message, location=op.location)
        for tile in step.tiles():
            if isinstance(tile, Fragment) and tile.buffer.team != team:
                message = f"{tile.buffer.label()} is in the registers of another team"
                raise cl.TypeCheckingError(message, location=op.location)
        if isinstance(step, steps.Map):
            shape = step.result.shape
            members = [
                Member.of(x.buffer, x._map_to(shape)) for x in step.operands if isinstance(x, Fragment)
            ]
            members.append(_whole(step.result.buffer, is_written=True))
            self.sites.append(Site(shape, team, op.location, members))
        elif isinstance(step, steps.Insert):
            members = [_whole(step.source.buffer), Member.of(step.destination.buffer, step.index_map, True)]
            self.sites.append(Site(step.source.shape, team, op.location, members))
        elif isinstance(step, steps.Reduce) and step.axis is not None:
            members = [_whole(step.source.buffer), Member(step.result.buffer, (1 - step.axis,))]
            self.sites.append(Site(step.source.shape, team, op.location, members, converts=True))
        elif isinstance(step, steps.Scan | steps.Unpack):
            index_map = (
                step.index_map if isinstance(step, steps.Unpack) else index_maps.whole(step.source.shape)
            )
            members = [Member.of(step.source.buffer, index_map), _whole(step.result.buffer, is_written=True)]
            self.sites.append(Site(step.result.shape, team, op.location, members))
        elif isinstance(step, steps.SoftmaxStep):
            self._note_softmax(op, step, team)
        elif isinstance(step, steps.Read | steps.Write) and isinstance(step.tile, Fragment):
            self._note_element(op, step, loop)
        elif isinstance(step, steps.Copy):
            self._note_copy(op, step, team)
        elif type(step) is steps.Gemm:
            self._note_product(op, step, team)

    def _note_softmax(self, op: Operation, step: steps.SoftmaxStep, team: Team) -> None:
        if len({each.buffer for each in step.reads()}) < len(step.reads()):
            message = "scores, peak, total and sums must be different fragments"
            raise cl.InvalidValueError(message, location=op.location)
        rows = [Member(each.buffer, (0,)) for each in (step.peak, step.total)]
        for matrices in ((step.scores, step.weights), *zip(step.sums)):
            members = [*(_whole(each.buffer, each is not step.scores) for each in matrices), *rows]
            self.sites.append(Site(matrices[0].shape, team, op.location, members, converts=True))

    def _note_product(self, op: Operation, step: steps.Gemm, team: Team) -> None:
        product = self.products[op] = choose_product(step, team, self._chained)
        name, sums = product.instruction, step.c.buffer
        self._require(sums, product.layout, Reason(f"as the accumulator of {name}", op.location))
        if isinstance(step.a, Fragment) and product.operand_layout is not None:
            reason = Reason(f"as operand A of {name}", op.location)
            self._require(step.a.buffer, product.operand_layout, reason)
        if name == "tcgen05" and sums.tensor_memory is None:
            sums.tensor_memory = self.tiles.add(TensorBuffer(sums.shape, cl.float32, location=op.location))

    def _note_copy(self, op: Operation, step: steps.Copy, team: Team) -> None:
        sides = (step.source, step.destination)
        members = [_whole(x.buffer, x is step.destination) for x in sides if isinstance(x, Fragment)]
        site = Site(step.source.shape, team, op.location, members, converts=True)
        if any(isinstance(side, TensorTile) for side in sides):
            site.layout = tensor_memory.layout_for(site.shape, team)
            site.reason = Reason("for tensor memory", op.location)
        elif len(members) == 1:
            site.itemsize = next(side.dtype.itemsize for side in sides if not isinstance(side, Fragment))
        self.sites.append(site)

    def _note_element(self, op: Operation, step: steps.Read | steps.Write, loop: hir.For | None) -> None:
        buffer = step.tile.buffer
        if loop is not None and (index_map := index_map_of(op, loop)) is not None:
            self.site_of[loop].members.append(Member.of(buffer, index_map, isinstance(step, steps.Write)))
            self.loop_maps[op] = index_map
        elif buffer.layout is None and not buffer.is_computed and buffer not in self._distributed:
            buffer.layout = Layout.replicated(buffer.shape, buffer.team.size)
            buffer.reason = Reason("since its elements are used as scalars", op.location)
            self.replicated[buffer] = op

    def _require(self, buffer: FragmentBuffer, layout: Layout, reason: Reason) -> None:
        """Note the layout that an instruction needs. A fragment that gets another is converted there."""
        self._wishes.append(_Wish(buffer, layout, reason, self._trips))

    def _solve(self) -> None:
        self._uses: dict[FragmentBuffer, list[tuple[Site, Member]]] = defaultdict(list)
        for site in sorted(self.sites, key=lambda site: site.converts):
            _refuse_stated_conflicts(site)
            for member in _stored(site):
                self._uses[member.buffer].append((site, member))
        self._pending: list[tuple[int, float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        for buffer in self._uses:
            if buffer.layout is not None:
                self._offer_buffer(buffer)
        for buffer, layout, reason, trips in sorted(self._wishes, key=lambda wish: -wish.trips):
            if buffer in self._accumulators:  # it would be converted both ways at each product
                self._decide(buffer, layout, reason)
            self._offer(_ORDINARY, _cost(buffer, trips), self._decide, buffer, layout, reason)
        for site in self.sites:
            if site.layout is not None:
                self._offer_site(site)
        self._spread()
        for buffer in self._uses:
            if buffer.preferred is not None:
                self._decide(buffer, buffer.preferred, Reason("to keep rows in few threads", buffer.location))
                self._spread()
        # A layout for a slice can be widened to the whole fragment, but seldom the other way round.
        for site in sorted(self.sites, key=lambda site: (-_cuts(site), -len(site.shape), site.converts)):
            if site.layout is None and (_stored(site) or site in self.site_of.values()):
                site.layout, site.reason = self._default_layout(site), Reason("by default", site.location)
                self._offer_site(site)
                self._spread()
        for buffer in self.tiles.fragments.values():
            if buffer.layout is None:
                run = CHUNK // buffer.dtype.itemsize if buffer in self._uses or buffer.is_computed else 1
                buffer.layout = Layout.coalesced(buffer.shape, buffer.team.size, run)
                why = "by default; it is computed in the layout of each use" if buffer.is_computed else ""
                buffer.reason = Reason(why or "by default", buffer.location)

    def _warn_of_replication(self) -> None:
        for buffer, access in self.replicated.items():
            if (count := math.prod(buffer.shape)) > _SMALL_TABLE:
                current().location = access.location
                current().warn(
                    f"this index makes every thread hold all {count:,} elements of {buffer.label()}. "
                    "Index it by a parallel loop's own indices, take a view such as f[:, 0], or use a "
                    "shared tile. If it is meant, state layout=tile.Layout.replicated(…)"
                )

    def _offer(self, rank: int, cost: float, decide: Callable[..., None], *arguments: Any) -> None:
        decision: Callable[[], None] = functools.partial(decide, *arguments)
        heapq.heappush(self._pending, (rank, -cost, next(self._order), decision))

    def _spread(self) -> None:
        while self._pending:
            heapq.heappop(self._pending)[-1]()

    def _decide(self, buffer: FragmentBuffer, layout: Layout, reason: Reason) -> None:
        if buffer.layout is None:
            buffer.layout, buffer.reason = layout, reason
            self._offer_buffer(buffer)

    def _offer_buffer(self, buffer: FragmentBuffer) -> None:
        """Offer a fragment's layout to the sites that use it."""
        assert buffer.layout is not None
        for site, member in self._uses[buffer]:
            if not _suits_any_layout(member):
                is_guess = not _spans(member, site)
                rank = _GUESS if is_guess else _rank(buffer.layout, site)
                self._offer(rank, _cost_at(site, member), self._lead, site, member)

    def _offer_site(self, site: Site) -> None:
        """Offer a site's layout to its members."""
        assert site.layout is not None
        # Of a vector's layouts as a row and as a column, one that each warp has whole converts by shuffles.
        for member in sorted(_stored(site), key=lambda x: _spread_over_warps(site, x)):
            if not (site.layout.is_replicated and member.buffer in self._distributed):
                self._offer(_rank(site.layout, site), _cost_at(site, member), self._follow, site, member)

    def _lead(self, site: Site, member: Member) -> None:
        if site.layout is None and member.buffer.layout is not None:
            known = None if _spans(member, site) else self._known_layout_for(site)
            site.layout = known or index_maps.leading(member.buffer.layout, member.index_map, site.shape)
            site.reason = member.buffer.reason
            if site.layout is not None:
                self._offer_site(site)

    def _follow(self, site: Site, member: Member) -> None:
        if site.layout is not None and member.buffer.layout is None:
            layout = index_maps.following(site.layout, member.index_map, member.buffer.shape)
            if layout is not None:
                self._decide(member.buffer, layout, site.reason)

    def _default_layout(self, site: Site) -> Layout:
        """Choose runs that fill an access, in the copies of these elements that run most often."""

        def neighbours(one: Site) -> list[Site]:
            others = [other for member in _stored(one) for other, _ in self._uses[member.buffer]]
            return [other for other in others if other.layout is None and other.shape == site.shape]

        copies = [(x.trips, x.itemsize) for x in reachable([site], neighbours) if x.itemsize]
        widest = max((member.buffer.dtype.itemsize for member in _stored(site)), default=CHUNK)
        return Layout.coalesced(site.shape, site.team.size, CHUNK // (max(copies)[1] if copies else widest))

    def _known_layout_for(self, site: Site) -> Layout | None:
        """Find another site's layout that suits all of this site's vectors, as in an outer product."""
        fixed = [
            (member.buffer.layout, member.index_map)
            for member in _stored(site)
            if member.buffer.layout is not None and not _suits_any_layout(member)
        ]
        alike = (x.layout for x in self.sites if x.layout and (x.shape, x.team) == (site.shape, site.team))
        return next((x for x in alike if all(index_maps.own_registers(x, *each) for each in fixed)), None)


def _stored(site: Site) -> list[Member]:
    return [member for member in site.members if not member.buffer.is_computed]


def _spread_over_warps(site: Site, member: Member) -> bool:
    """Tell whether the site's warps hold different parts of a vector."""
    assert site.layout is not None
    across_warps = thread_bits(site.layout)[1]
    return not _spans(member, site) and any(digit.axis in member.axes for digit in across_warps)


def _spans(member: Member, site: Site) -> bool:
    return all(axis in member.axes or extent == 1 for axis, extent in enumerate(site.shape))


def _suits_any_layout(member: Member) -> bool:
    """Every thread can read from a replicated fragment, so that asks nothing of the others."""
    layout = member.buffer.layout
    return layout is not None and layout.is_replicated and not member.is_written


def _rank(layout: Layout, site: Site) -> int:
    return _REPLICATION if layout.is_replicated and not site.converts else _ORDINARY


def _cost(buffer: FragmentBuffer, trips: int) -> float:
    """Estimate what converting a fragment costs, in bytes."""
    return math.prod(buffer.shape) * buffer.dtype.itemsize * trips


def _cost_at(site: Site, member: Member) -> float:
    """An operation is carried out in the layout of its result, so only its operands can be converted."""
    is_result = member.is_written and index_maps.is_whole(member.index_map, member.buffer.shape)
    return math.inf if is_result else _cost(member.buffer, site.trips) * (1 + member.is_written)


def _cuts(site: Site) -> float:
    """Return how many times larger than the site its largest member is, if that is a few times."""
    ratios = [math.prod(x.buffer.shape) / math.prod(site.shape) for x in _stored(site) if _spans(x, site)]
    return max((ratio for ratio in ratios if math.prod(site.shape) >= site.team.size), default=1)


def _refuse_stated_conflicts(site: Site) -> None:
    """Refuse to convert between stated layouts unasked, since stating them is meant to avoid that."""
    stated = [
        (member.buffer, member.buffer.layout, member.axes)
        for member in site.members
        if member.buffer.is_stated and member.buffer.layout is not None and not _suits_any_layout(member)
        if len(member.axes) == len(member.buffer.shape)
        if member.index_map == index_maps.whole(member.buffer.shape, sorted(member.axes))
    ]
    for (one, wide, outer), (other, narrow, inner) in itertools.permutations(stated, 2):
        if not site.converts and set(inner) <= set(outer):
            needed = wide.projected([outer.index(axis) for axis in inner])
            if needed.threads != narrow.threads:
                raise cl.TypeCheckingError(
                    f"{other.label()} needs two layouts: one {other.reason}, and another {one.reason}",
                    f"tile.copy into a second fragment converts between them.\n    {narrow}\n    {needed}",
                    site.location,
                )
