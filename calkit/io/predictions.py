"""A calibrator's results under the user's ids and class names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from calkit.calibration.prediction import Prediction
from calkit.io.arrow import to_arrow, to_numpy
from calkit.io.cells import parse_keys
from calkit.io.inputs import Inputs


@dataclass
class Predictions:
    """Rows are in the order of the file of logits."""

    ids: pa.Array
    class_names: Sequence[str]
    probs: np.ndarray
    # The classifier's own answer and the probability that it is right; None with several labels per item.
    answers: tuple[np.ndarray, np.ndarray] | None = None

    @staticmethod
    def of(result: Prediction, data: Inputs) -> "Predictions":
        rows = data.row_order
        ids, probs = data.nodes.ids.take(to_arrow(rows)), result.probs.cpu().numpy()[rows]
        if result.multilabel:
            return Predictions(ids, data.class_names, probs)
        answers = result.answers.cpu().numpy()[rows], result.confidence.cpu().numpy()[rows]
        return Predictions(ids, data.class_names, probs, answers)

    def table(self) -> pa.Table:
        columns = {"id": self.ids}
        if best := self._best():
            columns |= {
                "prediction": self._named(best["prediction"]),
                "confidence": to_arrow(best["confidence"]),
            }
        columns |= {f"p_{name}": to_arrow(p) for name, p in zip(self.class_names, self.probs.T, strict=True)}
        return _table(columns)

    def arrays(self) -> dict[str, np.ndarray]:
        ids = to_numpy(self.ids) if pa.types.is_integer(self.ids.type) else np.array(self.ids.to_pylist())
        return {"ids": ids, "class_names": np.array(self.class_names), "probs": self.probs, **self._best()}

    def suspects(self, count: int) -> pa.Table:
        """The rows whose answer is least likely to be right, each with the likeliest other class."""
        assert self.answers is not None
        answer, confidence = self.answers
        rows = np.argsort(confidence, kind="stable")[:count]
        others = self.probs[rows]
        others[np.arange(len(rows)), answer[rows]] = -1
        return _table(
            {
                "id": self.ids.take(to_arrow(rows)),
                "prediction": self._named(answer[rows]),
                "confidence": to_arrow(confidence[rows].astype(float).round(4)),
                "alternative": self._named(others.argmax(1)),
            }
        )

    def _best(self) -> dict[str, np.ndarray]:
        """The calibrated answer, which is the classifier's unless another class is likelier."""
        if self.answers is None:
            return {}
        answer, confidence = self.answers
        highest = self.probs.max(1)
        kept = self.probs[np.arange(len(answer)), answer] == highest
        return {
            "prediction": np.where(kept, answer, self.probs.argmax(1)),
            "confidence": np.where(kept, confidence, highest),
        }

    def _named(self, classes: np.ndarray) -> pa.Array:
        return parse_keys(to_arrow(self.class_names)).take(to_arrow(classes))


def _table(columns: dict[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), list(columns))
