"""Gets a model out of a run, for peers that do not train."""

from zswarm.export.follower import Follower
from zswarm.export.keeper import Keeper
from zswarm.export.pull import PulledWeights, pull_weights

__all__ = ["Follower", "Keeper", "PulledWeights", "pull_weights"]
