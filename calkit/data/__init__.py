"""Node-classification datasets: files, the published benchmarks, and generated graphs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
