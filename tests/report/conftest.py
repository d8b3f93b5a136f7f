import pytest
import torch

from calkit.report import diagnostics


@pytest.fixture
def row():
    """Makes a row of results; keywords override its entries."""
    plain = {
        "dataset": "cora",
        "classifier": "gcn",
        "loss": "nll",
        "calibrator": "ts",
        "run": 0,
        "shift": "none",
    }
    scores = {"accuracy": 0.8436, "nll": 0.503, "brier": 0.233, "ece": 0.1831, "ece_floor": 0.0157}
    further = {"ece_degree": 0.1774, "ece_degree_floor": 0.0183, "changed": 0.0, "fit_seconds": 0.01}
    return lambda **changes: plain | scores | further | changes


@pytest.fixture
def mixture(toy):
    """Diagnostics of three experts, of which node i weighs expert i % 2 most and expert 2 next."""
    first = torch.arange(300) % 2
    return diagnostics(
        toy.logits.softmax(1),
        toy.labels,
        toy.test,
        toy.graph,
        details={
            "expert_indices": torch.stack([torch.full((300,), 2), first], dim=1),
            "expert_weights": torch.tensor([0.3, 0.7]).expand(300, 2),
        },
        history={"gate_weights": torch.linspace(0, 1, 3000).reshape(1000, 3)},
        expert_names=["logits", "$x_$", "logits"],
    )
