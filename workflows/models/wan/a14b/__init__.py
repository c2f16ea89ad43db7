"""Wan 2.2 A14B: two of Wan's transformers, one for high noise and one for low."""
