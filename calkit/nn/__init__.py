"""Layers for experts, gates, calibrators and losses."""

from calkit.nn.labelled import LabelledBatch

__all__ = ["LabelledBatch"]
