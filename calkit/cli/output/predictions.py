"""A calibrator's results under the user's ids and class names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from calkit import spill
from calkit.calibration.prediction import Prediction
from calkit.io.formats.cells import Cells, parse_keys, to_arrow, to_numpy
from calkit.io.inputs import Inputs
from calkit.io.names import ANSWERED, FLAGGED, IN_SET
from calkit.rules import Decision

_MOST_WIDTH = 256  # a wider table is still written thousands of rows at a time


@dataclass
class Predictions:
    """Rows are in the order of the file of logits."""

    node_ids: pa.Array
    nodes: np.ndarray  # the node in each row
    class_names: Sequence[str]
    probs: np.ndarray
    # The calibrated class and the classifier's own, each with its probability; none with several labels.
    answers: dict[str, np.ndarray]
    decisions: dict[str, np.ndarray]  # a rule's one array, under its name
    pair_ids: dict[str, Cells] = field(default_factory=dict)  # "source" and "target", if the nodes are pairs

    @staticmethod
    def of(result: Prediction, data: Inputs, decision: Decision | None = None) -> "Predictions":
        rows = torch.from_numpy(data.row_order)

        def in_order(values: Tensor) -> np.ndarray:
            return values.cpu()[rows].numpy()

        probs = in_order(result.probs)
        decisions = {} if decision is None else {_name_of(decision): in_order(decision.chosen)}
        ends = dict(zip(("source", "target"), data.pair_ids or (), strict=False))
        found = Predictions(data.nodes.ids, data.row_order, data.class_names, probs, {}, decisions, ends)
        if result.multilabel:
            return found
        highest, likeliest = result.probs.amax(1), result.probs.argmax(1)
        is_own = result.probs.gather(1, result.answers[:, None])[:, 0] == highest
        answers = {
            # In a tie, the classifier's class stays.
            "prediction": result.answers.where(is_own, likeliest),
            "confidence": highest,
            "classifier_prediction": result.answers,
            "classifier_confidence": result.confidence,
        }
        return replace(found, answers={name: in_order(values) for name, values in answers.items()})

    @property
    def ids(self) -> pa.Array:
        return self.node_ids.take(to_arrow(self.nodes))

    @property
    def ends(self) -> dict[str, Cells]:
        return {name: end.take(to_arrow(self.nodes)) for name, end in self.pair_ids.items()}

    def at(self, rows: slice | np.ndarray) -> "Predictions":
        answers, decisions = (
            {k: v[rows] for k, v in each.items()} for each in (self.answers, self.decisions)
        )
        return replace(
            self, nodes=self.nodes[rows], probs=self.probs[rows], answers=answers, decisions=decisions
        )

    def tables(self) -> Iterator[pa.Table]:
        """`table`, in blocks of rows."""
        return (
            self.at(rows).table()
            for rows in spill.chunks(len(self.probs), min(self.probs.shape[1], _MOST_WIDTH))
        )

    def table(self) -> pa.Table:
        probs = {f"p_{name}": to_arrow(p) for name, p in zip(self.class_names, self.probs.T, strict=True)}
        return pa.table(self._answer_columns() | self._decision_columns() | probs)

    def _decision_columns(self) -> dict[str, pa.Array]:
        columns = self.decisions
        if IN_SET in columns:
            names = (f"{IN_SET}_{name}" for name in self.class_names)
            columns = dict(zip(names, columns[IN_SET].T, strict=True))
        return {name: to_arrow(values.astype(np.int8)).cast(pa.bool_()) for name, values in columns.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        names = {
            name: to_numpy(ids) if pa.types.is_integer(ids.type) else np.array(ids.to_pylist())
            for name, ids in ({"ids": self.ids} | self.ends).items()
        } | {"class_names": np.array(self.class_names)}
        return names | {"probs": self.probs} | self.answers | self.decisions

    def suspects(self, count: int) -> pa.Table:
        """The rows where the classifier is least likely to be right, each with the likeliest other class."""
        rows = np.argsort(self.answers["classifier_confidence"], kind="stable")[:count]
        others = self.probs[rows]
        others[np.arange(len(rows)), self.answers["classifier_prediction"][rows]] = -1
        table = pa.table(self.at(rows)._answer_columns())
        return table.append_column("alternative", self._named(others.argmax(1)))

    def _answer_columns(self) -> dict[str, pa.Array]:
        return (
            {"id": self.ids}
            | self.ends
            | {
                name: self._named(values) if name.endswith("prediction") else to_arrow(values)
                for name, values in self.answers.items()
            }
        )

    def _named(self, classes: np.ndarray) -> pa.Array:
        return parse_keys(to_arrow(self.class_names)).take(to_arrow(classes))


def _name_of(decision: Decision) -> str:
    if decision.positive is not None:
        return f"{FLAGGED}_{decision.class_names[decision.positive]}"
    return IN_SET if decision.form == "sets" else ANSWERED
