"""Public names: the simulator."""

__all__: list[str] = []
