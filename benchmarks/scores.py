"""ECE, NLL and Brier beside torchmetrics, with its checks of the input switched off. calkit's stay on."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

import calkit
from benchmarks.harness import Case, Contest
from benchmarks.scaling import TABLES, described, table

_TITLES = {"ece_width": "ECE", "nll": "NLL", "brier": "Brier"}


def _peers(values: Tensor, is_logits: bool, labels: Tensor) -> dict[str, Callable[[], Tensor]]:
    """torchmetrics has NLL as the log of a perplexity, and Brier as a mean squared error."""
    from torchmetrics.functional import mean_squared_error
    from torchmetrics.functional.classification import multiclass_calibration_error
    from torchmetrics.functional.text import perplexity

    classes = values.shape[1]

    def brier() -> Tensor:
        one_hot = torch.zeros_like(values).scatter_(1, labels[:, None], 1)
        return classes * mean_squared_error(values.softmax(1) if is_logits else values, one_hot)

    return {
        "ece_width": lambda: multiclass_calibration_error(values, labels, classes, validate_args=False),
        "nll": lambda: perplexity((values if is_logits else values.log())[None], labels[None]).log(),
        "brier": brier,
    }


def scores(keys: list[str], kind: str, rows: int, classes: int) -> Contest:
    logits, labels = table(rows, classes)
    values = logits if kind == "logits" else logits.softmax(1)
    peers = _peers(values, kind == "logits", labels)

    def agree(ours: dict[str, float], theirs: list[Tensor]) -> None:
        # torchmetrics adds up its bins in float32, which costs it the third decimal on a million rows.
        torch.testing.assert_close([*ours.values()], [*map(float, theirs)], rtol=0, atol=5e-3)

    return Contest(
        lambda: calkit.evaluate(labels, **{kind: values}, metrics=keys),
        {"torchmetrics": lambda: [peers[key]() for key in keys]},
        agree,
    )


def cases() -> Iterator[Case]:
    jobs = {f"{title} from logits": ([key], "logits") for key, title in _TITLES.items()}
    jobs["ECE, NLL and Brier from probabilities"] = ([*_TITLES], "probs")
    for (what, job), (wanted, classes) in product(jobs.items(), TABLES):
        rows, data, size = described(wanted, classes)
        yield Case(what, data, partial(scores, *job, rows, classes), 2, size)
