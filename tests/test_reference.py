"""An outside author can do all that the built-in plugins do: each name that they use is in the reference."""

import ast
import re
from pathlib import Path

import calkit

ROOT = Path(__file__).parent.parent
CODE = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs" / "reference.md").read_text()))
DOCUMENTED = set(re.findall(r"\w+", CODE))
# The variables that hold calkit's modules and objects, by the names that plugins give them.
HOLDERS = {"calkit", "nn", "ops", "batch", "context", "graph", "problem", "shapes", "registry"}


def names_used(tree):
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "torch"]
    of_torch = {"torch", *(alias.name for node in imports for alias in node.names)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "calkit":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            path = ast.unparse(node.value).split(".")
            inherited = path == ["self"] and hasattr(calkit.NodeTemperature, node.attr)
            if inherited or (path[-1] in HOLDERS and path[0] not in of_torch):
                yield node.attr


def test_every_name_that_a_built_in_plugin_uses_is_in_the_reference():
    files = list((ROOT / "plugins").rglob("*.py"))
    used = {name for file in files for name in names_used(ast.parse(file.read_text()))}
    assert {"hookimpl", "take", "without_copies", "activate"} <= used
    assert not sorted(name for name in used - DOCUMENTED if not name.startswith("__"))
