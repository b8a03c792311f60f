"""Kept for an import that released notebooks use."""

from gpumodel.planning.prices import listed_price

__all__ = ["listed_price"]
