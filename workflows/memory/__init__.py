"""How much memory training takes, traced on fake tensors. It needs neither the weights nor a GPU."""

from workflows.memory.estimate import Footprint, advice, describe, estimate, size

__all__ = ["Footprint", "advice", "describe", "estimate", "size"]
