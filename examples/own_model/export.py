"""Writes the CSV files beside this script from the model in model.py."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from model import TOPICS, load_data, train


def write(name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with Path(__file__).with_name(name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


data = load_data()
logits = train(data).eval()(data.x, data.edge_index).tolist()
ids = [f"p{node + 1}" for node in range(data.num_nodes)]
parts = [
    "train" if t else "val" if v else "test" for t, v in zip(data.train_mask, data.val_mask, strict=True)
]
labels = [(paper, TOPICS[topic]) for paper, topic in zip(ids, data.y, strict=True)]

write(
    "logits.csv",
    ["id", *TOPICS],
    ([i, *(f"{z:.3f}" for z in row)] for i, row in zip(ids, logits, strict=True)),
)
write("edges.csv", ["source", "target"], ((ids[a], ids[b]) for a, b in data.edge_index.T.tolist() if a < b))
write("split.csv", ["id", "split"], zip(ids, parts, strict=True))
write("labels.csv", ["id", "label"], labels)
write("known.csv", ["id", "label"], (row for row, part in zip(labels, parts, strict=True) if part != "test"))
