"""One application of a rule."""

from dataclasses import dataclass
from typing import Any

from calkit.calibration.prediction import Prediction
from calkit.rules.candidates import Certificate
from calkit.rules.scoring import Choices


@dataclass(frozen=True, kw_only=True)
class Decision(Choices):
    """`certificate` is the one that was used, which is new if the thresholds had to be set again."""

    prediction: Prediction
    certificate: Certificate

    def results(self, labels: Any, **arguments: Any) -> dict[str, Any]:
        certificate = {"certified": float(self.certificate.certified), "summary": self.certificate.summary}
        return super().results(labels, **arguments) | certificate
