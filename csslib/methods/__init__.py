"""The continual methods. Importing a method's module registers it."""

from csslib.data.loader import Batch
from csslib.methods import (  # noqa: F401
    awt,
    baselines,
    exemplars,
    ilt,
    imprint,
    mib,
    plop,
    rbc,
    rcil,
    recall,
    ridge,
    sdr,
    sgd_kdd,
    sppfa,
    star,
    ucd,
)
from csslib.methods.base import Method
from csslib.methods.hooks import Plugin
from csslib.methods.registry import METHODS, register
from csslib.methods.step import Phase, Step

__all__ = ["METHODS", "Batch", "Method", "Phase", "Plugin", "Step", "register"]
