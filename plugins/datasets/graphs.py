"""Sets of small graphs. `calkit.collections` loads only when one of them is asked for."""

from pathlib import Path
from typing import Any

import calkit

TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")


class TU:
    """A folder in the TU format, with a file *_graph_indicator.txt."""

    rows = "graph"

    def name_at(self, path: Path) -> str | None:
        return calkit.collections.tu_name(path)

    def __call__(self, path: str) -> "calkit.collections.GraphSet":
        return calkit.collections.read_tu(path)


class Smiles:
    """A CSV, TSV or Parquet table of SMILES, or a folder with just one."""

    rows = "graph"

    def name_at(self, path: Path) -> str | None:
        if calkit.collections.tu_name(path) or calkit.collections.celeba_folder(path):
            return None
        table = _table_at(path)
        return Path(table.name.removesuffix(".gz")).stem if table else None

    def __call__(self, path: str) -> "calkit.collections.GraphSet":
        return calkit.collections.read_smiles(_table_at(Path(path)) or path)


def _table_at(path: Path) -> Path | None:
    files = path.glob("[!.]*") if path.is_dir() else [path]
    tables = [file for file in files if file.name.lower().endswith(TABLES)]
    return tables[0] if len(tables) == 1 else None


class Resolution:
    rows = "graph"

    def __init__(self, fine: bool) -> None:
        self.fine = fine


class Digits(Resolution):
    """scikit-learn's digits, as graphs of landmarks."""

    def __call__(self) -> "calkit.collections.GraphSet":
        return calkit.collections.load_digits(fine=self.fine)


class CelebA(Resolution):
    """CelebA's folder, with list_attr_celeba.txt, as graphs of landmarks."""

    def name_at(self, path: Path) -> str | None:
        """The coarse graphs are named by their folder, and the fine ones by their file of landmarks."""
        return "celeba" if calkit.collections.celeba_folder(path) and path.is_file() == self.fine else None

    def __call__(self, path: str | None = None) -> "calkit.collections.GraphSet":
        local = [place for place in calkit.data.local_places() if place.name.lower() == "celeba"]
        places = [*local, Path("celeba")] if path is None else [Path(path)]
        if not (folder := next(filter(None, map(calkit.collections.celeba_folder, places)), None)):
            raise calkit.InputError(
                "CelebA is not downloaded for you. Give its folder, or put that at $CALKIT_DATA/celeba."
            )
        return calkit.collections.read_celeba(folder, fine=self.fine)


@calkit.hookimpl
def calkit_datasets() -> dict[str, Any]:
    return {
        **{"tu": TU(), "smiles": Smiles()},
        **{"digits": Digits(fine=False), "digits-fine": Digits(fine=True)},
        **{"celeba": CelebA(fine=False), "celeba-68": CelebA(fine=True)},
    }
