"""Saves each calibrator and rule that has no file here yet: python tests/saved/add.py

Never replace a file. Each stands for what users have saved, and later versions must open it.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import calkit

HERE = Path(__file__).parent
VARIANTS = {
    "gets-paper": "gets:preset=paper/cora",
    "gets-deep": "gets:backbone=gat,layers=3,structure=centrality,gate=paper,experts=[gin,mlp]",
    "gets-signals": "gets",
    "gets-sources": "gets:inputs=[neighbours+two_hops,diffusion+compatibility+predictions,"
    "linear+words,lookalikes]",
    "gats-paper": "gats:preset=paper/cora",
    "evidence-rerank": "evidence:rerank=true",
}
RULES = {
    "sets": "sets:coverage=0.9,score=snaps,by=degree,bands=2",
    "abstain": "abstain:max_error=0.25,confidence=0.5,calibrator=ts",
    "flag": "flag:recall=0.7",
}


def inputs():
    if not (HERE / "inputs.tensors").exists():
        data = calkit.data.generate_dataset(240, 1200, 6, 3)
        logits = (
            torch.randn(240, 3, generator=torch.Generator().manual_seed(0)) + 1.5 * torch.eye(3)[data.labels]
        )
        tensors = {
            "edges": data.graph.edge_index.int(),
            "features": data.graph.features,
            "labels": data.labels,
        }
        save_file(tensors | {"logits": logits}, HERE / "inputs.tensors")
    return load_file(HERE / "inputs.tensors")


def add(name, spec, data):
    graph = calkit.Graph(data["edges"], features=data["features"])
    model = calkit.calibrator(spec)
    model.fit(
        graph, data["logits"], data["labels"], calibration=torch.arange(60, 180), train=torch.arange(60)
    )
    # On so few nodes a fit may fall back on temperature scaling, and then most weights would go untested.
    torch.manual_seed(0)
    for key, tensor in model.module.state_dict().items():
        if key.endswith("trained"):
            tensor.fill_(1)
    if model.epochs:
        for weight in model.module.parameters():
            weight.detach().add_(0.2 * torch.randn_like(weight))
    model.save(HERE / f"{name}.safetensors", embed_labels=True)
    np.save(HERE / f"{name}.npy", model.predict_proba(graph, data["logits"]).numpy())


def add_rule(name, spec, data):
    graph, path = (
        calkit.Graph(data["edges"], features=data["features"]),
        HERE / "rules" / f"{name}.safetensors",
    )
    rule = calkit.rule(spec).fit(graph, data["logits"], data["labels"], calibration=torch.arange(180))
    rule.save(path, embed_labels=True)
    np.save(path.with_suffix(".npy"), rule.decide(graph, data["logits"]).numpy())


if __name__ == "__main__":
    specs = {entry.name: entry.name for entry in calkit.Registry().entries("calibrator")} | VARIANTS
    for name, spec in specs.items():
        if not (HERE / f"{name}.safetensors").exists():
            add(name, spec, inputs())
    for name, spec in RULES.items():
        if not (HERE / "rules" / f"{name}.safetensors").exists():
            add_rule(name, spec, inputs())
