"""Attention backends: which ones this machine can run, and the one that a role gets."""

from workflows.runtime.attention.backends import NAMES
from workflows.runtime.attention.selection import AUTO, Backend, availability, check_name, resolve

__all__ = ["AUTO", "NAMES", "Backend", "availability", "check_name", "resolve"]
