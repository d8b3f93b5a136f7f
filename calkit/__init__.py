"""Trustworthy probabilities for graph neural networks.

Names load on first use (they are listed in `__init__.pyi`), so `calkit --help` never waits for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
