"""Datasets as plugins: names, options, formats of files, and the rules."""

import pytest
import torch
from registered import clean_process  # noqa: F401

import calkit
from calkit.data import Dataset, load_dataset
from calkit.experiment import Config, run_experiment
from calkit.testing import ConformanceError, check_dataset
from calkit.testing.checking import RULES


def ring(size: int = 30, **changes):
    nodes = torch.arange(size)
    graph = calkit.Graph(torch.stack([nodes, nodes.roll(1)]))
    return Dataset(**{"name": "ring", "graph": graph, "labels": nodes % 2, "classes": 2} | changes)


def test_a_plugin_takes_options_and_is_named_in_any_case():
    calkit.register(datasets={"ring": ring})
    assert [len(load_dataset(name).labels) for name in ("ring", "Ring:size=12")] == [30, 12]
    with pytest.raises(calkit.InputError, match=r"no dataset 'rnig'.*ring"):
        load_dataset("rnig")


def test_a_reader_takes_paths_and_names_in_the_data_folder(tmp_path, monkeypatch):
    class Reader:
        def name_at(self, path):
            return path.stem if path.suffix == ".csv" else None

        def __call__(self, path: str):
            return ring(len(path))

    calkit.register(datasets={"lengths": Reader()})
    monkeypatch.setenv("CALKIT_DATA", str(tmp_path))
    (path := tmp_path / "Mine.csv").touch()
    for name in path, "mine", f"lengths:path={path}":
        assert len(load_dataset(name).labels) == len(str(path))


@pytest.mark.pyg(layers=False)
@pytest.mark.parametrize("directed", [False, True])
def test_a_pyg_graph_brings_its_labels_and_splits(directed):
    from torch_geometric.data import Data

    parts = torch.stack([torch.arange(6) % 3, torch.arange(6) // 2], dim=1)
    masks = {f"{part}_mask": parts == number for number, part in enumerate(["train", "val", "test"])}
    labels = torch.tensor([0, 1, 2, torch.nan, 1, 0])[:, None]
    graph = Data(torch.eye(6), torch.tensor([[0, 1], [1, 2]]), y=labels, **masks)
    calkit.register(datasets={"own": lambda: graph})
    data = load_dataset("own", directed=directed)
    assert (data.name, data.classes, data.labels.tolist()) == ("own", 3, [0, 1, 2, -1, 1, 0])
    assert data.graph.num_edges == (8 if directed else 10)
    assert data.masks["val"].equal(masks["val_mask"].T)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (None, "not NoneType"),
        (ring(graph=None), "must be a calkit.Graph"),
        (ring(labels=[0, 1]), r"labels has the shape \[2\]"),
        (ring(labels=torch.arange(30)), "the label 2"),
        (ring(masks={"train": torch.ones(4)}), "train mask"),
    ],
)
def test_unsound_data_is_named(made, message):
    calkit.register(datasets={"own": lambda: made})
    with pytest.raises((calkit.InputError, calkit.PluginError), match=message):
        load_dataset("own")


BROKEN = {
    "runs": lambda: ring(classes=1),
    "enough labels": lambda: ring(labels=torch.zeros(30)),
    "separate splits": lambda: ring(masks=dict.fromkeys(["train", "val", "test"], torch.ones(30))),
    "repeatable": lambda: ring(labels=torch.randint(2, (30,))),
}


@pytest.mark.parametrize("rule", [rule.name for rule in RULES["dataset"]])
def test_a_broken_dataset_breaks_its_rule_alone(rule):
    check_dataset(ring, size=20)
    with pytest.raises(ConformanceError) as caught:
        check_dataset(BROKEN[rule])
    assert [failure.rule for failure in caught.value.failures] == [rule]


SOURCE = """
import calkit

@calkit.hookimpl
def calkit_datasets():
    return {"own": lambda: calkit.data.generate_dataset(300, 900, 4, 3, seed=SEED)}
"""


def test_a_run_notices_an_edited_dataset(tmp_path):
    def scores(seed):
        (tmp_path / "own.py").write_text(SOURCE.replace("SEED", seed))
        config = Config(
            datasets=["own"], plugins=[str(tmp_path / "own.py")], calibrators=["ts"], runs=1, epochs=2
        )
        return [
            (row["nll"], row["train_seconds"]) for row in run_experiment(config, tmp_path / "out")["rows"]
        ]

    first, same, edited = scores("0"), scores("0"), scores("1")
    assert first == same and edited[0][0] != first[0][0]
