"""Emulated low-precision linear layers and per-layer statistics, from TransformerEngine's debug YAML."""

from workflows.debug.precision.casts import RECIPES
from workflows.debug.precision.plan import Plan, load
from workflows.debug.precision.probe import Probe

__all__ = ["RECIPES", "Plan", "Probe", "load"]
