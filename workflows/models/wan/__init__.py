"""Wan 2.1, and 2.2's TI2V-5B, as text-to-video models, on diffusers' own classes."""
