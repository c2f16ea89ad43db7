"""Imports point one way. Every package has a rank, and may import only itself and those of a lower one."""

import ast
import pkgutil

import pytest

from tests.workflows.tiny import REPOSITORY

LAYERS = [
    ["oracle", "recipes"],
    ["core"],
    ["runtime", "toy"],
    ["models"],
    ["methods", "datasets", "evaluation", "debug"],
    ["training"],
    ["sampling"],
    ["stages"],
    ["driver"],
    ["tools"],
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
TOP = list(pkgutil.iter_modules([str(REPOSITORY / "workflows")]))


def imports(package):
    folder = REPOSITORY / package if RANK[package] == 0 else REPOSITORY / "workflows" / package
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_package_has_a_rank():
    assert {module.name for module in TOP if module.ispkg} == RANK.keys() - set(LAYERS[0])


def test_only_commands_lie_at_the_top():
    sources = [(REPOSITORY / "workflows" / f"{module.name}.py").read_text() for module in TOP if not module.ispkg]
    assert sources and all('if __name__ == "__main__":' in source for source in sources)


@pytest.mark.parametrize("package", RANK)
def test_a_package_imports_only_what_lies_below_it(package):
    ours = [(path, name) for path, name in imports(package) if name.startswith(("workflows.", "oracle", "recipes"))]
    used = {(path.name, name.removeprefix("workflows.").partition(".")[0]) for path, name in ours}
    assert {use for use in used if use[1] != package and RANK.get(use[1], len(LAYERS)) >= RANK[package]} == set()


@pytest.mark.parametrize("package", RANK)
def test_nothing_outside_a_family_imports_it(package):
    for family in ("kandinsky5", "wan"):
        assert [
            path for path, name in imports(package) if f"models.{family}" in name and family not in path.parts
        ] == []
