"""Distances between functions, hat weights, blending and covers."""

from .blending import blend
from .metric import distances
from .net import epsilon_net
from .patches import Patches
from .unity import leray_schauder, partition_of_unity

__all__ = ["Patches", "blend", "distances", "epsilon_net", "leray_schauder", "partition_of_unity"]
