"""A user's own measurements: making a rig from them, and judging a run."""
