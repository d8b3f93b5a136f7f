"""Calibrators that read the known labels."""
