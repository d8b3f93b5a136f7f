"""What the README's reader already has: a graph, a split and a trained model's logits."""

import torch

from calkit.classifiers import train_classifier
from calkit.data import load_dataset, random_split

data = load_dataset("generated")
edge_index, n, x, labels = data.graph.edge_index, data.graph.num_nodes, data.graph.features, data.labels
train_mask, val_mask, test_mask = (torch.isin(torch.arange(n), part) for part in random_split(labels, 0))
logits = train_classifier("gcn", data.graph, labels, data.classes, train=train_mask, validation=val_mask)
