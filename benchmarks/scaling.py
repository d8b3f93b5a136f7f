"""TS, VS and ETS, whole fits, beside scikit-learn, probmetrics and netcal."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import calkit
from benchmarks.harness import Case, Contest, Size
from calkit.utils.checks import as_probs

TABLES = list(product((1_000, 1_000_000), (2, 10, 170)))
# Peers need several float64 copies of a table, and a million rows of 170 classes would take 10 GB.
_MOST_ENTRIES = 40_000_000
_CHECKED_ROWS = 1_000

Predict = Callable[[], Any]


def described(rows: int, classes: int) -> tuple[int, str, Size]:
    rows = min(rows, round(_MOST_ENTRIES // classes, -5))
    return rows, f"{rows:,} rows, {classes} classes", "small" if rows <= 1_000 else "large"


@lru_cache(maxsize=1)
def table(rows: int, classes: int) -> tuple[Tensor, Tensor]:
    """Under-confident logits, by a different amount for each class, and their labels."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(rows, classes, generator=generator)
    scale, bias = 0.3 * torch.rand(2, classes, generator=generator)
    probs = (logits * (1.5 + scale) + bias).softmax(1)
    return logits, torch.multinomial(probs, 1, generator=generator)[:, 0]


def _probmetrics(name: str, logits: Tensor, labels: Tensor, **options: Any) -> Predict:
    from probmetrics import calibrators
    from probmetrics.distributions import CategoricalLogits

    model = getattr(calibrators, name)(**options).fit_torch(CategoricalLogits(logits), labels)
    return lambda: model.predict_proba_torch(CategoricalLogits(logits[:_CHECKED_ROWS])).get_probs()


def _scikit_learn(logits: Tensor, labels: Tensor) -> Predict:
    # This is what CalibratedClassifierCV(method="temperature") runs, without its overhead.
    from sklearn.calibration import _TemperatureScaling

    model = _TemperatureScaling().fit(logits.numpy(), labels.numpy())
    return lambda: model.predict(logits[:_CHECKED_ROWS].numpy())


def _netcal(name: str, logits: Tensor, labels: Tensor) -> Callable[[], Predict]:
    """It takes probabilities, which are made ahead, and in float32 its solver never moves."""
    from netcal import scaling

    probs = logits.double().softmax(1).numpy()
    probs = probs[:, 1] if probs.shape[1] == 2 else probs

    def fit() -> Predict:
        model = getattr(scaling, name)().fit(probs, labels.numpy())
        return lambda: as_probs(model.transform(probs[:_CHECKED_ROWS]))

    return fit


def _peers(method: str, logits: Tensor, labels: Tensor) -> dict[str, Callable[[], Predict]]:
    probmetrics = partial(_probmetrics, logits=logits, labels=labels)
    if method == "ts":
        return {
            "scikit-learn": partial(_scikit_learn, logits, labels),
            "probmetrics": partial(probmetrics, "TemperatureScalingCalibrator"),
            "netcal": _netcal("TemperatureScaling", logits, labels),
        }
    if method == "ets":
        return {"probmetrics": partial(probmetrics, "ETSCalibrator", loss="ce")}
    peers = {"probmetrics SVS": partial(probmetrics, "SVSCalibrator")}
    if logits.shape[1] <= 10:  # with more, those without a ridge overfit and are 10 to 300 times slower
        peers["probmetrics VS"] = partial(probmetrics, "VectorScalingCalibrator")
    if logits.shape[1] == 2:
        peers["netcal"] = _netcal("LogisticCalibration", logits, labels)
    return peers


def whole_fit(method: str, rows: int, classes: int) -> Contest:
    logits, labels = table(rows, classes)
    everything = torch.arange(rows)

    def fit() -> Predict:
        model = calkit.calibrator(method).fit(None, logits, labels, calibration=everything)
        return lambda: model.predict_proba(None, logits[:_CHECKED_ROWS])

    def agree(ours: Predict, theirs: Predict) -> None:
        """The forms of VS differ in their ridge, so they agree only roughly."""
        moved = (ours() - torch.as_tensor(theirs())).abs().sum(1).mean() / 2
        assert moved < (0.05 if method == "vs" else 0.001), f"the probabilities differ by {moved:.4f}"

    return Contest(fit, _peers(method, logits, labels), agree)


def cases() -> Iterator[Case]:
    for method, (wanted, classes) in product(("ts", "vs", "ets"), TABLES):
        rows, data, size = described(wanted, classes)
        size = "huge" if size == "large" and classes > 10 else size  # the peers take a minute
        build = partial(whole_fit, method, rows, classes)
        yield Case(f"{method.upper()}, whole fit", data, build, 2, size)
        if classes == 10 and size == "small":
            yield Case(f"{method.upper()}, whole fit", data, build, 2, size, threads=1)
