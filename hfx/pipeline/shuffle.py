"""Save shuffled rows by a merge sort in two passes, since a row alone costs a page of each column.

It sorts by the place that each row will have. The first pass reads the rows as they are
stored, a run at a time, sorts each run, and puts it into a temporary file in small blocks. The
second pass is the export itself, whose tasks merge the blocks that hold their rows.
"""

import math
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from os import SEEK_END
from pathlib import Path
from threading import Event, Lock
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from hfx.common import text
from hfx.common.errors import DiskFullError, HfxError, explained
from hfx.common.progress import log, progress
from hfx.common.threads import map_io
from hfx.data.batches import Rows, gathered, row_sizes, spans
from hfx.data.reshape import Integers, conform_table
from hfx.data.schema import Schema
from hfx.data.spec import Spec, kind, transform
from hfx.format import names
from hfx.pipeline.runner import Runner, Worker
from hfx.pipeline.shards import OutgoingFile
from hfx.pipeline.splits import SplitState
from hfx.pipeline.tasks import ExportContext
from hfx.reader.ahead import runs
from hfx.reader.table import LazyTable
from hfx.sources.arrow import bounded
from hfx.sources.base import Batch, Part, ReadContext, Source
from hfx.sources.media import MediaFiles
from hfx.sources.stored import LazyPart

# About what is decoded of each column for a row alone.
_PAGE_BYTES = 32 << 10
# What is put in order at once, when the rows are read directly or merged.
_WINDOW_BYTES = ReadContext.batch_bytes
_SMALLEST_RUN = 32 << 20
_RUNS_PER_TASK = 4
# Each column of each block costs time, so wide tables get larger blocks.
_SMALLEST_BLOCK, _SMALLEST_CHUNK = 256 << 10, 2 << 10
_SAMPLES = 8
_SAFE_TO_JOIN = 256 << 20  # The offsets of one array reach no further, if it counts bits.

# The places of a block's first and last row, its size in memory, and where it lies.
_FIELDS = "first", "last", "size", "file", "start", "stop", "checksum"
_BLOCK = np.dtype([(name, np.int64) for name in _FIELDS])
Blocks = npt.NDArray[Any]
_PLACE = pa.field("place", pa.int64())
# Adds bytes to a file, and tells where they start.
Write = Callable[[pa.Buffer], int]
# The number of a file, the offset of a first byte, and that of the one after the last.
Piece = tuple[int, int, int]


# Temporary files


class Spill(ABC):
    """Numbered files that one task writes and any other reads, until it is closed."""

    def __init__(self, export: ExportContext) -> None:
        self._export, self._count = export, 0
        # The disk that holds them, if this machine can see it.
        self._folder = Path(export.store.locate(names.PRIVATE)) if export.store.is_local else None

    def new(self) -> int:
        self._count += 1
        return self._count - 1

    def prepare(self, size: int) -> None:
        """Before any writing. It fails unless about `size` bytes have room."""
        log.info("Putting the rows in order through about %s of temporary files.", text.size(size))
        if self._folder is None:
            return
        what, cure = "temporary files", "another folder with TMPDIR"
        if self._export.store.is_local:
            size, what, cure = 2 * size, f"the shards and {what}", "another destination"
        with explained(self._folder):
            disk = shutil.disk_usage(self._folder)
        if disk.total and disk.free < size:  # Some mounts tell no size.
            raise DiskFullError(
                f"Saving the rows in this order needs about {text.size(size)} for {what}, and "
                f"the disk of {self._folder} has {text.size(disk.free)} left. Free some space or "
                f"choose {cure}, then run again."
            )

    @abstractmethod
    def writing(self, file: int, stop: Event) -> AbstractContextManager[Write]: ...

    @abstractmethod
    def read(self, pieces: Sequence[Piece]) -> list[bytes]: ...

    @abstractmethod
    def close(self) -> None: ...


def spill_for(export: ExportContext) -> Spill:
    return _InWorkspace(export) if export.detached else _Nameless(export)


