"""From a name or a path to a `GraphSet`."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from calkit import collections
from calkit.collections.celeba import ATTRIBUTES, LANDMARKS_68, find_published
from calkit.collections.graphset import GraphSet
from calkit.collections.tu import INDICATOR, tu_indicators
from calkit.errors import InputError
from calkit.paper import PAPER_DATASETS
from calkit.utils.files import blaming

TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet")
DIGITS = {"digits": False, "digits-fine": True}
CELEBA = {"celeba": False, "celeba-68": True}

Reader = Callable[[], GraphSet]


def is_collection(name_or_path: str | Path) -> bool:
    """Whether `load_collection` is the loader for this. Only folders are listed; no file is read."""
    with blaming(name_or_path):
        return _find_reader(str(name_or_path)) is not None


def load_collection(name_or_path: str | Path) -> GraphSet:
    """A TU folder, a table of SMILES, CelebA's folder, "digits" or "digits-fine".

    Any other name is looked for in $CALKIT_DATA and $CALKIT_DATA/raw. "celeba-68", or the path of
    list_landmarks_68.txt, is CelebA at the fine resolution.
    """
    reader = _find_reader(str(name_or_path))
    if reader is None:
        raise InputError(
            f"There is no set of graphs {str(name_or_path)!r}. Give a TU folder, a SMILES table, "
            f"CelebA's folder, or one of: {', '.join(DIGITS)}."
        )
    return reader()


def _find_reader(text: str) -> Reader | None:
    path, name = Path(text).expanduser(), text.lower()
    if name in DIGITS:
        return lambda: collections.load_digits(fine=DIGITS[name])
    if name.endswith(TABLES):
        return lambda: collections.read_smiles(path)
    if path.name == LANDMARKS_68:
        folder = path.absolute().parent
        return partial(collections.read_celeba, folder.parent if folder.name == "Anno" else folder, fine=True)
    if path.is_dir() and path.name != text:
        return _folder_reader(path) or partial(_refuse_folder, path)
    if path.name != text:
        return None
    readers = (_folder_reader(place, CELEBA.get(name, False)) for place in _places(text))
    return next(filter(None, readers), _refuse_celeba if name in CELEBA else None)


def _places(text: str) -> Iterator[Path]:
    """Where a bare name may lie: in the data folder, under any letter case, or in the working folder."""
    name = "celeba" if text.lower() in CELEBA else text.lower()
    if root := os.environ.get("CALKIT_DATA"):
        entries = sorted([*Path(root).expanduser().glob("*"), *Path(root).expanduser().glob("raw/*")])
        if any(entry.name.lower() == f"{name}.npz" for entry in entries):
            return
        yield from (
            entry for entry in entries if entry.name.lower() in (name, *(name + end for end in TABLES))
        )
        yield from (
            e for e in entries if name + INDICATOR in (file.name.lower() for file in tu_indicators(e))
        )
    if name not in PAPER_DATASETS:
        yield Path(text)


def _folder_reader(path: Path, fine: bool = False) -> Reader | None:
    if not path.is_dir():
        return (lambda: collections.read_smiles(path)) if path.name.lower().endswith(TABLES) else None
    if tu_indicators(path):
        return partial(collections.read_tu, path)
    if find_published(path, ATTRIBUTES):
        return partial(collections.read_celeba, path, fine=fine)
    tables = [file for file in path.glob("[!.]*") if file.name.lower().endswith(TABLES)]
    return (lambda: collections.read_smiles(tables[0])) if len(tables) == 1 else None


def _refuse_folder(path: Path) -> GraphSet:
    raise InputError(
        f"The folder {path} is no dataset: it has neither *{INDICATOR} (the TU format), "
        f"nor {ATTRIBUTES} (CelebA), nor exactly one table of SMILES."
    )


def _refuse_celeba() -> GraphSet:
    raise InputError("CelebA is not downloaded for you. Give its folder, or put that at $CALKIT_DATA/celeba.")
