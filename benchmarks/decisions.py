"""The tables of docs/decisions.md: set sizes, unanswered nodes, and how often each promise was broken.

python -m benchmarks.decisions graphs
python -m benchmarks.decisions arxiv FILE.npz

No calibrator sees a held-out node, so each is fitted once, and only the thresholds are set for each split.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

import calkit
from benchmarks.inputs import PAPER_GRAPHS
from calkit.classifiers import train_classifier
from calkit.data import Dataset, Split, load_dataset, random_split
from calkit.data.splits import published_split
from calkit.rules import Candidates, Choices, Sample

HELD_OUT, SPLITS = 1000, 200
SCORES = ("lac", "aps", "raps", "daps", "snaps")
METHODS = [*(("ts", score) for score in SCORES), ("evidence", "lac")]
RISKS = ("abstain:max_error=0.02", "abstain:max_error=0.05", "flag:precision=0.9", "flag:recall=0.9")
Runs = list[dict[str, float]]

app = typer.Typer()


def candidates_of(spec: str, data: Dataset, logits: Tensor, split: Split) -> Candidates:
    nodes = {"calibration": split.calibration, "train": split.train}
    model = calkit.calibrator(spec).fit(data.graph, logits, data.labels, **nodes)
    return Candidates(
        model.predict(data.graph, logits), data.graph, logits, list(map(str, range(data.classes)))
    )


def trials(
    spec: str, candidates: Candidates, labels: Tensor, pool: Tensor, later: Tensor | None = None
) -> Runs:
    """Thresholds are set on a sample of `pool`, and scored on the rest of it or else on the `later` nodes."""
    rule, generator, runs = calkit.rule(spec), torch.Generator().manual_seed(0), []
    shared = {"probs": candidates.probs, "task": candidates.prediction.task, "form": rule.form}
    for _ in range(SPLITS):
        order = torch.randperm(len(pool), generator=generator)
        is_held = torch.zeros(len(pool), dtype=torch.bool).index_fill_(0, order[:HELD_OUT], True)
        held, rest = pool[is_held], pool[~is_held] if later is None else later
        thresholds = rule.certify(candidates, Sample(held, labels[held], pool, len(rest))).thresholds
        chosen = rule.choose(candidates, thresholds)
        choices = Choices(chosen=chosen, positive=rule.flagged_class(candidates), **shared)
        runs.append(choices.evaluate(labels, nodes=rest))
    return runs


def mean(runs: Runs, score: str) -> float:
    return float(np.mean([run[score] for run in runs if score in run]))


def broken(spec: str, runs: Runs) -> float:
    """The share of splits in which the bound did not hold on the test nodes."""
    (score, bound), _ = calkit.rule(spec).promise.items()
    values = np.array([run.get(score, bound) for run in runs])
    return float(np.mean(values > bound if score == "error" else values < bound))


def table(title: str, headings: Sequence[str], rows: dict[str, Sequence[str]]) -> None:
    print(f"\n| {title} | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _classifiers(name: str, saved: Path | None) -> Iterator[tuple[Dataset, Tensor, Split]]:
    data = load_dataset(name)
    for classifier in ("gcn", "appnp"):
        if saved is None:
            split = random_split(data.labels, 0)
            sets = {"train": split.train, "validation": split.calibration}
            yield data, train_classifier(classifier, data.graph, data.labels, data.classes, **sets), split
        else:
            stored = torch.load(saved / f"{name}-{classifier}-0.pt")
            yield data, stored["logits"], Split(*(stored[part] for part in Split._fields))


@app.command()
def graphs(saved: Path | None = None) -> None:
    """Seven graphs, each with a GCN and with APPNP. `saved` has their logits, as GRAPH-CLASSIFIER-0.pt."""
    found: dict[tuple[str, str], dict[str, list[Runs]]] = defaultdict(lambda: defaultdict(list))
    sets = [(model, f"sets:coverage={c},score={score}") for c in (0.95, 0.99) for model, score in METHODS]
    for name in PAPER_GRAPHS:
        for data, logits, split in _classifiers(name, saved):
            fitted = {model: candidates_of(model, data, logits, split) for model in ("ts", "evidence")}
            for model, spec in [*sets, *itertools.product(fitted, RISKS)]:
                found[model, spec][name].append(trials(spec, fitted[model], data.labels, split.test))
    _print_sets({method: found[method] for method in sets})
    _print_risks({method: runs for method, runs in found.items() if method not in sets})


def _by_graph(results: dict[str, list[Runs]], score: str) -> np.ndarray:
    return np.array([np.mean([mean(runs, score) for runs in both]) for both in results.values()])


def _print_sets(found: dict[tuple[str, str], dict[str, list[Runs]]]) -> None:
    rows = {}
    for (model, spec), results in found.items():
        sizes, coverage = _by_graph(results, "size"), _by_graph(results, "coverage")
        cells = [f"{size:.3f}" for size in (*sizes, sizes.mean())]
        rows[f"{spec} on {model}"] = [*cells, f"{coverage.min():.2%} to {coverage.max():.2%}"]
    table("Mean set size", [*PAPER_GRAPHS, "mean", "coverage"], rows)


def _print_risks(found: dict[tuple[str, str], dict[str, list[Runs]]]) -> None:
    rows = {}
    for (model, spec), results in found.items():
        shares = 1 - _by_graph(results, "answered") if "abstain" in spec else _by_graph(results, "flagged")
        misses = [broken(spec, runs) for both in results.values() for runs in both]
        cells = [f"{share:.1%}" for share in (*shares, shares.mean())]
        rows[f"{spec} on {model}"] = [*cells, f"{np.mean(misses):.1%}", f"{max(misses):.1%}"]
    table("Unanswered, or flagged", [*PAPER_GRAPHS, "mean", "broken", "at worst"], rows)


@app.command()
def arxiv(path: Path) -> None:
    """ogbn-arxiv's split by year, with label propagation as the classifier, since that needs no features."""
    data = load_dataset(str(path))
    split = published_split(data.labels, data.masks)
    logits = _propagated(data, split.train)
    order = torch.randperm(len(split.calibration), generator=torch.Generator().manual_seed(0))
    fitting, pool = (split.calibration[half].sort().values for half in order.chunk(2))
    candidates = candidates_of("evidence", data, logits, split._replace(calibration=fitting))
    cases = {
        "2018, 2018": (pool, None),
        "2018, 2019 on": (pool, split.test),
        "2019 on, 2019 on": (split.test, None),
    }
    rows, spec = {}, "abstain:max_error=0.1"
    for name, nodes in cases.items():
        sets, answers = (
            trials(each, candidates, data.labels, *nodes) for each in ("sets:coverage=0.9", spec)
        )
        shares = mean(answers, "answered"), mean(answers, "error"), broken(spec, answers)
        rows[name] = [
            f"{mean(sets, 'coverage'):.1%}",
            f"{mean(sets, 'size'):.2f}",
            *map("{:.1%}".format, shares),
        ]
    table("Held out, tested", ["coverage", "set size", "answered", "error", "broken"], rows)


def _propagated(data: Dataset, train: Tensor, steps: int = 10, restart: float = 0.1) -> Tensor:
    seeds = torch.zeros(len(data.labels), data.classes).index_put_(
        (train, data.labels[train]), torch.ones(())
    )
    mass = seeds
    for _ in range(steps):
        mass = (data.graph.normalized @ mass).lerp(seeds, restart)
    return (mass + 1e-4).log()  # the floor is for nodes that no label reaches


if __name__ == "__main__":
    warnings.simplefilter("ignore", calkit.CalibrationWarning)
    app()
