"""Distribution shifts, under which calibrators are tested."""

from calkit.shifts.trials import make_trial, parse_shift

__all__ = ["make_trial", "parse_shift"]
