"""Figures that say whether distillation worked."""
