"""The public names of each hardware area."""
