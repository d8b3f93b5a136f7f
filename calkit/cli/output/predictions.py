"""A calibrator's results under the user's ids and class names."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from calkit.calibration.prediction import Prediction
from calkit.io.formats.cells import Cells, parse_keys, to_arrow, to_numpy
from calkit.io.inputs import Inputs
from calkit.io.names import ANSWERED, FLAGGED, IN_SET
from calkit.rules import Decision


@dataclass
class Predictions:
    """Rows are in the order of the file of logits."""

    ids: pa.Array
    class_names: Sequence[str]
    probs: np.ndarray
    # The calibrated class and the classifier's own, each with its probability; none with several labels.
    answers: dict[str, np.ndarray]
    decisions: dict[str, np.ndarray]  # a rule's one array, under its name
    ends: dict[str, Cells] = field(default_factory=dict)  # "source" and "target", if the rows are pairs

    @staticmethod
    def of(result: Prediction, data: Inputs, decision: Decision | None = None) -> "Predictions":
        rows = data.row_order
        ids, probs = data.nodes.ids.take(to_arrow(rows)), result.probs.cpu().numpy()[rows]
        decisions = {} if decision is None else {_name_of(decision): decision.chosen.cpu().numpy()[rows]}
        named = zip(("source", "target"), data.pair_ids or (), strict=False)
        ends = {name: end.take(to_arrow(rows)) for name, end in named}
        if result.multilabel:
            return Predictions(ids, data.class_names, probs, {}, decisions, ends)
        own, highest = result.answers.cpu().numpy()[rows], probs.max(1)
        answers = {
            # In a tie, the classifier's class stays.
            "prediction": np.where(probs[np.arange(len(own)), own] == highest, own, probs.argmax(1)),
            "confidence": highest,
            "classifier_prediction": own,
            "classifier_confidence": result.confidence.cpu().numpy()[rows],
        }
        return Predictions(ids, data.class_names, probs, answers, decisions, ends)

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
        table = pa.table(self._answer_columns()).take(to_arrow(rows))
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
