"""A job that does not fit in memory keeps its large arrays in files. Outside one, all of this is plain."""

from calkit.spill.arrays import chunks, empty, stable_order
from calkit.spill.folder import Folder
from calkit.spill.job import Job, current, map_blocks, resumed, running

__all__ = ["Folder", "Job", "chunks", "current", "empty", "map_blocks", "resumed", "running", "stable_order"]
