"""Public names: clusters and bulk copies."""

__all__: list[str] = []
