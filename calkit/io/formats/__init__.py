"""From bytes to tables and arrays. A file's extension chooses its reader."""

from calkit.errors import InputError
from calkit.io.formats import arrays, text, typed
from calkit.io.formats.cells import Cells
from calkit.io.formats.table import Array, Table
from calkit.io.spec import FileSpec


def read_file(file: FileSpec, role: str, known: Cells | None = None) -> Table | Array:
    """`role` picks an array from an archive. A first row with one of the `known` words is no header."""
    suffix = (file.path.with_suffix("") if file.path.suffix == ".gz" else file.path).suffix.lower()
    if file.path.is_dir() or suffix in (".parquet", ".pq"):
        return typed.read_parquet(file)
    if suffix in arrays.READERS:
        return arrays.read_array(file, suffix, role)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return typed.read_json(file, role, lines=suffix != ".json")
    if suffix in (".pkl", ".pickle", ".joblib", ".mat", ".h5", ".gml", ".graphml"):
        raise InputError(f"{suffix} files are not read. Export it as CSV, Parquet, .npy or safetensors.")
    return (text.read_excel if suffix in (".xlsx", ".xls") else text.read_text)(file, known)
