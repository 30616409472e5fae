"""Plain data that says how to call a cubin."""
