"""The graph: its edges, its features, and conversion from other libraries."""

from calkit.graph.graph import Graph

__all__ = ["Graph"]
