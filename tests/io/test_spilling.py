"""A job that spills reads the same from shards as one in memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from spilling import spilling

from calkit.io import load_inputs

NODES = 2500
IDS = {
    "positions": np.arange(NODES, dtype=np.int32),
    "scattered": np.arange(NODES) * -(10**12),
    "digits": np.arange(NODES).astype(str),
    "one name among digits": np.append(np.arange(NODES - 1).astype(str), "007"),
    "accents": np.char.add("é", np.arange(NODES).astype(str)),
}


@pytest.mark.parametrize("kind", IDS)
def test_the_inputs_are_the_same(kind, tmp_path):
    draws, ids = np.random.default_rng(0), IDS[kind]
    nodes = pd.DataFrame({"pred": list(draws.normal(size=(NODES, 3)))}, pd.Index(ids, name="nid"))
    nodes["label"] = np.where(draws.random(NODES) < 0.2, np.nan, draws.integers(3, size=NODES))
    nodes["split"] = np.where(nodes.label.isna(), "test", draws.choice(["train", "val"], NODES))
    nodes["age"], nodes["flag"] = draws.random(NODES), draws.integers(2, size=NODES)
    nodes["tags"] = [[1] * (1 + row % 2 * (row < 99)) for row in range(NODES)]  # equally long only later
    nodes.to_parquet(tmp_path / "nodes", partition_cols=["split"])
    ends = ids[draws.integers(NODES, size=(2, 3000))]
    ends = np.char.replace(ends, "é", "e\u0301") if kind == "accents" else ends
    pd.DataFrame({"src": ends[0], "dst": ends[1]}).to_parquet(tmp_path / "edges.parquet")
    pd.DataFrame({"id": ids[:50], "weight": 2.5}).to_csv(tmp_path / "weights.csv", index=False)
    files = dict.fromkeys(["labels", "train", "calibration"], tmp_path / "nodes")
    files |= {"logits": f"{tmp_path}/nodes::pred", "features": f"{tmp_path}/nodes::age,flag"}
    files |= {"edges": tmp_path / "edges.parquet", "weights": tmp_path / "weights.csv"}
    expected = load_inputs(**files)
    with spilling(tmp_path) as folder:
        found = load_inputs(**files)
        assert folder.start_of(found.logits.data_ptr()) and folder.start_of(found.graph.features.data_ptr())
    assert found.summary == expected.summary and found.nodes.ids.equals(expected.nodes.ids)
    assert found.graph.fingerprint == expected.graph.fingerprint
    assert found.graph.feature_fingerprint == expected.graph.feature_fingerprint
    for name in ("logits", "labels", "train", "calibration", "weights", "row_order"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), equal_nan=True)
