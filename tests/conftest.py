import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import calkit
from calkit.cli.main import main
from calkit.utils.pyg import pyg_fault

pytest_plugins = ["calibrator_specs", "graph_sets", "typed_graphs"]
ROOT = Path(__file__).parent.parent

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CALKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a plugin file puts its folder on the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if (marker := item.get_closest_marker("pyg")) and (fault := pyg_fault(**marker.kwargs)):
        pytest.skip(fault.splitlines()[0])


@pytest.fixture
def broken_pyg(monkeypatch):
    """PyG fails on import, until a test puts a module of its own at `torch_geometric.nn`."""
    monkeypatch.setitem(sys.modules, "torch_geometric.nn", None)
    pyg_fault.cache_clear()
    yield
    pyg_fault.cache_clear()


@pytest.fixture(scope="session")
def data_dir():
    folder = Path(os.environ.get("CALKIT_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not (folder / "cora.npz").exists():
        pytest.skip("needs the real graphs: set CALKIT_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def golden():
    """Reads numbers that the authors' released code produced."""
    return lambda name: json.loads((ROOT / "tests" / "golden" / f"{name}.json").read_text())


@pytest.fixture
def toy():
    """300 nodes in 4 communities, with features and under-confident logits."""
    generator = torch.Generator().manual_seed(0)
    n, classes = 300, 4
    labels = torch.randint(classes, (n,), generator=generator)
    pairs = torch.randint(n, (2, 2400), generator=generator)
    kept = (labels[pairs[0]] == labels[pairs[1]]) | (torch.rand(2400, generator=generator) < 0.1)
    edge_index = torch.cat([pairs[:, kept], pairs[:, kept].flip(0)], dim=1)
    one_hot = torch.eye(classes)[labels]
    features = (
        torch.randn(n, 10, generator=generator) + one_hot @ torch.randn(classes, 10, generator=generator) / 2
    )
    return SimpleNamespace(
        graph=calkit.Graph(edge_index, num_nodes=n, features=features),
        edge_index=edge_index,
        features=features,
        logits=0.5 * (1.8 * one_hot + torch.randn(n, classes, generator=generator)),
        labels=labels,
        train=torch.arange(60),
        calibration=torch.arange(60, 160),
        test=torch.arange(160, n),
    )


@pytest.fixture
def cli(capsys):
    """Runs the command in this process; returns its status, out and err."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
