"""Text tables and spreadsheets. DuckDB detects the separator; every line that it leaves out is checked."""

import gzip
import json
import re
import tempfile
import zlib
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.compute as pc

from calkit.errors import InputError, listing
from calkit.io import names
from calkit.io.formats.cells import Cells, is_word, to_arrow, to_numpy, unzip
from calkit.io.formats.header import SAMPLE_ROWS, is_empty, split_header
from calkit.io.formats.table import Column, Table
from calkit.io.spec import FileSpec

# DuckDB's own comments would cut the label C# short. Here the mark stands alone, because #tag may be an id.
_COMMENT = re.compile(rb"\n(?:[#%]+(?: .*)?|[ \t]+)(?=\n)")
_NETWORKX_ATTRIBUTES = re.compile(rb"[ \t,;]\{.*\}(?=\n)")
_NETWORKX_WEIGHT = re.compile(rb"'weight': (?:np\.\w+\()?([^,)}]*)")
# Cells stay text, so that the id 007 keeps its zeros.
_OPTIONS = """header=false, all_varchar=true, quote='"', escape='"', comment='', hive_partitioning=false"""
# DuckDB's own sample is 2,048 lines at least, however long they are.
_SAMPLE_BYTES = 1 << 19


def read_text(file: FileSpec, known: Cells | None) -> Table:
    text, weights = _without_attributes(_without_comments(read_utf8(file.path)))
    columns, delimiter, titles = _read_cells(text)
    if len(columns) == 1 and (split := _split_lines(columns[0], delimiter)):
        columns, delimiter, titles = split[0], " ", titles + split[1]
    for sample in (cells[:SAMPLE_ROWS].to_pylist() for cells in columns[:2] if delimiter == ","):
        if sample and all(re.search(r"\S[;\t]-?\d", cell) for cell in sample):  # as in 0,5;1,5
            raise InputError("its commas may separate fields or be decimal commas. Add a header.")
    table = split_header(columns, file, known, first_line=len(titles) + 1)
    # Above a header, anything may stand. Without one, a line of another width may be a broken row.
    for title in titles if not (table.has_header and len(table)) else ():
        words = title.split()
        if words and (len(words) < 2 or not all(map(is_word, words[:2])) or delimiter in "".join(words)):
            first_row = delimiter.join(cells[0].as_py() for cells in columns)
            raise _ragged(titles[-1] if len(titles) < len(table) else first_row)
    if weights:
        if len(weights) != len(table):
            raise InputError("only some of its lines end in NetworkX's {...} of attributes.")
        table.columns.append(Column("weight", to_arrow(weights), len(table.columns)))
    return table


def read_excel(file: FileSpec, known: Cells | None) -> Table:
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise InputError("to read spreadsheets, install calkit with its `excel` extra.") from error
    try:
        book = calamine.load_workbook(file.path)
        wanted = [file.sheet] if file.sheet else book.sheet_names
        sheets = [rows for name in wanted if (rows := book.get_sheet_by_name(name).to_python())]
    except calamine.CalamineError as error:
        raise InputError(f"the spreadsheet cannot be read: {error}.") from error
    if len(sheets) != 1:
        raise InputError(f"{len(sheets)} of {listing(wanted)} have cells. Name one: FILE::sheet=NAME.")
    # A spreadsheet stores every number as a float. From 1e16 on, Python writes one with an exponent.
    rows = [[str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row] for row in sheets[0]]
    return split_header([to_arrow(cells) for cells in zip(*rows, strict=True)], file, known)


