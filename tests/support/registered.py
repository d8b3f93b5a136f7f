"""Fixtures for tests that register plugins or pretend to install them."""

import sys
import textwrap

import pytest

from calkit.registry import default_registry
from calkit.registry.catalog import REGISTERED


@pytest.fixture(autouse=True)
def clean_process(tmp_path, monkeypatch):
    """Runs in an empty folder, and forgets afterwards what was registered or imported from it."""
    monkeypatch.chdir(tmp_path)
    yield
    REGISTERED.clear()
    default_registry.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.fixture
def install(write, monkeypatch):
    """Lays out what pip would: a module, and metadata with its entry point."""

    def install(name, source, point=None):
        module = write(f"site/{name}.py", source)
        write(f"site/{name}-1.2.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
        write(f"site/{name}-1.2.dist-info/entry_points.txt", f"[calkit]\n{point or name} = {name}\n")
        monkeypatch.syspath_prepend(module.parent)
        default_registry.cache_clear()
        return module

    return install
