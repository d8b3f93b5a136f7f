"""Rules that turn calibrated probabilities into decisions with a guarantee."""
