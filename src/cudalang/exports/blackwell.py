"""Public names: tcgen05."""

__all__: list[str] = []
