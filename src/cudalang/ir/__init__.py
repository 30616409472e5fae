"""HIR: typed, structured SSA, and the means to build it."""
