"""Writes a synthetic graph as Parquet shards: python -m benchmarks.shards FOLDER --nodes 1000000."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import typer

SHARD_ROWS = 500_000
_SCRAMBLE = 2_654_435_761  # odd, so that no two nodes get the same id
_ALIKE = 0.6  # the share of edges that stay within a class
_SPLIT = {"train": 0.05, "val": 0.02, "": 0.93}  # only the first two have labels


def _ids(nodes: np.ndarray, text: bool) -> pa.Array:
    ids = pa.array(nodes * _SCRAMBLE % 2**40)
    return pc.binary_join_element_wise("n", ids.cast(pa.string()), "") if text else ids


def _lists(table: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(table.ravel(), table.shape[1])


def _node_tables(draws: np.random.Generator, nodes: np.ndarray, centres: np.ndarray) -> dict[str, dict]:
    """Node i has the class i mod K. Its features and its overconfident logits are noisy views of that."""
    classes, labels = len(centres), nodes % len(centres)
    logits = draws.standard_normal((len(nodes), classes), np.float32)
    logits[np.arange(len(nodes)), labels] += 2
    features = centres[labels] + draws.standard_normal((len(nodes), centres.shape[1]), np.float32)
    split = draws.choice(list(_SPLIT), len(nodes), p=list(_SPLIT.values()))
    return {
        "logits": {"logits": _lists(4 * logits)},
        "features": {"features": _lists(features)},
        "labels": {"label": np.where(split == "", -1, labels), "split": split},
    }


def _edge_ends(draws: np.random.Generator, count: int, nodes: int, classes: int) -> tuple[np.ndarray, ...]:
    """Low numbers are hubs."""
    source, target = draws.integers(nodes, size=count), (draws.random(count) ** 2 * nodes).astype(np.int64)
    alike = target - target % classes + source % classes
    return source, np.where((draws.random(count) < _ALIKE) & (alike < nodes), alike, target)


def write_shards(
    folder: Path,
    nodes: int = 1_000_000,
    edges_per_node: int = 10,
    features: int = 32,
    classes: int = 10,
    text_ids: bool = False,
    weights: bool = False,
) -> None:
    """Makes logits/, features/, labels/ and edges/, with ids that are scattered and in no order."""
    draws = np.random.default_rng(0)
    centres = 0.2 * draws.standard_normal((classes, features), np.float32)
    for number, first in enumerate(range(0, nodes, SHARD_ROWS)):
        own = np.arange(first, min(first + SHARD_ROWS, nodes))
        tables = {k: {"id": _ids(own, text_ids)} | v for k, v in _node_tables(draws, own, centres).items()}
        source, target = _edge_ends(draws, len(own) * edges_per_node, nodes, classes)
        tables["edges"] = {"source": _ids(source, text_ids), "target": _ids(target, text_ids)}
        tables["edges"] |= {"weight": draws.exponential(size=len(source))} if weights else {}
        for name, columns in tables.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(
                pa.table(columns), folder / name / f"part-{number}.parquet", use_dictionary=["split"]
            )


if __name__ == "__main__":
    typer.run(write_shards)
