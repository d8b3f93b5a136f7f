"""Plugins use only calkit's public names. import-linter holds the order of the layers."""

import ast
import importlib.metadata
import types
from pathlib import Path

import pytest

import calkit

ROOT = Path(__file__).parent.parent


def dotted_names(source):
    """Every imported name and every chain of attributes on one, spelt out in full."""
    tree, bound, names = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                full = bound[alias.asname or alias.name] = (
                    f"{'.' * node.level}{node.module or ''}.{alias.name}"
                )
            else:
                full, top = alias.name, alias.name.partition(".")[0]
                bound[alias.asname or top] = full if alias.asname else top
            names.add(full)
    for node in ast.walk(tree):
        top, _, rest = ast.unparse(node).partition(".") if isinstance(node, ast.Attribute) else ("", "", "")
        if top in bound and rest.replace(".", "").isidentifier():
            names.add(f"{bound[top]}.{rest}")
    return names


def is_public(name):
    holder = calkit
    for part in name.split(".")[1:]:
        if part.startswith("_") or (isinstance(holder, types.ModuleType) and part not in holder.__all__):
            return False
        holder = getattr(holder, part, None)
    return True


def trespasses(source):
    """Private names of calkit. pyproject.toml has the rules for imports among the plugins."""
    return {name for name in dotted_names(source) if name.split(".")[0] == "calkit" and not is_public(name)}


def files(*folders):
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {str(path.relative_to(ROOT)): path.read_text() for path in paths}


def test_plugins_use_only_public_names():
    found = {name: trespasses(source) for name, source in files("plugins", "examples/plugins").items()}
    assert found and not {name: names for name, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "from calkit.calibration.calibrator import Calibrator",
        "import calkit.utils.checks",
        "import calkit as c\nc.utils.torch_state.seeded",
        "from calkit import ops\nops.backend.launch",
        "from calkit import Graph\nGraph._of",
    ],
)
def test_a_trespass_is_seen(source):
    assert trespasses(source)


def test_the_core_has_few_loose_files():
    loose = [path for path in (ROOT / "calkit").iterdir() if path.is_file() and path.suffix != ".so"]
    assert len(loose) <= 8


def test_the_core_has_no_method_of_its_own():
    switches = [f"no:{point.name}" for point in importlib.metadata.entry_points(group="calkit")]
    assert calkit.Registry(switches).entries() == []


@pytest.mark.parametrize("package", ["calkit", "calkit_plugins"])
def test_the_package_is_marked_as_typed(package):
    assert Path(importlib.import_module(package).__file__).with_name("py.typed").is_file()
