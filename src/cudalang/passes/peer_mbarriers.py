"""Lets an arrival through a SHARED pointer reach another block.

Such a pointer may name a peer's mbarrier, but the instructions that return a state work only on this block's.
The cluster form is taken where the state is unused and the pointer does not plainly come from a shared array.
"""

from __future__ import annotations

from cudalang import dtypes
from cudalang.dtypes import MemorySpace
from cudalang.ir.nodes import Function, Operation, Region, Value
from cudalang.isa.rows import mbarrier as rows

_ROWS = (rows.ARRIVE, rows.ARRIVE_EXPECT_BYTES, rows.COUNT_BYTES)
_CLUSTER_POINTER = dtypes.pointer_to(None, MemorySpace.SHARED_CLUSTER)


def reach_peer_mbarriers(function: Function) -> None:
    """For targets with clusters, once dead code is gone."""
    operations = list(function.body.walk())
    used = {operand for op in operations for operand in op.operands}
    for region in [function.body, *(region for op in operations for region in op.regions)]:
        _rewrite(region, used)


def _may_name_peer(op: Operation, used: set[Value]) -> bool:
    if op.opcode != "intrinsic" or (form := op.attributes["form"]).row not in _ROWS:
        return False
    return form.inputs[0].type == "shared" and op.operands[0].origin is None and used.isdisjoint(op.results)


def _rewrite(region: Region, used: set[Value]) -> None:
    rewritten = []
    for op in region.operations:
        if _may_name_peer(op, used):
            cast = Operation("bitcast", op.operands[:1], {}, op.location)
            form = op.attributes["form"]
            op.attributes["form"] = form.row.form(**{**form.choices, "space": "shared::cluster"})
            op.operands[0], op.results = cast.add_result(_CLUSTER_POINTER), []
            rewritten.append(cast)
        rewritten.append(op)
    region.operations = rewritten
