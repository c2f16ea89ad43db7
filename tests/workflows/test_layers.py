"""Imports point one way: entry points -> stages -> training -> methods -> the model protocol."""

import ast

import pytest

from tests.workflows.tiny import REPOSITORY

ABOVE_STAGES = ("cli", "execute", "launch", "preflight", "verdict", "goldens", "report", "e2e")
FORBIDDEN = {
    "oracle": ("workflows", "recipes"),
    "workflows/stages": (*ABOVE_STAGES, "models.kandinsky5"),
    "workflows/training": (*ABOVE_STAGES, "stages", "models.kandinsky5"),
    "workflows/methods": (*ABOVE_STAGES, "stages", "training", "datasets", "runtime", "records", "models.kandinsky5"),
    "workflows/models": (*ABOVE_STAGES, "stages", "training", "methods"),
    "workflows/datasets": (*ABOVE_STAGES, "stages", "training", "methods", "models"),
    "workflows/runtime": (*ABOVE_STAGES, "stages", "training", "methods", "models"),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_layer_imports_nothing_above_it(package):
    prefix = "" if package == "oracle" else "workflows."
    above = tuple(f"{prefix}{name}." for name in FORBIDDEN[package])
    files = list((REPOSITORY / package).rglob("*.py"))
    assert files
    assert [(file.name, name) for file in files for name in imports(file) if f"{name}.".startswith(above)] == []
