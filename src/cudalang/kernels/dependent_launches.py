"""Lets a kernel start before the one ahead of it ends. Before Hopper, these do nothing."""

from __future__ import annotations

from typing import Any

import cudalang as cl


def can_start_early(stream: Any) -> bool:
    """For a host entry: what to pass as `programmatic_dependent_launch`."""
    return cl.get_compute_capability(stream) >= (9, 0)


def allow_next_kernel() -> None:
    if cl.current_target().major >= 9:
        cl.grid_dependency_control_launch_dependents()


def wait_for_previous_kernel() -> None:
    if cl.current_target().major >= 9:
        cl.grid_dependency_control_wait()
