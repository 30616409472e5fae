"""Public names: the tensor cores up to Hopper."""

__all__: list[str] = []
