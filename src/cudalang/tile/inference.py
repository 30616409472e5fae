"""Infers each fragment's layout from its uses.

Some uses dictate a layout. The others are sites at which several fragments must line up; layouts spread
through them, and what is still open at the end gets a coalesced one.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import cudalang as cl
from cudalang.errors import Location
from cudalang.ir.nodes import Function, Operation, Region
from cudalang.tile import steps
from cudalang.tile.buffers import FragmentBuffer, Team, TensorBuffer
from cudalang.tile.device import tensor_memory
from cudalang.tile.device.memory import CHUNK
from cudalang.tile.handles import moves_at
from cudalang.tile.layout import Layout, Shape
from cudalang.tile.program import Program, step_of
from cudalang.tile.tensor_cores import Product, choose_product
from cudalang.tile.values import Fragment, TensorTile

Reason = tuple[str, Location | None]


class Member(NamedTuple):
    buffer: FragmentBuffer
    axes: tuple[int, ...]  # the site's axis for each of its own
    is_written: bool


@dataclass(eq=False)
class Site:
    shape: Shape
    team: Team
    location: Location | None
    members: list[Member] = field(default_factory=list)
    converts: bool = False  # whether layouts that differ are converted, rather than refused
    layout: Layout | None = None
    reason: Reason = ("", None)


class Inference:
    def __init__(self, function: Function, tiles: Program) -> None:
        self.tiles = tiles
        self.sites: list[Site] = []
        self.site_of: dict[Operation, Site] = {}  # of element-wise operations and parallel loops
        self.local_axes: dict[Operation, tuple[int, ...]] = {}  # of accesses by a parallel loop's own indices
        self.products: dict[Operation, Product] = {}
        gemms = [step for step in map(step_of, function.body.walk()) if type(step) is steps.Gemm]
        self._chained = any(isinstance(step.a, Fragment) for step in gemms)
        self._collect(function.body, None)
        self._solve()

    def _collect(self, region: Region, loop: Operation | None) -> None:
        for op in region.operations:
            for source, destination in moves_at(op, self.tiles):
                self._site(
                    op,
                    source.shape,
                    source.team,
                    [(source, None, False), (destination, None, True)],
                    converts=True,
                )
            if (step := step_of(op)) is not None:
                self._note(op, step, loop)
            elif "parallel" in op.attributes:
                if loop is not None:
                    raise cl.TypeCheckingError("parallel loops cannot be nested", location=op.location)
                self.site_of[op] = self._site(op, op.attributes["parallel"], op.attributes["team"], [])
            for inner in op.regions:
                self._collect(inner, op if "parallel" in op.attributes else loop)

    def _site(
        self,
        op: Operation,
        shape: Shape,
        team: Team,
        members: list[tuple[FragmentBuffer, tuple[int, ...] | None, bool]],
        converts: bool = False,
    ) -> Site:
        whole = tuple(range(len(shape)))
        self.sites.append(
            Site(shape, team, op.location, [Member(b, axes or whole, w) for b, axes, w in members], converts)
        )
        return self.sites[-1]

    def _note(self, op: Operation, step: steps.Step, loop: Operation | None) -> None:
        team: Team = op.attributes["team"]
        if loop is not None and step.is_collective:
            raise cl.TypeCheckingError(
                "a parallel loop can only read and write single elements of tiles", location=op.location
            )
        for tile in (*step.reads(), *step.writes()):
            if isinstance(tile, Fragment) and tile.buffer.team != team:
                raise cl.TypeCheckingError(
                    f"{tile.buffer.label()} is in the registers of another team", location=op.location
                )
        if isinstance(step, steps.Map):
            rank = len(step.result.shape)
            read = [(x.buffer, x.axes_in(rank), False) for x in step.operands if isinstance(x, Fragment)]
            self.site_of[op] = self._site(
                op, step.result.shape, team, [*read, (step.result.buffer, None, True)]
            )
        elif isinstance(step, steps.Reduce) and step.axis is not None:
            members = [(step.source.buffer, None, False), (step.result.buffer, (1 - step.axis,), False)]
            self._site(op, step.source.shape, team, members, converts=True)
        elif isinstance(step, steps.Read | steps.Write) and isinstance(step.tile, Fragment):
            self._note_element(op, step, loop)
        elif isinstance(step, steps.Copy):
            self._note_copy(op, step, team)
        elif type(step) is steps.Gemm:
            product = self.products[op] = choose_product(step, team, self._chained)
            accumulator = step.c.buffer
            self._require(
                accumulator, product.layout, (f"as the accumulator of {product.instruction}", op.location)
            )
            if isinstance(step.a, Fragment) and product.operand_layout is not None:
                self._require(
                    step.a.buffer,
                    product.operand_layout,
                    (f"as operand A of {product.instruction}", op.location),
                )
            if product.instruction == "tcgen05" and accumulator.tensor_memory is None:
                accumulator.tensor_memory = self.tiles.add(
                    TensorBuffer(accumulator.shape, cl.float32, location=op.location)
                )

    def _note_copy(self, op: Operation, step: steps.Copy, team: Team) -> None:
        sides = (step.source, step.destination)
        members: list[tuple[FragmentBuffer, tuple[int, ...] | None, bool]] = [
            (side.buffer, None, side is step.destination) for side in sides if isinstance(side, Fragment)
        ]
        site = self._site(op, step.source.shape, team, members, converts=True)
        if any(isinstance(side, TensorTile) for side in sides):
            site.layout, site.reason = (
                tensor_memory.layout_for(site.shape, team),
                ("for tensor memory", op.location),
            )

    def _note_element(self, op: Operation, step: steps.Read | steps.Write, loop: Operation | None) -> None:
        buffer, is_write = step.tile.buffer, isinstance(step, steps.Write)
        own = [] if loop is None else next(x for x in loop.regions[0].operations if step_of(x)).results
        axes = tuple(own.index(index.value) for index in step.indices if index.value in own)
        site = None if loop is None else self.site_of[loop]
        if (
            site is not None
            and len(set(axes)) == len(buffer.shape)
            and tuple(site.shape[a] for a in axes) == buffer.shape
        ):
            if not is_write or len(axes) == len(own):
                site.members.append(Member(buffer, axes, is_write))
                self.local_axes[op] = axes
                return
        if site is not None and is_write:
            raise cl.TypeCheckingError(
                f"a parallel loop over {site.shape} can write only to a fragment of that shape, at its own indices",
                "To combine elements, use tile.reduce.",
                op.location,
            )
        self._require(
            buffer,
            Layout.replicated(buffer.shape, buffer.team.size),
            ("since its elements are used as scalars", op.location),
        )

    def _require(
        self, buffer: FragmentBuffer, layout: Layout, reason: Reason, through: Site | None = None
    ) -> None:
        if buffer.layout is None:
            buffer.layout, buffer.reason = layout, reason
        elif buffer.layout.threads != layout.threads:
            first, second = (f"{why} ({where and where.brief()})" for why, where in (buffer.reason, reason))
            raise cl.TypeCheckingError(
                f"{buffer.label()} needs two layouts: one {first}, and another {second}",
                f"tile.copy into a second fragment converts between them.\n    {buffer.layout}\n    {layout}",
                reason[1] if through is None else through.location,
            )

    def _solve(self) -> None:
        while True:
            # Sites that must line up come first, so that one which can convert never causes a conflict.
            pending = sorted(self.sites, key=lambda site: site.converts)
            if any(self._spread(site, guess=False) for site in pending) or any(
                self._spread(site, guess=True) for site in pending
            ):
                continue
            undecided = [
                site for site in pending if site.layout is None and (site.members or not site.converts)
            ]
            if not undecided:
                break
            site = max(undecided, key=lambda site: len(site.shape))
            run = CHUNK // max((member.buffer.dtype.itemsize for member in site.members), default=CHUNK)
            site.layout, site.reason = (
                Layout.coalesced(site.shape, site.team.size, run),
                ("by default", site.location),
            )
        for buffer in self.tiles.fragments.values():
            if buffer.layout is None:
                self._require(
                    buffer, Layout.coalesced(buffer.shape, buffer.team.size), ("by default", buffer.location)
                )

    def _spread(self, site: Site, guess: bool) -> bool:
        """Returns whether anything was decided. With `guess`, a vector's layout may decide a matrix's."""
        if site.layout is None:
            for buffer, axes, is_written in sorted(site.members, key=lambda member: not member.is_written):
                layout = buffer.layout
                # Every thread can read from a replicated fragment, so that asks nothing of the others.
                if (
                    layout is not None
                    and (is_written or not layout.is_replicated)
                    and (guess or len(axes) == len(site.shape))
                ):
                    site.layout, site.reason = layout.extended(site.shape, axes), buffer.reason
                    return True
            return False
        decided = False
        for buffer, axes, is_written in site.members:
            if buffer.layout is None or not (
                site.converts or (buffer.layout.is_replicated and not is_written)
            ):
                decided |= buffer.layout is None
                self._require(buffer, site.layout.projected(axes), site.reason, site)
        return decided