def read_utf8(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read()
        encoding = json.detect_encoding(data)  # UTF-8, or what the byte-order mark says
        if encoding != "utf-8" or not data.isascii():
            data = data.decode(encoding).encode()
    except (EOFError, zlib.error) as error:
        raise InputError(f"the compressed file is damaged: {error}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f'line {line} is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8").') from error
    if b"\0" in data:
        raise InputError("it has NUL characters. If it is not text, give it the extension of its format.")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _without_comments(text: bytes) -> bytes:
    text = text if text.endswith(b"\n") else text + b"\n"
    if any(mark in text for mark in b"#% \t"):
        text = _COMMENT.sub(b"", b"\n" + text)[1:] if text[0] in b"#% \t" else _COMMENT.sub(b"", text)
    return text


def _without_attributes(text: bytes) -> tuple[bytes, list[str]]:
    """NetworkX ends each edge with a dict. If any has a weight, each edge's comes second; by default 1."""
    if not text.endswith(b"}\n"):
        return text, []
    dicts = _NETWORKX_ATTRIBUTES.findall(text) if _NETWORKX_WEIGHT.search(text) else []
    weights = [found[1].decode() if (found := _NETWORKX_WEIGHT.search(each)) else "1" for each in dicts]
    return _NETWORKX_ATTRIBUTES.sub(b"", text), weights


def _read_cells(text: bytes) -> tuple[list[Cells], str, list[str]]:
    """The columns, the delimiter, and the lines that DuckDB skipped above them."""
    sample = text[: text.find(b"\n", _SAMPLE_BYTES) + 1]
    if sample.count(b"\n") < SAMPLE_ROWS or sample.count(b'"') % 2:
        sample = text
    with tempfile.TemporaryDirectory() as folder, duckdb.cursor() as database:
        try:
            source = _as_source(sample, Path(folder, "sample.csv"))
            found = database.sql(f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({source})")
            [(delimiter, skipped, width)] = found.fetchall()
            columns = {f"c{place}": "VARCHAR" for place in range(width)}
            dialect = f"auto_detect=false, delim='{delimiter}', skip={skipped}, columns={columns}"
            source = _as_source(text, Path(folder, "table.csv"))
            table = database.sql(f"FROM read_csv({source}, {dialect})").to_arrow_table()
        except duckdb.Error as error:
            if line := re.search(r"Original Line: (.*)\nExpected Number", str(error)):
                raise _ragged(line[1]) from error
            raise InputError("its lines form no table. Is a quote left open, or a line over 2 MB?") from error
    filled = [cells.fill_null(to_arrow([""])[0]) if cells.null_count else cells for cells in table.columns]
    return filled, delimiter, sample.decode().split("\n", skipped)[:skipped]


def _as_source(text: bytes, path: Path) -> str:
    path.write_bytes(text)
    return f"{duckdb.ConstantExpression(str(path))}, {_OPTIONS}"


def _split_lines(lines: Cells, delimiter: str) -> tuple[list[Cells], list[str]] | None:
    """The columns and the titles above them, or None for a list of names.

    DuckDB does not try spaces, and leaves lines whole if they differ in their number of fields.
    """
    blank = is_empty(lines)
    lines = pc.ascii_trim_whitespace(lines.filter(to_arrow(~blank)) if blank.any() else lines)
    sample = lines[:100].to_pylist()
    marks = [m for m in ",;|" if m != delimiter and 2 * sum(m in line for line in sample) > len(sample)]
    fields = pc.split_pattern(lines, marks[0]) if marks else pc.ascii_split_whitespace(lines)
    widths = to_numpy(pc.list_value_length(fields))
    if (width := int(np.bincount(widths, minlength=1).argmax())) < 2:
        return None
    start = int((widths == width).argmax())
    odd = start + np.flatnonzero(widths[start:] != width)
    are_names = (len(odd) or widths[0] == 1) and all(map(is_word, " ".join(sample).split()))
    if not marks and (are_names or (widths[0] == 1 and names.is_usual(sample[0]))):
        return None
    if len(odd):
        raise _ragged(lines[odd[0]].as_py())
    return unzip(fields[start:], width), lines[:start].to_pylist()


def _ragged(line: str) -> InputError:
    advice = "If it is a title or a comment, start it with '# '."
    return InputError(f"the line {line[:80]!r} does not have as many fields as the other lines. {advice}")
