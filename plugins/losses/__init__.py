"""Losses, for classifiers and calibrators."""
