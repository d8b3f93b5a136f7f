"""The peers: the same models, written in the usual way on DGL and PyTorch Geometric."""
