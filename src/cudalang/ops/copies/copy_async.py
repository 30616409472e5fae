"""cp.async: each thread copies 4, 8 or 16 bytes from global to shared memory without waiting."""

from __future__ import annotations

from cudalang.isa.rows import copy_async as rows
from cudalang.ops.core.arguments import expect_constant_int, expect_flag, expect_in_range, expect_predicate
from cudalang.ops.core.builtin import builtin
from cudalang.ops.core.emit import emit
from cudalang.ops.sync.mbarrier import expect_mbarrier
from cudalang.ops.values.pointer import Pointer
from cudalang.ops.values.scalar import Integer, Scalar


@builtin
def copy_async_global_to_shared(
    dst: Pointer,
    src: Pointer,
    bytes: int,
    *,
    source_bytes: Integer | None = None,
    ignore_source: Scalar | bool | None = None,
    cache_global: bool = False,
) -> None:
    """Start a copy between addresses that are multiples of `bytes`.

    With `source_bytes`, only that many are read and the rest are zeros. If `ignore_source` is true, all are
    zeros, which takes fewer instructions. `cache_global` bypasses L1.
    """
    size, partial = expect_constant_int(bytes, "bytes"), source_bytes is not None
    read = expect_in_range(source_bytes, "source_bytes", 0, size) if partial else None
    cache = "cg" if expect_flag(cache_global, "cache_global") else "ca"
    ignores = None if ignore_source is None else expect_predicate(ignore_source, "ignore_source")
    emit(
        rows.COPY,
        dst,
        src,
        read if partial else ignores,
        bytes=size,
        cache=cache,
        partial=partial,
        optional=ignores is not None,
    )


@builtin
def copy_async_commit_group() -> None:
    """Close a group of the copies that this thread has started since the last one."""
    emit(rows.COMMIT_GROUP)


@builtin
def copy_async_wait_group(n: int) -> None:
    """Wait until at most the `n` latest of this thread's groups are unfinished."""
    emit(rows.WAIT_GROUP, groups=expect_constant_int(n, "n"))


@builtin
def copy_async_mbarrier_arrive(mbar: Pointer) -> None:
    """Keep the mbarrier's phase open until this thread's earlier copies land. It counts as no arrival."""
    emit(rows.MBARRIER_ARRIVE, expect_mbarrier(mbar))


@builtin
def copy_async_mbarrier_arrive_no_increment(mbar: Pointer) -> None:
    """Arrive when this thread's earlier copies land. Count each call among the participants."""
    emit(rows.MBARRIER_ARRIVE, expect_mbarrier(mbar), no_increment=True)
