"""The figures and live views of the notebooks, one module per lesson, and the few things that they all use."""

from gpumodel.views.lessons.common import answer, cite, explore, published

__all__ = ["answer", "cite", "explore", "published"]
