"""Figures for notebooks, including those of `csslib.tutorial`. The widgets are in `csslib.viz.widgets`.

Names are imported on first use, so that the command line does not wait for seaborn.
"""

import lazy_loader

from csslib import tutorial

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    return getattr(tutorial, name) if name in tutorial.__all__ else _load_attribute(name)
