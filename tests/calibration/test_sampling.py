"""Training around a sample of the calibration nodes."""

import pytest
import torch
from spilling import spilling

import calkit
from calkit.calibration import sampling
from calkit.calibration.examples import Examples
from calkit.task import Task


@pytest.mark.parametrize("spec", ["gets", "gets:inputs=logits+diffusion", "cagcn", "gats"])
def test_the_sample_gets_the_outputs_of_the_whole_graph(spec, toy, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE", 3)
    sets = {"calibration": toy.calibration, "train": toy.train}
    model = calkit.calibrator(spec, max_epochs=2).fit(toy.graph, toy.logits, toy.labels, **sets)
    for weight in model.module.parameters():  # so that every input counts
        weight.data += 0.3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    for name, buffer in model.module.named_buffers():
        buffer.fill_(1) if name.endswith("trained") else None
    (whole,) = Examples.of(Task(), toy.graph, toy.logits, None, toy.labels, *sets.values(), None).problems()
    part = sampling.around_a_sample(whole, model.module, model.hops)
    batch = part.batch(part.calibration)
    rows = (batch.logits[:, None] == toy.logits).all(2).nonzero()[:, 1]
    assert len(rows) == 3 and len(part.labels) < len(toy.labels)
    assert part.labels[part.calibration].equal(toy.labels[rows])
    torch.testing.assert_close(model.module(batch), model.module(whole.batch(rows)), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_job_that_spills_trains_on_the_sample(toy, monkeypatch, tmp_path):
    monkeypatch.setattr(sampling, "SAMPLE", 40)
    sizes, around = [], sampling.around_a_sample
    monkeypatch.setattr(sampling, "around_a_sample", lambda *given: sizes.append(around(*given)) or sizes[0])
    with spilling(tmp_path):
        model = calkit.calibrator("gets", max_epochs=5)
        model.fit(toy.graph, toy.logits, toy.labels, calibration=toy.calibration, train=toy.train)
        probs = model.predict_proba(toy.graph, toy.logits)
    assert len(sizes[0].calibration) == 40
    torch.testing.assert_close(probs, model.predict_proba(toy.graph, toy.logits), atol=1e-5, rtol=0)
