"""What the example's fused expert adds to an epoch of GETS, which may be at most 30%."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import calkit
from benchmarks.calibrators import epoch_seconds
from benchmarks.harness import Case, Contest, Timed
from benchmarks.inputs import job, preset_for, size_of

PLUGIN = Path(__file__).parent.parent / "examples" / "plugins" / "pagerank_gcn.py"


def with_outside_expert(name: str) -> Contest:
    data, registry = job(name), calkit.Registry([PLUGIN])
    epochs = 40 if size_of(name) == "small" else 12

    def epoch(*experts: str) -> Timed:
        # Under a preset an epoch has one training pass, and not one for each fold.
        options = {"preset": preset_for(name), "max_epochs": epochs, "patience": None}
        model = registry.calibrator("gets", experts=experts, **options)
        return Timed(epoch_seconds(model, data), model.expert_names)

    def agree(ours: list[str], built_in: list[str]) -> None:
        assert len(built_in) == 7 and ours == [*built_in, "pagerank_gcn"]

    return Contest(partial(epoch, "pagerank_gcn"), {"the seven built-in experts alone": epoch}, agree)


def cases() -> Iterator[Case]:
    for name in ("pubmed", "generated-arxiv"):
        build = partial(with_outside_expert, name)
        yield Case("GETS epoch with an outside fused expert", name, build, 1 / 1.3, size_of(name))
