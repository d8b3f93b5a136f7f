"""How much memory reading a job's files would take, from their sizes and Parquet's footers alone."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from calkit.io.formats.typed import cells_in, opened_parquet
from calkit.io.load import ROLES
from calkit.io.spec import FileSpec, each_file

_BYTES_PER_CELL = 48  # as it is read, in float64, in a table, and in the order of the nodes; or in a sort
_COPIES = 4  # of the bytes of any other format


@dataclass
class Sizes:
    files: list[Path] = field(default_factory=list)
    in_memory: int = 0
    nodes: int = 0  # 0 unless the scores are in Parquet
    has_parquet: bool = False

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Of the options that are named as in `load_inputs`. A file's faults are left to its reader."""
        sizes = cls()
        for role in ROLES:
            paths = [path for file in each_file(options.get(role)) for path in FileSpec.parse(file).files()]
            seen = set(sizes.files)
            for path in (path for path in paths if path not in seen):
                sizes.files.append(path)
                with suppress(OSError, pa.ArrowException):
                    sizes._add(path, is_scores=role in ("logits", "probs"))
        return sizes

    def _add(self, path: Path, is_scores: bool) -> None:
        if path.suffix.lower() not in (".parquet", ".pq"):
            self.in_memory += _COPIES * path.stat().st_size
            return
        with opened_parquet(path) as file:
            self.in_memory += _BYTES_PER_CELL * cells_in(file.metadata)
            self.nodes += file.metadata.num_rows * is_scores
        self.has_parquet = True
