"""Layers for experts, gates, calibrators and losses."""

from calkit.nn.attention import GraphAttention, looped_adjacency
from calkit.nn.copies import originals
from calkit.nn.first_hop import FirstHop, GCNExpert
from calkit.nn.inputs import centred_logits, features_input, graph_input, logits_input, node_features
from calkit.nn.labelled import LabelledBatch
from calkit.nn.node_scale import NodeScale, ReleasedScale
from calkit.nn.pyg import PyGExpert
from calkit.nn.stacked import BlockLinear, Input, InputLayer, glorot

__all__ = [
    "BlockLinear",
    "FirstHop",
    "GCNExpert",
    "GraphAttention",
    "Input",
    "InputLayer",
    "LabelledBatch",
    "NodeScale",
    "PyGExpert",
    "ReleasedScale",
    "centred_logits",
    "features_input",
    "glorot",
    "graph_input",
    "logits_input",
    "looped_adjacency",
    "node_features",
    "originals",
]
