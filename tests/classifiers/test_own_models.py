"""Users' own classifiers: in Python and in `calkit run`."""

import json

import pytest
import torch

import calkit
from calkit.classifiers import fit_classifier, train_classifier
from calkit.classifiers.pooled import fit_pooled

pytestmark = pytest.mark.pyg


class Perceptron(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)


def classifier_of(build):
    return type("Own", (calkit.Classifier,), {"build": lambda self, graph, classes: build(graph, classes)})


def plugin_of(factory):
    class Hooks:
        @calkit.hookimpl
        def calkit_classifiers(self):
            return {"own": factory}

    return [Hooks()]


def train(toy, build, **changes):
    options = {"train": toy.train, "validation": toy.calibration, "epochs": 20} | changes
    return train_classifier(
        "own", toy.graph, toy.labels, 4, plugins=plugin_of(classifier_of(build)), **options
    )


def sage(graph, classes):
    from torch_geometric.nn import GraphSAGE

    return GraphSAGE(graph.num_features, 16, 2, classes, dropout=0.5)


def test_a_pyg_model_is_trained_as_a_plain_loop_trains_it(toy):
    edges = toy.graph.edge_index[:, toy.graph.edge_index[0] != toy.graph.edge_index[1]]
    torch.manual_seed(7)
    model, best = sage(toy.graph, 4), (-1, None)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(20):
        optimiser.zero_grad()
        logits = model.train()(toy.features, edges)
        torch.nn.functional.cross_entropy(logits[toy.train], toy.labels[toy.train]).backward()
        optimiser.step()
        logits = model.eval()(toy.features, edges).detach()
        right = (logits.argmax(1) == toy.labels)[toy.calibration].sum()
        best = (right, logits) if right >= best[0] else best
    torch.testing.assert_close(train(toy, sage, seed=7), best[1], rtol=0, atol=1e-3)


def test_a_model_may_take_a_data_and_have_lazy_layers(toy):
    from torch_geometric.nn import GCNConv

    class OnData(torch.nn.Module):
        def __init__(self, graph, classes):
            super().__init__()
            self.layer = GCNConv(-1, classes)

        def forward(self, data):
            assert data.y is None
            data.x = self.layer(data.x, data.edge_index)
            return data.x.log_softmax(1)

    assert (train(toy, OnData, epochs=60).argmax(1) == toy.labels)[toy.test].float().mean() > 0.7


def test_a_pyg_model_classifies_whole_graphs(graphs):
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Pooling(torch.nn.Module):
        def __init__(self, classes):
            super().__init__()
            self.layer = GCNConv(-1, classes)

        def forward(self, x, edge_index, batch):
            return global_mean_pool(self.layer(x, edge_index), batch)

    class Own(calkit.Classifier):
        rows = "graph"

        def build_pooled(self, features, classes):
            return Pooling(classes)

    sets = {"train": range(70), "validation": range(70, 90)}
    model = fit_pooled("own:lr=0.1", graphs, **sets, epochs=20, plugins=plugin_of(Own))
    assert (model(graphs).argmax(1) == graphs.labels)[90:].float().mean() > 0.7


def test_mistakes_are_named(toy):
    shared = Perceptron(10, 4)
    train(toy, lambda *_: shared)
    with pytest.raises(calkit.PluginError, match="must build a new model each time"):
        train(toy, lambda *_: shared)
    with pytest.raises(calkit.PluginError, match=r"shape \[300, 4\], but returned the shape \[300, 5\]"):
        train(toy, lambda *_: Perceptron(10, 5))
    with pytest.raises(calkit.PluginError, match="not a NoneType"):
        train(toy, lambda *_: None)
    with pytest.raises(calkit.InputError, match="whole graphs, not nodes"):
        fit_classifier("pooled_gcn", toy.graph, toy.labels, 4, train=toy.train, validation=toy.calibration)
    toy.graph = toy.graph.with_features(None)
    with pytest.raises(calkit.InputError, match="the graph has none"):
        train(toy, sage)


SOURCE = """
import torch, calkit

class Model(torch.nn.Linear):
    def forward(self, x):
        return SCALE * super().forward(x)

class Own(calkit.Classifier):
    def build(self, graph, classes):
        with open("built.txt", "a") as log:
            print(torch.initial_seed(), file=log)
        return Model(graph.num_features, classes)

@calkit.hookimpl
def calkit_classifiers():
    return {"own": Own}
"""


def test_a_run_trains_for_each_seed_and_again_after_an_edit(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(scale):
        (tmp_path / "own.py").write_text(SOURCE.replace("SCALE", scale))
        command = "run -p own.py --classifier own:lr=0.1 -c ts --runs 2 --seed 5 --epochs 2 --out out"
        assert cli(*command.split()).status == 0
        rows = json.loads((tmp_path / "out" / "results.json").read_text())["rows"]
        return (tmp_path / "built.txt").read_text().split(), [row["nll"] for row in rows]

    first, same, edited = run("1"), run("1"), run("2")
    assert first == same and first[0] == ["5", "6"]
    assert edited[0] == ["5", "6", "5", "6"] and edited[1] != first[1]


def test_switching_off_the_expert_gcn_leaves_the_classifier():
    def kinds(*switches):
        return [entry.kind for entry in calkit.Registry(switches).entries() if entry.name == "gcn"]

    assert kinds("no:gcn") == ["classifier"] and kinds("no:classifier:gcn") == ["expert"]
