"""Model families, behind `protocol.Family`."""

from importlib import import_module

from workflows.config.rules import require_choice
from workflows.models.protocol import Family

FAMILIES = {"kandinsky5": "workflows.models.kandinsky5.family"}


def family(name: str) -> Family:
    require_choice("model.family", name, FAMILIES)
    found: Family = import_module(FAMILIES[name]).FAMILY
    return found
