"""The private folder of one job: its memory-mapped files, and the results of its finished steps."""

import itertools
import mmap
import os
import shutil
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calkit.errors import InputError
from calkit.utils.files import is_full_disk, writing

_MOST_SPARE = 4  # freed files that wait for a request of their size: fresh pages cost several times more
_SCRATCH, _STEPS = "scratch", "steps-"


class Interrupted(InputError):
    """The job failed for a reason outside its inputs, so its finished steps are kept."""


class Mapping(NamedTuple):
    path: Path
    memory: mmap.mmap

    @staticmethod
    def of(path: Path) -> "Mapping":
        with path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # speeds up random reads, where the system has it
        return Mapping(path, memory)


class Folder:
    """`scratch` has what dies with the process. `steps` has what the same job finds again after a kill."""

    def __init__(self, path: Path, job: str) -> None:
        self.path, self.scratch, self.steps = path, path / _SCRATCH, path / f"{_STEPS}{job}"
        self.mappings: dict[int, Mapping] = {}  # those in use, by their addresses
        self.reused = 0  # steps that an earlier run had finished
        self._spare: list[Mapping] = []
        self._numbers = itertools.count()
        self._earlier: set[Path] = set()

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: str) -> Iterator["Folder"]:
        """It is removed at the end, unless the job was cut short. `job` is a hash of all that it reads."""
        from filelock import FileLock, Timeout

        folder = cls(path.absolute(), job)
        _make_private(folder.path)
        try:
            lock = FileLock(folder.path / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another job with the same --out is using {path}.") from None
        with lock:
            folder._start()
            try:
                yield folder
            except BaseException as error:
                folder._remove(keep=None if _is_final(error) else folder.steps)
                raise
            folder._remove()

    def _start(self) -> None:
        self._clear(keep=self.steps)
        self.scratch.mkdir()
        self.steps.mkdir(exist_ok=True)
        self._earlier = set(self.steps.iterdir())

    def _clear(self, keep: Path | None) -> None:
        for part in {self.scratch, *self.path.glob(f"{_STEPS}*")} - {keep}:
            shutil.rmtree(part, ignore_errors=True)

    def _remove(self, keep: Path | None = None) -> None:
        self._spare.clear()
        self._clear(keep)
        if keep is None:
            with suppress(OSError):  # somebody has put a file of their own there
                (self.path / "lock").unlink(missing_ok=True)
                self.path.rmdir()

    def new_path(self) -> Path:
        return self.scratch / str(next(self._numbers))

    def step(self, name: str, write: Callable[[Path], None]) -> Path:
        """The file that `write` makes, now or in an earlier run. It gets its name only once it is whole."""
        path = self.steps / name
        if path in self._earlier:
            self._earlier.remove(path)
            self.reused += 1
        elif not path.exists():
            with self.needing_room():
                write(draft := self.new_path())
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.replace(path)
        return path

    @contextmanager
    def needing_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Interrupted(
                f"Cannot write to {self.path}: {error.strerror or error}. Make room, or pass another --spill."
            ) from error

    def allocate(self, size: int) -> np.ndarray:
        """So many unfilled bytes, in a file that lives as long as the array and its views."""
        spare = [mapping for mapping in self._spare if len(mapping.memory) == size]
        if spare:
            self._spare.remove(spare[-1])
        return self.bytes_of(spare[-1] if spare else self._create(size))

    def bytes_of(self, mapping: Mapping) -> np.ndarray:
        array = np.frombuffer(mapping.memory, np.uint8)
        self.mappings[array.ctypes.data] = mapping
        weakref.finalize(array, self._release, array.ctypes.data).atexit = False
        return array

    def start_of(self, address: int) -> int | None:
        """The key in `mappings` of the file that has this address."""
        found = (start for start, m in self.mappings.copy().items() if 0 <= address - start < len(m.memory))
        return next(found, None)

    def _create(self, size: int) -> Mapping:
        path = self.new_path()
        with self.needing_room(), path.open("w+b") as file:
            # On a full disk, writing to a file with holes would end the process without a word.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
        return Mapping.of(path)

    def _release(self, address: int) -> None:
        if (mapping := self.mappings.pop(address)).path.parent == self.scratch:
            self._spare.append(mapping)
        if len(self._spare) > _MOST_SPARE:
            self._spare.pop(0).path.unlink(missing_ok=True)


def _is_final(error: BaseException) -> bool:
    """Whether the inputs are at fault, so that the same job would fail again."""
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    is_outside = any(isinstance(cause, Interrupted) or is_full_disk(cause) for cause in causes)
    return isinstance(error, InputError) and not is_outside


def _make_private(path: Path) -> None:
    """It holds labels and features, and what is found there is trusted."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{path} is not a private folder of yours. Remove it, or pass another --spill.")
