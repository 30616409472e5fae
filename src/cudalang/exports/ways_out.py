"""Public names: inline PTX, raw intrinsics and libdevice."""

__all__: list[str] = []
