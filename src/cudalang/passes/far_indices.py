"""Marks the indices that libNVVM must not take apart.

It extends x + c to 64 bits as it extends x, plus c. That makes addressing fast, and is right for an index in
bounds unless c is about -2^31. Such a c comes of a large constant, times an unrolled loop's count.
"""

from __future__ import annotations

from collections import defaultdict

from cudalang import dtypes
from cudalang.ir.dataflow import incoming_values, reachable
from cudalang.ir.nodes import Function, Operation, Value

_LARGE_BITS = 22
_PASSING_ON = ("add", "sub", "mul", "shl", "and", "or", "xor", "min", "max", "select", "convert", "bitcast")


def mark_far_indices(function: Function) -> None:
    operations = list(function.body.walk())
    large = [operand for op in operations for operand in op.operands if _is_large(operand, op)]
    if not large:
        return
    sources = incoming_values(function)
    sources.update({op.result: op.operands for op in operations if op.opcode in _PASSING_ON})
    users = defaultdict(list)
    for result, operands in sources.items():
        for operand in operands if result.low < 0 or result.high > dtypes.int32.max else ():
            users[operand].append(result)
    far = reachable(large, users)
    for op in operations:
        if (op.opcode == "offset" or "is_index" in op.attributes) and op.operands[-1] in far:
            op.attributes["is_far"] = True


def _is_large(value: Value, user: Operation) -> bool:
    if not value.dtype.is_integer or not isinstance(number := value.constant, int):
        return False
    if user.opcode == "shl" and value is user.operands[1]:
        return number >= _LARGE_BITS
    return abs(dtypes.cast_number(number, dtypes.int32)) >= 1 << _LARGE_BITS
