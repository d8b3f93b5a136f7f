"""Rules beside TorchCP and MAPIE, which also serve as oracles: the sides must choose the same.

Each side sets a threshold on 1,000 nodes and decides for all nodes, from probabilities that are already
calibrated. The case on Reddit's shape has no peer, so it has a command of its own:

python -m benchmarks.rules sets:score=snaps
"""

import importlib.util
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import typer
from torch import Tensor

import calkit
from benchmarks.harness import Case, Contest, now, resident_megabytes
from benchmarks.inputs import Job, job, size_of
from calkit.rules import Candidates, Sample
from calkit.task import Task

HELD_OUT, COVERAGE = 1000, 0.95


def _held(data: Job) -> Tensor:
    test = data.split.test
    return test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:HELD_OUT]]


def ours(rule: calkit.Rule, data: Job, logits: Tensor, labels: Tensor, held: Tensor) -> Tensor:
    prediction = calkit.Prediction(Task(), logits, {"logits": logits})
    candidates = Candidates(prediction, data.fresh_graph(), logits, list(map(str, range(logits.shape[1]))))
    certificate = rule.certify(candidates, Sample(held, labels[held], data.split.test))
    return rule.choose(candidates, certificate.thresholds)


def torchcp_sets(name: str, data: Job, pyg: Any, held: Tensor) -> Tensor:
    from torchcp.classification import score
    from torchcp.graph.score import DAPS, SNAPS
    from torchcp.utils.common import calculate_conformal_value

    aps = score.APS(randomized=False)
    scores = {
        "lac": score.LAC,
        "aps": lambda: aps,
        "raps": lambda: score.RAPS(randomized=False, penalty=0.01, kreg=1),
        "daps": lambda: DAPS(pyg, aps),
        "snaps": lambda: SNAPS(pyg, aps, features=data.dense_features),
    }[name]()(data.logits)
    return scores <= calculate_conformal_value(scores[held, data.labels[held]], 1 - COVERAGE)


def mapie_sets(data: Job, held: Tensor) -> Tensor:
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        def fit(self, logits: Any, labels: Any) -> "Given":
            self.classes_ = np.arange(logits.shape[1])
            return self

        def predict_proba(self, logits: np.ndarray) -> np.ndarray:
            return torch.from_numpy(logits).softmax(1).numpy()

        def predict(self, logits: np.ndarray) -> np.ndarray:
            return logits.argmax(1)

    logits, labels = data.logits.numpy(), data.labels.numpy()
    model = SplitConformalClassifier(Given().fit(logits, labels), COVERAGE, "lac")
    return torch.from_numpy(model.conformalize(logits[held], labels[held]).predict_set(logits)[1][..., 0])


def _same_sets(first: Tensor, second: Tensor) -> None:
    assert (first != second).float().mean() < 1e-3, "The sets differ by more than rounding."


def sets(name: str, data: Job, peers: tuple[str, ...]) -> Contest:
    from torch_geometric.data import Data

    rule = calkit.rule("sets", score=name, coverage=COVERAGE, randomised=False, allow_empty=True)
    held, edges = _held(data), data.graph.edge_index
    # An isolated node keeps its self loop, since TorchCP would otherwise average it with zeros.
    kept = (edges[0] != edges[1]) | (data.graph.in_degree[edges[1]] == 1)
    pyg = Data(edge_index=edges[:, kept], num_nodes=data.graph.num_nodes)
    sides = {
        "torchcp": partial(torchcp_sets, name, data, pyg, held),
        "mapie": partial(mapie_sets, data, held),
    }
    side = partial(ours, rule, data, data.logits, data.labels, held)
    return Contest(side, {peer: sides[peer] for peer in peers}, _same_sets)


def flags(data: Job, recall: float = 0.9) -> Contest:
    """MAPIE tries a hundred thresholds and corrects for their number, so it needs somewhat more flags."""
    from mapie.risk_control import BinaryClassificationController

    logits = torch.stack([data.logits[:, 1:].logsumexp(1), data.logits[:, 0]], dim=1)
    labels, held = (data.labels == 0).long(), _held(data)

    def mapie() -> Tensor:
        model = BinaryClassificationController(
            lambda x: torch.from_numpy(x).softmax(1).numpy(), "recall", recall
        )
        model.calibrate(logits[held].numpy(), labels[held].numpy())
        return torch.from_numpy(model.predict(logits.numpy())).bool()

    def no_more(first: Tensor, second: Tensor) -> None:
        assert (first <= second).all() and first[held][labels[held] == 1].float().mean() > recall

    rule = calkit.rule("flag", recall=recall)
    return Contest(partial(ours, rule, data, logits, labels, held), {"mapie": mapie}, no_more)


def cases() -> Iterator[Case]:
    installed = [peer for peer in ("torchcp", "mapie") if importlib.util.find_spec(peer)]
    for name in ("lac", "aps", "raps", "daps", "snaps"):
        peers = tuple(peer for peer in installed if name == "lac" or peer == "torchcp")
        for graph in ("pubmed", "generated-arxiv")[: 1 if name == "snaps" else 2] if peers else ():
            build = partial(lambda *given: sets(given[0], job(given[1]), given[2]), name, graph, peers)
            yield Case("Rules", f"{name}, {graph}", build, 10 if name == "snaps" else 2, size_of(graph), 1)
    if "mapie" in installed:
        yield Case("Rules", "recall, pubmed", lambda: flags(job("pubmed")), 2, threads=1)


def main(spec: str, dataset: str = "generated-reddit") -> None:
    """The time of a whole fit and decision, and the process's peak memory."""
    warnings.simplefilter("ignore", calkit.CalibrationWarning)
    data, rule, started = job(dataset), calkit.rule(spec), now()
    rule.fit(data.graph, data.logits, data.labels, calibration=data.split.calibration, train=data.split.train)
    fitted = now()
    rule.decide(data.graph, data.logits)
    peak = resident_megabytes("VmHWM") / 1000
    print(f"{spec} on {dataset}: fit {fitted - started:.1f} s, decide {now() - fitted:.1f} s, {peak:.2f} GB")


if __name__ == "__main__":
    typer.run(main)
