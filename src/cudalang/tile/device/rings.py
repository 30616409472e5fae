"""The producer's and the consumer's steps round a ring. Each keeps its state in a local array."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.pipeline.ring import release_finished
from cudalang.tile.device import copies, cp_async
from cudalang.tile.recording.buffers import Team

PRODUCER, CONSUMER = 0, 1


def new_positions() -> Any:
    positions = cl.local_array((2, 2), cl.int32)
    positions.pointer().store(cl.Vector.fill(0, 4))
    return positions


def _state_of(ring: Any, positions: Any, side: int) -> Any:
    return pipeline.State(ring.stages, positions[side, 0], positions[side, 1])


def _advance(ring: Any, positions: Any, side: int) -> None:
    state = _state_of(ring, positions, side).advance()
    positions[side, 0], positions[side, 1] = state.index, state.phase


def produce(ring: Any, positions: Any, team: Team, method: str, loads: Any) -> None:
    """Fill the next stage. Each of `loads` is a window, its tile, and two things for them.

    Those are the number of blocks that share a TMA load, and the rows of a gather that are known already.
    """
    if method != "tma" or team.elect():
        stage = ring.acquire(_state_of(ring, positions, PRODUCER))
        for window, tile, shares, known_rows in loads:
            if method == "tma":
                copies.start_tma_load(window, tile, stage.barrier, shares)
            elif method == "cp_async":
                cp_async.start(team, window, tile, known_rows)
            else:
                copies.copy_by_threads(team, window, tile)
        ring.commit(stage)
    _advance(ring, positions, PRODUCER)


def finish_producing(ring: Any, positions: Any, team: Team, method: str) -> None:
    if method != "tma" or team.elect():
        ring.producer_tail(_state_of(ring, positions, PRODUCER))


def wait(ring: Any, positions: Any, needs_fence: bool) -> Any:
    index = ring.wait(_state_of(ring, positions, CONSUMER)).index
    if needs_fence:
        cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
    return index


def release(ring: Any, positions: Any, is_read: bool) -> None:
    """With `is_read`, a finished wgmma has read the stage, so every warp has seen it full."""
    (release_finished if is_read else type(ring).release)(ring, _state_of(ring, positions, CONSUMER))
    move_on(ring, positions)


def move_on(ring: Any, positions: Any) -> None:
    _advance(ring, positions, CONSUMER)


def release_previous(ring: Any, positions: Any, iterations: Any) -> None:
    """Release the stage before the current one, if the loop has made any `iterations`."""
    if iterations > 0:
        index = positions[CONSUMER, 0]
        release_finished(ring, pipeline.State(ring.stages, (index or ring.stages) - 1))
