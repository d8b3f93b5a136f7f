"""Writing predictions with the user's ids and class names."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from calkit.cli.output.predictions import Predictions
from calkit.errors import InputError
from calkit.io.formats.cells import FORMULA, Cells, to_numpy
from calkit.utils.files import File, atomic_path

# Text goes into the header of a safetensors file, which holds 100 MB. The rest is left for the class names.
MOST_SAFETENSORS_TEXT = 90_000_000


def _defused(cells: Cells) -> Cells:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    is_text = pa.types.is_string(cells.type)
    return pc.replace_substring_regex(cells, f"^({FORMULA})", r"'\1") if is_text else cells


def _write_text(tables: Iterable[pa.Table], sink: Any, delimiter: str) -> None:
    import pyarrow.csv

    for place, table in enumerate(tables):
        columns = [_defused(cells) for cells in table.columns]
        options = pyarrow.csv.WriteOptions(delimiter=delimiter, include_header=not place)
        pyarrow.csv.write_csv(pa.Table.from_arrays(columns, table.column_names), sink, options)


def _write_delimited(delimiter: str, predictions: Predictions, path: Path) -> None:
    with path.open("wb") as file:
        _write_text(predictions.tables(), file, delimiter)


def as_text(table: pa.Table) -> str:
    """The table as CSV."""
    sink = io.BytesIO()
    _write_text([table], sink, ",")
    return sink.getvalue().decode()


def _write_parquet(predictions: Predictions, path: Path) -> None:
    import pyarrow.parquet

    schema = predictions.at(slice(1)).table().schema
    # Probabilities hardly repeat, so a dictionary of them would only cost time.
    repeating = [name for name in schema.names if name.endswith("prediction")]
    with (
        path.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
    ):
        for table in predictions.tables():
            writer.write_table(table)


def _write_npy(predictions: Predictions, path: Path) -> None:
    """One array: the decisions, if there are any."""
    values = next(iter(predictions.decisions.values()), predictions.probs)
    if pa.types.is_integer(predictions.node_ids.type):
        # An array's rows are the ids 0..N-1, so such ids decide the order.
        ids = to_numpy(predictions.ids)
        if (ids.min(), ids.max()) == (0, len(ids) - 1):
            values = torch.from_numpy(values)[np.argsort(ids)].numpy()
    with path.open("wb") as file:
        np.save(file, values)


def _write_npz(predictions: Predictions, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, **predictions.arrays())  # type: ignore[arg-type]


def _write_torch(predictions: Predictions, path: Path) -> None:
    arrays = predictions.arrays()
    torch.save({k: v.tolist() if v.dtype.kind == "U" else torch.tensor(v) for k, v in arrays.items()}, path)


def _write_safetensors(predictions: Predictions, path: Path) -> None:
    import safetensors.numpy

    arrays = predictions.arrays()
    text = {name: json.dumps(values.tolist()) for name, values in arrays.items() if values.dtype.kind == "U"}
    numbers = {name: np.ascontiguousarray(values) for name, values in arrays.items() if name not in text}
    path.write_bytes(safetensors.numpy.save(numbers, metadata=text))


_WRITERS: Mapping[str, Callable[[Predictions, Path], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": _write_parquet,
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".pt": _write_torch,
    ".safetensors": _write_safetensors,
}


def check_output(path: File) -> None:
    """Refuse a format that cannot be written, before any work is done."""
    if Path(path).suffix.lower() not in _WRITERS:
        raise InputError(f"Cannot write {path}: its extension must be one of {', '.join(_WRITERS)}.")


def check_ids_fit(path: File, ids: pa.Array) -> None:
    """Refuse ids that the format cannot hold, before the calibrator is applied."""
    in_header = Path(path).suffix.lower() == ".safetensors" and pa.types.is_string(ids.type)
    # The header is JSON, and holds the list as a string of JSON.
    if in_header and len(json.dumps(json.dumps(ids.to_pylist()))) > MOST_SAFETENSORS_TEXT:
        raise InputError(
            f"Cannot write {path}: the format has no room for so many ids of text. Use .parquet."
        )


def write_predictions(path: File, predictions: Predictions) -> None:
    check_output(path)
    with atomic_path(path) as draft:
        _WRITERS[Path(path).suffix.lower()](predictions, draft)
