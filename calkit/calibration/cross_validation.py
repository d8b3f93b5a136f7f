"""Whether a calibrator helps, judged on calibration nodes whose labels it has not seen."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from calkit.calibration.calibrator import Calibrator
from calkit.calibration.examples import Examples
from calkit.calibration.prediction import Prediction
from calkit.errors import CalibrationWarning
from calkit.nn.context import Context
from calkit.nn.copies import originals
from calkit.utils.torch_state import plain_torch

FOLDS = 3
# Once so many rows are scored, and so many outside the commonest class, further folds would only cost time.
_ENOUGH_ROWS, _ENOUGH_RARE_ROWS = 5000, 500


@dataclass
class HeldOut:
    """Logits at `rows`, before and after a calibration that saw none of their labels."""

    examples: Examples
    rows: Tensor
    places: Tensor  # in a random order of the rows, where copies share a place
    before: Tensor
    after: Tensor
    reads: set[str]

    def arguments(self, logits: Tensor, chosen: Any = slice(None)) -> dict[str, Any]:
        """For `evaluate`."""
        data, rows = self.examples, self.rows[chosen]
        weights = None if data.weights is None else data.weights[rows]
        task = {"multilabel": data.task.multilabel}
        return {"labels": data.labels[rows], "logits": logits[chosen], "weights": weights, **task}


def hold_out(model: Calibrator, examples: Examples) -> HeldOut:
    """A held-out fold's labels are unknown both to its fit and where that is applied."""
    parts, reads = [], set()
    with plain_torch(examples.logits.device), warnings.catch_warnings():
        # The fit on all nodes has its own warnings, and a fold's would speak of other numbers.
        warnings.simplefilter("ignore", CalibrationWarning)
        for rows, places, hidden in _folds(examples, model.seed):
            rest, before = examples.without(hidden), examples.logits[rows]
            problems = rest.problems()
            state = model.fit_state(rest, problems)
            outputs = state.outputs([problem.context for problem in problems], rows)
            parts.append(
                (rows, places, before, Prediction(rest.task, before, rest.task.join(outputs)).logits)
            )
            reads |= state.reads
            if _are_enough(examples.labels[torch.cat([part[0] for part in parts])]):
                break
    rows, places, before, after = map(torch.cat, zip(*parts, strict=True))
    return HeldOut(examples, rows, places, before, after, reads)


def _folds(examples: Examples, seed: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each fold's rows, their places, and the nodes to hide: the rows and their copies.

    Folds do not depend on labels' values: a fold that was stratified would tell the others of its labels.
    """
    rows, n = examples.calibration, len(examples.labels)
    original = None
    if examples.graph is not None and not examples.task.multilabel:
        original = originals(Context(examples.graph, examples.logits), examples.labels)
    original = torch.arange(n, device=rows.device) if original is None else original
    distinct = original[rows].unique()
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed)).to(rows.device)
    place = torch.full_like(original, -1).index_copy_(0, distinct, order)[original]
    for fold in range(min(FOLDS, len(distinct))):
        is_hidden = (place >= 0) & (place % FOLDS == fold)
        held = rows[is_hidden[rows]]
        yield held, place[held], is_hidden.nonzero()[:, 0]


def _are_enough(labels: Tensor) -> bool:
    if len(labels) < _ENOUGH_ROWS:
        return False
    counts = [column[column >= 0].bincount(minlength=1) for column in labels.view(len(labels), -1).T]
    return min(int(each.sum() - each.max()) for each in counts) >= _ENOUGH_RARE_ROWS
