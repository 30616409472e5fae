"""The tensor cores up to Hopper."""
