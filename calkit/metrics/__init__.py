"""Scores of predicted probabilities: accuracy, proper scores, calibration errors and their noise floors."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
