"""The builtins, a module per family."""
