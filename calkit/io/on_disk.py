"""Sorting and matching ids for a job that spills. DuckDB does both within a limit, with files of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import numpy as np
import pyarrow as pa
import xxhash

from calkit import spill
from calkit.errors import InputError
from calkit.io.formats.cells import Cells, comparable, to_arrow, to_numpy
from calkit.io.formats.mapped import in_a_file, slices
from calkit.spill.folder import Interrupted
from calkit.spill.job import kept_array

_SHARE = 0.3  # of the job's memory; DuckDB overshoots its limit, and torch has taken some
_BYTES_PER_THREAD = 256 << 20  # DuckDB fails with much less
_BATCH_ROWS = 1 << 18


@contextmanager
def _database(job: spill.Job) -> Iterator[duckdb.DuckDBPyConnection]:
    import torch

    limit = max(int(_SHARE * job.memory), _BYTES_PER_THREAD)
    settings = {
        "memory_limit": f"{limit}B",
        "threads": min(torch.get_num_threads(), limit // _BYTES_PER_THREAD),
        "temp_directory": str(job.folder.new_path()),
    }
    try:
        with duckdb.connect(config=settings) as database:  # type: ignore[arg-type]
            database.execute("SET enable_progress_bar = false")
            yield database
    except (duckdb.IOException, duckdb.OutOfMemoryException, OSError) as error:
        reason = str(error).splitlines()[0]
        raise Interrupted(f"Matching the ids needs more --memory, or room in --spill: {reason}") from error


def _stream(columns: Sequence[Cells], kind: pa.DataType, *, to_compare: bool) -> pa.RecordBatchReader:
    """Each cell as `id`, with its `place` in its column."""
    schema = pa.schema({"id": kind, "place": pa.int64()})

    def batches(cells: Cells) -> Iterator[pa.RecordBatch]:
        start = 0
        for part in slices(cells):
            ids = comparable(part.cast(kind)) if to_compare else part.cast(kind)
            yield from pa.table([ids, pa.arange(start, start + len(ids))], schema=schema).to_batches()
            start += len(ids)

    return pa.RecordBatchReader.from_batches(schema, (batch for each in columns for batch in batches(each)))


def _common_type(*columns: Cells) -> pa.DataType:
    return columns[0].type if len({cells.type for cells in columns}) == 1 else pa.string()


def sorted_distinct(job: spill.Job, columns: Sequence[Cells]) -> pa.Array:
    kind = _common_type(*columns)
    with _database(job) as database:
        database.register("cells", _stream(columns, kind, to_compare=False))
        found = database.sql("SELECT DISTINCT id FROM cells ORDER BY id").to_arrow_reader(_BATCH_ROWS)
        ids = in_a_file((batch["id"] for batch in found), kind)
    return _in_one_piece(ids) if pa.types.is_string(kind) else to_arrow(to_numpy(ids))


def _in_one_piece(text: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks`, into files."""
    pieces = [(np.frombuffer(c.buffers()[1], np.int32, len(c) + 1), c.buffers()[2]) for c in text.chunks]
    size = sum(int(offsets[-1]) for offsets, _ in pieces)
    if size >= 2**31:
        raise InputError("its ids of text take more than 2 GiB. Use shorter ones, or whole numbers.")
    starts, letters, row, done = spill.empty(len(text) + 1, np.int32), spill.empty(size, np.uint8), 0, 0
    for offsets, data in pieces:
        starts[row : row + len(offsets)] = offsets + done
        letters[done : done + offsets[-1]] = np.frombuffer(data, np.uint8, offsets[-1])
        row, done = row + len(offsets) - 1, done + int(offsets[-1])
    return pa.StringArray.from_buffers(len(text), pa.py_buffer(starts), pa.py_buffer(letters))


def places_among(job: spill.Job, keys: Cells, ids: Cells) -> np.ndarray:
    """The place of each key among the ids, or -1."""
    digest = xxhash.xxh3_128()
    for chunk in (*pa.chunked_array(keys).chunks, *pa.chunked_array(ids).chunks):
        digest.update(repr((chunk.type, chunk.offset, len(chunk))).encode())
        for buffer in filter(None, chunk.buffers()):
            digest.update(buffer)
    return kept_array(job, digest.hexdigest(), lambda: _joined(job, keys, ids))


def _joined(job: spill.Job, keys: Cells, ids: Cells) -> np.ndarray:
    kind, places = _common_type(keys, ids), spill.empty(len(keys), np.int32)
    places.fill(-1)
    with _database(job) as database:
        database.register("keys", _stream([keys], kind, to_compare=True))
        database.register("ids", _stream([ids], kind, to_compare=True))
        # DuckDB cannot know the streams' sizes, so it is told to keep the ids as the side that it hashes.
        database.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        database.execute("SET preserve_insertion_order = false")
        found = database.sql("SELECT keys.place, ids.place::INTEGER AS node FROM keys JOIN ids USING (id)")
        for batch in found.to_arrow_reader(_BATCH_ROWS):
            places[to_numpy(batch["place"])] = to_numpy(batch["node"])
    return places
