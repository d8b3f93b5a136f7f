"""Calibrators that read only the logits."""
