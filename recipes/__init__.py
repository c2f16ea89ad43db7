"""Hydra configs, shipped as a package so that `pkg://recipes` finds them."""
