"""The built-in classifiers. The registry imports `catalog` alone; the networks load when one is built."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
