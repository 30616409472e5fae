"""Attention for few queries, whose speed is that of reading the keys and the values."""
