"""Layers for experts, gates, calibrators and losses."""

from calkit.nn.labelled import LabelledBatch
from calkit.nn.stacked import BlockLinear, Input, InputLayer, glorot

__all__ = ["BlockLinear", "Input", "InputLayer", "LabelledBatch", "glorot"]