class _Nameless(Spill):
    """For the threads of this process: all in one file without a name, which no kill leaves."""

    def __init__(self, export: ExportContext) -> None:
        super().__init__(export)
        self._lock = Lock()
        self._file: IO[bytes] | None = None

    def prepare(self, size: int) -> None:
        self._folder = self._folder or Path(tempfile.gettempdir())
        super().prepare(size)
        with explained(self._folder):
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def writing(self, file: int, stop: Event) -> AbstractContextManager[Write]:
        return nullcontext(self._write)

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        return [self._read(start, stop) for _, start, stop in pieces]

    def close(self) -> None:
        with suppress(OSError), self._lock:  # A full disk fails the last flush too.
            if self._file:
                self._file.close()

    def _write(self, data: pa.Buffer) -> int:
        with self._alone() as file:
            start = file.seek(0, SEEK_END)
            file.write(data)
        return start

    def _read(self, start: int, stop: int) -> bytes:
        with self._alone() as file:
            file.seek(start)
            return file.read(stop - start)

    @contextmanager
    def _alone(self) -> Iterator[IO[bytes]]:
        assert self._file
        with explained(f"a temporary file in {self._folder}"), self._lock:
            yield self._file


class _InWorkspace(Spill):
    """For workers on any machine. After a kill, they go with the export's other drafts."""

    @contextmanager
    def writing(self, file: int, stop: Event) -> Iterator[Write]:
        size = 0

        def write(data: pa.Buffer) -> int:
            nonlocal size
            out.send([memoryview(data)])
            size += len(data)
            return size - len(data)

        with closing(OutgoingFile(self._export, self._name(file))) as out:
            yield write
            out.finish(stop)

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        store = self._export.store

        def read(piece: Piece) -> bytes:
            return store.read_range(self._name(piece[0]), *piece[1:])

        return list(map(read, pieces)) if store.is_local else map_io(read, pieces)

    def close(self) -> None:
        with suppress(HfxError):
            map_io(self._export.store.remove, map(self._name, range(self._count)))

    def _name(self, file: int) -> str:
        return f"{names.workspace_of(self._export.id)}/{file}.spill"


# Whether to shuffle


def is_needed(source: Source) -> bool:
    return any(_is_scattered(part) for split in source.splits for part in split.parts)


def merged(states: Sequence[SplitState], spill: Spill, runner: Runner) -> list[SplitState]:
    """Run the first pass. It gives the same splits, with parts that are cheap to read in order."""
    parts = [part for state in states for part in state.split.parts if isinstance(part, LazyPart)]
    passes = [_FirstPass(part) for part in parts if _is_scattered(part)]
    if passes:
        spill.prepare(sum(each.estimated_bytes for each in passes))
    new = {id(each.part): each.run(spill, runner) for each in passes}
    splits = (replace(s.split, parts=[new.get(id(p), p) for p in s.split.parts]) for s in states)
    return [replace(state, split=split) for state, split in zip(states, splits, strict=True)]


