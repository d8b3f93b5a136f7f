"""A job that spills even small arrays."""

from contextlib import contextmanager

from calkit import spill


@contextmanager
def spilling(folder, job="job", memory=1):
    with spill.Folder.opened(folder / "spill", job) as opened, spill.running(spill.Job(opened, memory)):
        yield opened
