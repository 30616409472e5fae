"""`paged_attention`: it checks the operands, and views them as those of `attention`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.attention import checks, copies
from cudalang.kernels.decoding import launching
from cudalang.kernels.decoding.kernel import Cache
from cudalang.kernels.matmul.batches import with_axis
from cudalang.kernels.routing import library_function

_NAME = "paged_attention"


@library_function
def paged_attention(
    q: Any,
    keys: Any,
    values: Any,
    page_table: Any,
    lengths: Any,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    score_mod: cl.Constant[Callable[..., Any] | None] = None,
    score_args: tuple[Any, ...] = (),
    return_lse: cl.Constant[bool] = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`attention` for the last token of each sequence, whose keys and values lie in pages.

    Args:
        q: (batch, heads, dim). Its place in its sequence is `length - 1`.
        keys, values: (pages, page size, key heads, dim).
        page_table: `int32` of (batch, most pages). Key j of sequence i is in page `page_table[i, j // size]`.
        lengths: `int32` of (batch,). The host never reads it, or the table.

    The rest is as for `attention`. The logarithms are (batch, heads).
    """
    _check_operands(q, keys, values, page_table, lengths)
    capacity = keys.shape[1] * page_table.shape[1]
    options = scale, window, score_mod, score_args
    band, scoring = checks.options(_NAME, (capacity, capacity, q.shape[2]), False, *options, stream)
    inputs = {"q": q, "keys": keys, "values": values, "page_table": page_table, "lengths": lengths}
    out = operands.result(_NAME, out, q.shape, q.dtype, stream, q, **inputs)
    lse = cl.empty_like(q, q.shape[:2], cl.float32, stream=stream) if return_lse else None
    if not operands.is_empty(q):
        k, v = [copies.readable(x.permute((0, 2, 1, 3)), stream) for x in (keys, values)]
        cache, queries = Cache(k, v, page_table, cl.FastDivisor(keys.shape[1])), with_axis(q, 2)
        target = copies.writable(result := with_axis(out, 2), stream)
        logs = None if lse is None else with_axis(lse, 2)
        launching.attend(
            stream, copies.readable(queries, stream), cache, lengths, target, logs, band, scoring
        )
        copies.deliver(target, result, stream)
    return (out, lse) if return_lse else out


def _check_operands(q: Any, keys: Any, values: Any, page_table: Any, lengths: Any) -> None:
    operands.check(_NAME, "q", q, checks.DTYPES, 3)
    operands.check(_NAME, "keys", keys, [q.dtype], 4)
    operands.check(_NAME, "values", values, [q.dtype], 4)
    operands.check(_NAME, "page_table", page_table, [cl.int32], 2)
    operands.check(_NAME, "lengths", lengths, [cl.int32], 1)
    capacity = keys.shape[1] * page_table.shape[1]
    for rule, holds in (
        ("'keys' and 'values' must have one shape", keys.shape == values.shape),
        ("the dim of 'q' and 'keys' must agree", q.shape[2] == keys.shape[3]),
        *checks.head_rules(q.shape[1], keys.shape[2], q.shape[2]),
        ("there must be a page, with room for a key", min(keys.shape[:2]) > 0),
        ("'page_table' and 'lengths' need a row for each of 'q'", len(q) == len(page_table) == len(lengths)),
        (f"a row of pages may hold {checks.MOST_ROWS:,} keys", capacity <= checks.MOST_ROWS),
        ("batch × heads × a row's keys may be 2^35", len(q) * q.shape[1] * capacity <= 2**35),
    ):
        if not holds:
            raise cl.InvalidValueError(
                f"{_NAME}: {rule}, but q is {q.shape}, keys {keys.shape}, values {values.shape}, "
                f"page_table {page_table.shape} and lengths {lengths.shape}"
            )
