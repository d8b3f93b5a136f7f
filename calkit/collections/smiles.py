"""Tables of molecules, as MoleculeNet publishes them: a column of SMILES and columns of labels."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calkit.collections.graphset import GraphSet
from calkit.collections.reading import import_extra
from calkit.errors import CalibrationWarning, InputError, suggest
from calkit.io import FileSpec, names
from calkit.io.formats import read_file
from calkit.io.formats.cells import to_arrow
from calkit.io.formats.table import Column, Table
from calkit.io.roles.columns import as_table
from calkit.io.roles.labels import UNKNOWN_NUMBERS, Labels
from calkit.utils.files import blaming

SMILES_COLUMNS = ("smiles", "canonicalsmiles", "isomericsmiles", "mol")
FLAGS = (0, 1, *UNKNOWN_NUMBERS)
# The values of each atom property that get a feature of their own; one more stands for any other value.
ATOM_VALUES = (
    (1, 5, 6, 7, 8, 9, 14, 15, 16, 17, 35, 53),  # atomic number
    (0, 1, 2, 3, 4),  # bonded atoms
    (0, 1, 2, 3),  # hydrogens
    (-1, 0, 1),  # formal charge
    (1,),  # aromatic
    (1,),  # in a ring
)


def read_smiles(path: str | Path, *, labels: Sequence[str] | None = None) -> GraphSet:
    """One graph of atoms and bonds per row. Rows that RDKit cannot parse are left out, with a warning.

    `labels` names the label columns. By default they are the column called label, class, target or y,
    or else every column of 0, 1 and empty cells. Several columns make a multi-label task.
    """
    with blaming(path):
        table = as_table(read_file(FileSpec(Path(path)), "features"))
        smiles = next(iter(table.called(*SMILES_COLUMNS)), None)
        if smiles is None:
            raise InputError("a table of molecules needs a header, with a column called 'smiles'.")
        columns = _label_columns(table, smiles, labels)
        values, class_names = _flags(columns) if len(columns) > 1 else _classes(columns[0])
        molecules = _parse(smiles.text.to_pylist(), path)
    return GraphSet.from_graphs(
        molecules.values(),
        values[list(molecules)],
        multilabel=len(columns) > 1,
        class_names=class_names,
        name=Path(Path(path).name.removesuffix(".gz")).stem,
    )


def _label_columns(table: Table, smiles: Column, wanted: Sequence[str] | None) -> list[Column]:
    if wanted:
        by_name = {str(column.name): column for column in table.columns}
        wanted = [wanted] if isinstance(wanted, str) else wanted
        if unknown := next((name for name in wanted if name not in by_name), None):
            raise InputError(f"there is no column {unknown!r}.{suggest(unknown, by_name)}")
        return [by_name[name] for name in wanted]
    named = next(iter(table.called(*names.USUAL["labels"])), None)
    others = [c for c in table.without(smiles, named) if not (c.is_index or names.names_ids(str(c)))]
    flags = list(filter(_is_mostly_flags, others))
    if named and flags:
        message = f"The labels are taken from {named!r} alone, although {flags[0]!r} holds 0 and 1 too."
        warnings.warn(f"{message} Rename it to use those instead.", CalibrationWarning, stacklevel=3)
    if not named and not flags:
        raise InputError("no column holds labels. Call one 'label', or give columns of 0 and 1.")
    return [named] if named else flags


def _is_mostly_flags(column: Column) -> bool:
    """Mostly, so that a stray cell is reported and does not cost its column."""
    if column.numbers is not None:
        filled = column.numbers[~np.isnan(column.numbers)]
        return len(filled) > 0 and bool(np.isin(filled, FLAGS).mean() > 0.9)
    cells = [cell for cell in map(str.strip, column.text.to_pylist()) if cell]
    return bool(np.isin(cells, ("0", "1", "0.0", "1.0")).mean() > 0.9)


def _flags(columns: list[Column]) -> tuple[NDArray, list[str]]:
    values = np.stack([column.require_numbers() for column in columns], axis=1)
    for row, place in np.argwhere(~np.isnan(values) & ~np.isin(values, FLAGS))[:1]:
        raise InputError(f"{columns[place]!r} has {values[row, place]:g} in data row {row + 1}, not 0 or 1.")
    if (values == -1).any() and not (values == 0).any():
        raise InputError("the labels are -1 and 1, but -1 marks a missing label. Write negatives as 0.")
    return np.where(values < 0, -1, values), [str(column.name) for column in columns]


def _classes(column: Column) -> tuple[NDArray, list[str]]:
    """Each row's class number, -1 where it is missing, and the classes in sorted order."""
    if _is_mostly_flags(column) and not column.is_called(names.LABEL):
        return _flags([column])[0], ["0", "1"]
    labels = Labels.of(column if column.is_text else _as_whole_numbers(column))
    classes = sorted(labels.own_classes(), key=str if column.is_text else int)
    if len(classes) < 2:
        raise InputError(f"{column!r} needs two classes or more. An empty cell or -1 marks a missing label.")
    return labels.numbered(classes), classes


def _as_whole_numbers(column: Column) -> Column:
    numbers = np.nan_to_num(column.require_numbers(), nan=-1)
    numbers[np.isin(numbers, UNKNOWN_NUMBERS)] = -1
    for value in numbers[(numbers < -1) | (numbers > 1e15) | (numbers % 1 != 0)][:1]:
        raise InputError(
            f"{column!r} has {value:g}, which is no class. calkit does not calibrate regression."
        )
    return Column(column.name, to_arrow(numbers))


def _parse(cells: list[str], path: str | Path) -> dict[int, tuple[NDArray, NDArray]]:
    """The edges and features of each row that holds a molecule."""
    chem, base = (import_extra(f"rdkit.{module}", "chem") for module in ("Chem", "rdBase"))
    with base.BlockLogs():
        parsed = enumerate(chem.MolFromSmiles(cell.strip()) for cell in cells)
        found = {
            row: (np.array(chem.GetAdjacencyMatrix(molecule).nonzero()), _atom_properties(molecule))
            for row, molecule in parsed
            if molecule is not None and molecule.GetNumAtoms()
        }
    if not found:
        raise InputError(f"RDKit can parse none of its SMILES, such as {cells[0][:60]!r}.")
    if lost := [row + 1 for row in range(len(cells)) if row not in found]:
        message = f"RDKit cannot parse {len(lost)} of {len(cells)} molecules in {Path(path).name}"
        warnings.warn(
            f"{message}, first in data row {lost[0]}. They are left out.", CalibrationWarning, stacklevel=3
        )
    edges, atoms = zip(*found.values(), strict=True)
    features = np.split(_one_hot(np.vstack(atoms)), np.cumsum([len(part) for part in atoms])[:-1])
    return dict(zip(found, zip(edges, features, strict=True), strict=True))


def _atom_properties(molecule: Any) -> NDArray:
    # Indexing is several times faster than RDKit's iterator over atoms.
    atoms = map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
    rows = [
        (
            a.GetAtomicNum(),
            a.GetDegree(),
            a.GetTotalNumHs(),
            a.GetFormalCharge(),
            a.GetIsAromatic(),
            a.IsInRing(),
        )
        for a in atoms
    ]
    return np.array(rows, np.int16)


def _one_hot(properties: NDArray) -> NDArray:
    blocks = [column[:, None] == values for column, values in zip(properties.T, ATOM_VALUES, strict=True)]
    return np.hstack([part for block in blocks for part in (block, ~block.any(axis=1, keepdims=True))])
