"""Rows of a column chunk that has no page index, which can be decoded only from its start."""

import io
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from hfx.parquet import int96
from hfx.parquet.pages import DamageError
from hfx.reader.cache import GROUPS
from hfx.reader.shard import Shard

_PIECE_BYTES = 4 << 20
_MOST_PIECE_ROWS = 1 << 14  # A dictionary hides how large rows are.
_READ_BUFFER = 4 << 20


def take_from_group(shard: Shard, group: int, name: str, rows: Sequence[int]) -> list[pa.Array]:
    """`rows` ascend. The chunk is decoded in pieces, so that its size does not matter."""
    footer = shard.footer()
    size = sum(footer.chunks[group][number].raw_size for number in footer.columns[name].numbers)
    count = footer.starts[group + 1] - footer.starts[group]
    step = max(1, min(_MOST_PIECE_ROWS, _PIECE_BYTES * count // max(1, size)))
    taken, done = [], 0
    while done < len(rows):
        first = rows[done] // step * step
        after = bisect_left(rows, first + step, done)
        piece = _piece(shard, group, name, first, step)
        if len(piece) != min(step, count - first):
            raise DamageError("a row group holds other rows than its footer says")
        taken.append(piece.take([row - first for row in rows[done:after]]))
        done = after
    return taken


def _piece(shard: Shard, group: int, name: str, first: int, step: int) -> pa.Array:
    chunk = shard.key, group, name
    if (piece := GROUPS.get((chunk, first))) is not None:
        return piece
    # Go on from where the last read stopped. While it is out of the cache, no other thread has it.
    position, pieces = GROUPS.pop(chunk) or (0, None)
    if pieces is None or position > first:
        position, pieces = 0, _pieces(shard, group, name, step)
    while position <= first:
        if (piece := next(pieces, None)) is None:
            raise DamageError("a row group holds fewer rows than its footer says")
        GROUPS.put((chunk, position), piece, piece.get_total_buffer_size())
        position += step
    starts = shard.footer().starts
    if position < starts[group + 1] - starts[group]:
        GROUPS.put(chunk, (position, pieces), _READ_BUFFER + _PIECE_BYTES)
    return piece


def _pieces(shard: Shard, group: int, name: str, step: int) -> Iterator[pa.Array]:
    footer, reader, stream = shard.footer(), pq.ParquetReader(), _Stream(shard)
    leaves = list(footer.columns[name].numbers)
    times = [leaf for leaf in leaves if int96.is_leaf(footer.metadata, leaf)]
    reader.open(
        stream,
        metadata=footer.metadata,
        buffer_size=_READ_BUFFER,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96.exact_unit(stream, footer.metadata, group, times),
    )
    for batch in reader.iter_batches(step, [group], leaves, use_threads=False):
        yield batch.column(0)


class _Stream(io.RawIOBase):
    """A shard as a file that holds nothing open."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._position = shard, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.file.info.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._shard.file.info.size
        self._position = end if size < 0 else min(end, start + size)
        return self._shard.read([(start, self._position)])[0]
