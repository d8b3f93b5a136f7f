"""Users' files: reading them into aligned tensors, and writing results with their ids."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
