"""Measurements against the model: a user's rig and runs, and the published ones."""
