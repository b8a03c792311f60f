"""Kept for an import that released notebooks use."""
