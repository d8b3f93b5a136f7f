"""The node classifiers whose logits are calibrated: GCN, GAT and GIN."""

from calkit.classifiers.settings import CLASSIFIERS
from calkit.classifiers.training import fit_classifier, train_classifier

__all__ = ["CLASSIFIERS", "fit_classifier", "train_classifier"]
