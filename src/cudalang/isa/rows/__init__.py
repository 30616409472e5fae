"""The rows of the instruction table, a module per family."""
