"""Model families, behind the protocols in `protocol.py`."""

from importlib import import_module
from typing import cast

from workflows.core.errors import require_choice
from workflows.models.protocol import Family, Outline

# Each package has `outline.OUTLINE` and `family.FAMILY`.
FAMILIES = {"kandinsky5": "workflows.models.kandinsky5"}


def outline(name: str) -> Outline:
    require_choice("model.family", name, FAMILIES)
    return cast(Outline, import_module(f"{FAMILIES[name]}.outline").OUTLINE)


def family(name: str) -> Family:
    return cast(Family, import_module(f"{FAMILIES[name]}.family").FAMILY)
