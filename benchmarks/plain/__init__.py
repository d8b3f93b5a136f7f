"""The peers: the same models, written in the usual way on DGL and PyTorch Geometric.

What DGL's side uses must also run in its environment: under Python 3.11, and without calkit.
"""
