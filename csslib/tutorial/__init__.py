"""Figures that only the course uses. Notebooks reach them through `csslib.viz`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
