"""HIR-to-HIR passes, and the launch plan that they produce."""
