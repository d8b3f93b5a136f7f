"""Scorers, which answer for the nodes of a graph by lookup, and for new nodes from their neighbours."""
