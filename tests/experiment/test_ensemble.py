import pytest
import torch
from registered import clean_process  # noqa: F401

import calkit
from calkit.data import Dataset, random_split
from calkit.experiment import Config, run_experiment


@pytest.fixture
def logged(toy):
    """A dataset, and a classifier that leaves each of its models in the list."""
    models = []

    class Logged(calkit.Classifier):
        fail_at: int = -1

        def build(self, graph, classes):
            models.append(self.registry.create("classifier", "gcn").build(graph, classes))
            if len(models) == self.fail_at:
                raise RuntimeError("no luck")
            return models[-1]

    calkit.register(
        datasets={"toy": lambda: Dataset("toy", toy.graph, toy.labels, 4)}, classifiers={"logged": Logged}
    )
    return models


def run(classifier="logged", **settings):
    return run_experiment(
        Config(datasets=["toy"], classifiers=[classifier], calibrators=["ts"], epochs=5, **settings)
    )


def test_an_ensemble_is_the_mean_of_distinct_seeds_the_first_of_which_is_the_single_model(toy, logged):
    rows = run(ensemble=3, runs=2)["rows"]
    nll = {(row["classifier"], row["run"], row["calibrator"]): row["nll"] for row in rows}
    assert len(nll) == 8 and len({model(toy.graph).sum().item() for model in logged}) == len(logged) == 6
    probs = torch.stack([logged[index](toy.graph).softmax(1) for index in (0, 2, 3)])
    for name, table in ("logged", probs[0]), ("logged (ensemble of 3)", probs.mean(0)):
        expected = calkit.evaluate(toy.labels, probs=table, nodes=random_split(toy.labels, 0).test)["nll"]
        assert nll[name, 0, "uncalibrated"] == pytest.approx(expected, rel=1e-4)


def test_a_failed_member_costs_only_its_ensemble(logged):
    results = run("logged:fail_at=2", ensemble=2, runs=1)
    assert {row["classifier"] for row in results["rows"]} == {"logged:fail_at=2"}
    assert [each["classifier"] for each in results["failures"]] == ["logged:fail_at=2 (ensemble of 2)"]


def test_an_ensemble_has_two_members_or_more():
    with pytest.raises(calkit.InputError, match="ensemble"):
        run(ensemble=1)
