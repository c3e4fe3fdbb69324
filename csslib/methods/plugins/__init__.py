"""Add-ons for any method that trains by gradient descent. Their settings enable them."""

from csslib.methods.plugins.classifier_fitting import Realignment, Warmup
from csslib.methods.plugins.feature_replay import STATISTICS, ClassStatistics, Replay
from csslib.methods.plugins.logit_adjustment import LogitAdjustment, PriorCorrection
from csslib.methods.plugins.weight_fusion import Fusion

__all__ = ["PLUGINS", "STATISTICS", "ClassStatistics", "Realignment", "Replay", "Warmup"]

# Their hooks run in this order. Checkpoints store the index of a phase, so the order of their phases must not change.
PLUGINS = (LogitAdjustment, Warmup, Replay, Fusion, Realignment, PriorCorrection, ClassStatistics)