def _is_scattered(part: Part) -> bool:
    """Whether one pass would decode the same pages again for longer than a second pass takes."""
    if not (isinstance(part, LazyPart) and part.weight > 2 * _WINDOW_BYTES):
        return False
    table, chosen = part.table, part.chosen
    if isinstance(chosen, range) and not table.is_scattered:
        return False
    page_bytes = max(table.row_bytes, _PAGE_BYTES * part.schema.width)
    page_rows, step = (max(1, int(size / table.row_bytes)) for size in (page_bytes, _WINDOW_BYTES))
    is_seen, again = np.zeros(1 + sum(map(len, table.splits)) // page_rows, bool), 0
    for start in range(0, len(chosen), step):
        pages = np.unique(_addresses(table, chosen[start : start + step]) // page_rows)
        again += int(is_seen[pages].sum())
        is_seen[pages] = True
        if again * page_bytes > 2 * part.weight:
            return True
    return False


def _addresses(table: LazyTable, rows: Rows) -> Integers:
    starts = accumulate(map(len, table.splits), initial=0)
    return table.addresses(_as_array(rows), dict(zip(table.splits, starts, strict=False)))


def _as_array(rows: Rows) -> Integers:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


# Blocks


class _Packing(NamedTuple):
    """How rows and their places become the bytes of a block, and come back."""

    # Of the rows, without the places that go ahead of them.
    arrow: pa.Schema
    # Bytes that lie this far apart are put together. Lists of integers pack far quicker with 8.
    stride: int

    def packed(self, block: pa.RecordBatch) -> tuple[pa.Buffer, int]:
        """Its bytes, and how many they inflate to."""
        plain = _transposed(block.serialize(), (-1, self.stride))
        return pa.Codec("zstd", 1).compress(plain), plain.size

    def unpacked(self, data: bytes, size: int) -> pa.RecordBatch:
        plain = _transposed(pa.decompress(data, size, "zstd"), (self.stride, -1))
        return pa.ipc.read_record_batch(plain, self.arrow.insert(0, _PLACE))


def _transposed(data: pa.Buffer, shape: tuple[int, int]) -> pa.Buffer:
    return pa.py_buffer(np.frombuffer(data, np.uint8).reshape(shape).T.ravel())


def _without_views(schema: Schema) -> pa.Schema:
    """A slice of views would take all their strings along."""

    def plain(node: Spec) -> Spec:
        if kind(node) == "Value" and node["dtype"].endswith("_view"):
            return {**node, "dtype": f"large_{node['dtype'].removesuffix('_view')}"}
        return node

    return Schema(transform(schema.spec, plain)).arrow


def _checksum(data: bytes | pa.Buffer) -> int:
    return xxhash.xxh3_64_intdigest(memoryview(data)) >> 1


def _in_order(batches: list[pa.RecordBatch], order: Integers) -> pa.Table:
    if batches[1:] and sum(batch.nbytes for batch in batches) < _SAFE_TO_JOIN:
        batches = [pa.concat_batches(batches)]  # Then one `take` does it.
    return gathered(batches, order, batches[0].schema)


# The first pass


class _FirstPass:
    """The rows of one part in their stored order, and what some of them come to when packed."""

    def __init__(self, part: LazyPart) -> None:
        self.part, self._chosen = part, _as_array(part.chosen)
        self._places = np.argsort(_addresses(part.table, self._chosen))
        self._block_bytes = max(_SMALLEST_BLOCK, _SMALLEST_CHUNK * part.schema.width)
        arrow = _without_views(part.schema)
        blocks = list(self._samples(arrow))
        packings = _Packing(arrow, 1), _Packing(arrow, 8)
        sizes = [sum(each.packed(block)[0].size for block in blocks) for each in packings]
        self._packing = packings[sizes.index(min(sizes))]
        plain = sum(block.remove_column(0).nbytes for block in blocks)
        self.estimated_bytes: int = part.weight * min(sizes) // max(1, plain)

    def run(self, spill: Spill, runner: Runner) -> Part:
        part, sizes = self.part, (self._run_bytes, self._block_bytes)
        count = min(len(self._places), math.ceil(part.weight / (self._run_bytes * _RUNS_PER_TASK)))
        tasks = (
            _Sorting(part.table, self._chosen[own], own, self._packing, *sizes, spill, spill.new())
            for own in np.array_split(self._places, count)
        )
        with progress("Shuffling", part.weight) as advance:
            found = runner.run(_sort, tasks, done=lambda *_: advance(part.weight // count))
        blocks = np.concatenate(found)
        blocks, places = blocks[np.argsort(blocks["first"])], range(len(self._places))
        return _Merged(spill, self._packing, blocks, part.schema, places, part.table.row_bytes)

    @property
    def _run_bytes(self) -> int:
        """A merge holds a block of each run, so with this size both passes take the same memory."""
        return max(_SMALLEST_RUN, math.isqrt(self.part.weight * self._block_bytes))

    def _samples(self, arrow: pa.Schema) -> Iterator[pa.RecordBatch]:
        table = self.part.table
        for stretch in np.array_split(self._places, min(_SAMPLES, len(self._places))):
            places = np.sort(stretch[: max(1, int(self._block_bytes / table.row_bytes))])
            rows = conform_table(table.read(self._chosen[places]), arrow)
            yield from rows.add_column(0, _PLACE, [places]).combine_chunks().to_batches()


class _Sorting(NamedTuple):
    """A task: some rows in their stored order, which become one file of sorted runs."""

    table: LazyTable
    rows: Integers
    places: Integers
    packing: _Packing
    run_bytes: int
    block_bytes: int
    spill: Spill
    file: int


def _sort(task: _Sorting, worker: Worker) -> Blocks:
    blocks = []
    with task.spill.writing(task.file, worker.pool.stop) as write, worker.pool.core():
        for batch in _sorted_runs(task):
            places = batch.column(0).to_numpy()
            for low, high in spans(row_sizes(batch), task.block_bytes):
                worker.pool.check()
                data, size = task.packing.packed(batch[low:high])
                where = task.file, (start := write(data)), start + data.size
                blocks.append((places[low], places[high - 1], size, *where, _checksum(data)))
            del batch, places  # Or they stay in memory while the next are read.
    return np.array(blocks, _BLOCK)


def _sorted_runs(task: _Sorting) -> Iterator[pa.RecordBatch]:
    def read(rows: Rows) -> pa.Table:
        if np.all(np.diff(rows) == 1):
            rows = range(rows[0], rows[-1] + 1)  # Its pages are quicker to find.
        return conform_table(task.table.read(rows), task.packing.arrow)

    done = 0
    for run in runs(read, task.rows, task.table.row_bytes, task.run_bytes):
        places = task.places[done : (done := done + len(run))]
        order = np.argsort(places)
        run = _in_order(run.to_batches(), order).add_column(0, _PLACE, [places[order]])
        yield from run.to_batches()
        del run


# The second pass


@dataclass(repr=False, eq=False)
class _Merged(Part):
    """The rows at some places, from the blocks that may hold them."""

    spill: Spill
    packing: _Packing
    # By their first place.
    blocks: Blocks
    schema: Schema = field()
    places: range
    row_bytes: float

    def __post_init__(self) -> None:
        self.rows = len(self.places)
        self.weight = self._weight_of(self.rows)

    def slice(self, start: int, stop: int) -> "_Merged":
        places, blocks = self.places[start:stop], self.blocks
        is_inside = (blocks["first"] < places.stop) & (blocks["last"] >= places.start)
        return replace(self, blocks=blocks[is_inside], places=places)

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        return MediaFiles().embedded(self._batches(context.batch_bytes), self.schema, context)

    def _batches(self, budget: int) -> Iterator[Batch]:
        done = 0
        for window in self._windows(min(budget, _WINDOW_BYTES)):
            weight = self._weight_of(done + len(window)) - self._weight_of(done)
            yield from bounded(window, budget, weight)
            done += len(window)

    def _windows(self, budget: int) -> Iterator[pa.Table]:
        """Once some more blocks are read, all places ahead of the next block are at hand."""
        blocks, low = self.blocks, self.places.start
        held: list[pa.RecordBatch] = []
        for start, stop in spans(blocks["size"], budget):
            held += self._read(blocks[start:stop])
            high = int(blocks["first"][stop]) if stop < len(blocks) else self.places.stop
            if high > low:
                pieces, held = _cut(held, low, high)
                places = np.concatenate([each.column(0).to_numpy() for each in pieces]) - low
                order = np.full(high - low, -1)
                order[places] = np.arange(len(places))
                assert (len(places), order.min()) == (high - low, 0), "each place has one row"
                yield _in_order(pieces, order).remove_column(0)
                low = high

    def _read(self, blocks: Blocks) -> Iterator[pa.RecordBatch]:
        found = self.spill.read(blocks[["file", "start", "stop"]].tolist())
        for data, block in zip(found, blocks, strict=True):
            if _checksum(data) != block["checksum"]:
                raise HfxError(
                    "A temporary file of the shuffle came back changed, so nothing was committed. "
                    "Check the disk, and run again."
                )
            yield self.packing.unpacked(data, int(block["size"]))

    def _weight_of(self, count: int) -> int:
        return int(count * self.row_bytes)


def _cut(
    blocks: Sequence[pa.RecordBatch], low: int, high: int
) -> tuple[list[pa.RecordBatch], list[pa.RecordBatch]]:
    """Their rows between two places, and those behind."""
    between, behind = [], []
    for block in blocks:
        start, stop = block.column(0).to_numpy().searchsorted((low, high)).tolist()
        between += [block[start:stop]] if start < stop else []
        behind += [block[stop:]] if stop < len(block) else []
    return between, behind
