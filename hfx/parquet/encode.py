"""Encode one row group, with the encodings and page sizes that pay for its values.

No codec looks across pages, so pages are as small as they can be at a small cost in size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hfx.common import compat
from hfx.common.options import Codec
from hfx.data.batches import in_turn, is_bytes_type, is_huge, offsets_of
from hfx.data.reshape import conform, conform_table, is_list_type, items_of, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, has_media, is_array, is_list, is_struct, kind
from hfx.parquet.integers import integer_pages, zstd
from hfx.parquet.join import Chunk, RowGroup
from hfx.parquet.pages import PLAIN_HEADER, Page, new_page

_SMALLEST, _LARGEST = 32 << 10, 256 << 10
_MOST_LOSS = 0.03
_MOST_ROWS = 20_000
# Well above 256 kB: up to there zstd takes other parameters, which overstate what small pages cost.
_SAMPLE_BYTES = 384 << 10
# Below this, trying sizes would take too large a share of the time.
_WORTH_TRYING = 16 * _SAMPLE_BYTES
# What compresses further than this is small anyway.
_BEST_RATIO = 8
# Fixed, so that equal rows give equal pages in every version of a dataset.
_CUTS = {"min_chunk_size": 64 << 10, "max_chunk_size": 256 << 10}
_BY_CONTENT = {"use_content_defined_chunking": _CUTS, "data_page_size": 4 * _LARGEST}

# Above this level, zstd's window is as large as the page. Java's readers refuse more than 8 MB.
_HIGHEST_USUAL_LEVEL, _LARGEST_WINDOW = 19, 8 << 20

_STEP = 1 << 20
_LARGEST_VALUE = 2**31 - (16 << 20)  # A page's sizes have 31 bits, and noise grows a little.

_PROBE_VALUES = 4096
_PROBE_BYTES = 128 << 10
_LONG_VALUE = 256  # Bytes. Nobody filters by the range of longer values.
_SPARE_ROOM = 1 << 20
_SMALL_CHUNK = 32 << 10

# Parquet's numbers for them.
_CODECS = {"none": 0, "snappy": 1, "gzip": 2, "brotli": 4, "zstd": 6, "lz4": 7}

Allocate = Callable[[int], pa.Buffer]
# For some columns, the chunks of their leaves.
Copies = Mapping[str, Sequence[Chunk]]


class _Leaf(NamedTuple):
    """A column as Parquet sees it, with some of its values."""

    path: str
    values: pa.Array
    repeated: bool
    media: bool
    value_size: float


@dataclass(frozen=True)
class Encoder:
    """Turns a table into a row group."""

    codec: Codec
    # Cut pages by content, so that a store which deduplicates finds the unchanged ones.
    content_defined: bool = False

    def encode(
        self,
        table: pa.Table,
        schema: Schema,
        allocate: Allocate = pa.allocate_buffer,
        copies: Copies | None = None,
    ) -> RowGroup:
        """The columns that have `copies` hold nulls in the table."""
        with in_turn(table.nbytes, len(table)):
            if self.codec.name != "zstd" or (self.codec.level or 1) <= _HIGHEST_USUAL_LEVEL:
                return self._encode(table, schema, allocate, copies or {})
            assert not copies
            if table.nbytes <= _LARGEST_WINDOW * len(table):
                group = self._encode(table, schema, allocate, {})
                if all(chunk.largest_page() <= _LARGEST_WINDOW for chunk in group.chunks):
                    return group
            usual = replace(self, codec=Codec("zstd", _HIGHEST_USUAL_LEVEL))
            return usual._encode(table, schema, allocate, {})

    def could_have_written(self, spec: Spec, codecs: set[int], content_defined: bool) -> bool:
        """Whether a stored column will do as it is. No file tells its level of compression."""
        own = {_CODECS[self.codec.name], *([_CODECS["none"]] if has_media(spec) else [])}
        is_usual = self.codec == Codec.of(self.codec.name, None)
        return is_usual and codecs <= own and content_defined == self.content_defined

    def _encode(
        self, table: pa.Table, schema: Schema, allocate: Allocate, copies: Copies
    ) -> RowGroup:
        schema.require_storable()
        stored = conform_table(table, schema.stored)
        if stored.nbytes < _SMALL_CHUNK * stored.column(0).num_chunks:
            stored = stored.combine_chunks()
        # Integer pages leave it to zstd to squeeze out unused bits, and are cut by size alone.
        codec = pa.Codec("zstd", self.codec.level) if self.codec.name == "zstd" else None
        columns, refills = [], {}
        leaves: list[_Leaf] = []
        copied: dict[int, Chunk] = {}
        for (name, spec), column in zip(schema.stored_spec.items(), stored.columns, strict=True):
            copied.update(enumerate(copies.get(name, ()), len(leaves)))
            # Frames gain far more from sharing a page than from being deduplicated.
            is_cut_by_size = not self.content_defined or is_array(spec)
            if codec is not None and is_cut_by_size and (pages := integer_pages(column, codec)):
                refills[len(leaves)] = pages
                column = pa.chunked_array([conform(pa.nulls(len(column)), column.type)])
            sample = max(column.chunks, key=len)
            if huge := _huge_page(column, spec, self.codec):
                refills[len(leaves)], column = [huge[0]], pa.chunked_array([huge[1]])
            columns.append(column)
            leaves += _leaves(sample, spec, name, False, False)
        rest = pa.Table.from_arrays(columns, schema=schema.stored)
        settings = self._settings(leaves)
        settings |= _BY_CONTENT if self.content_defined else _page_settings(rest, leaves, settings)
        return RowGroup(_as_file(rest, settings, allocate), refills, copied)

    def _settings(self, leaves: list[_Leaf]) -> dict[str, Any]:
        compressed = [leaf.path for leaf in leaves if not leaf.media]
        level = self.codec.level
        return {
            "compression": dict.fromkeys(compressed, self.codec.name),
            "compression_level": None if level is None else dict.fromkeys(compressed, level),
            "use_dictionary": [leaf.path for leaf in leaves if _dictionary_pays(leaf)],
            "write_statistics": [
                leaf.path
                for leaf in leaves
                if not (leaf.repeated or leaf.media) and leaf.value_size < _LONG_VALUE
            ],
            "write_page_index": True,
            "write_page_checksum": True,
            "data_page_version": "1.0",
        }


def _as_file(table: pa.Table, settings: dict[str, Any], allocate: Allocate) -> pa.Buffer:
    def write(sink: pa.NativeFile) -> None:
        with pq.ParquetWriter(sink, table.schema, **settings) as writer:
            writer.write_table(table, row_group_size=table.num_rows)

    try:  # A buffer that grows is copied as it does, so try one that nearly always suffices.
        room = allocate(table.nbytes * 9 // 8 + _SPARE_ROOM)
        write(fixed := pa.FixedSizeBufferWriter(room))
        return room.slice(0, fixed.tell())
    except OSError:
        write(growing := pa.BufferOutputStream())
        return growing.getvalue()


def _leaves(array: pa.Array, spec: Spec, path: str, repeated: bool, media: bool) -> Iterator[_Leaf]:
    array = storage_of(array).slice(0, _PROBE_VALUES)
    if pa.types.is_struct(array.type):
        for index, member in enumerate(array.type):
            yield from _leaves(
                array.field(index),
                spec.get(member.name, {}) if is_struct(spec) else {},
                f"{path}.{member.name}",
                repeated,
                kind(spec) in MEDIA and member.name == "bytes",
            )
    elif is_list_type(array.type):
        item = spec["feature"] if is_list(spec) else {}
        yield from _leaves(items_of(array), item, f"{path}.list.element", True, media)
    else:
        yield _Leaf(path, array, repeated, media, array.nbytes / max(1, len(array)))


def _dictionary_pays(leaf: _Leaf) -> bool:
    """Whether the values repeat. Floats never get one: it could merge NaNs that differ."""
    arrow_type = leaf.values.type
    is_hashable = pa.types.is_integer(arrow_type) or is_bytes_type(arrow_type)
    if leaf.media or len(leaf.values) - leaf.values.null_count < 2 or not is_hashable:
        return False
    probe = leaf.values.slice(0, max(16, int(_PROBE_BYTES / max(1, leaf.value_size))))
    distinct = int(pc.count_distinct(probe).as_py())
    is_mask = arrow_type == pa.int8() and distinct <= 2  # The codec alone does as well, sooner.
    return not is_mask and distinct < 0.7 * (len(probe) - probe.null_count)


def _page_settings(
    table: pa.Table, leaves: list[_Leaf], settings: dict[str, Any]
) -> dict[str, Any]:
    """For the smallest pages that cost little in size, as a sample of the rows tells."""
    whole, widest_value = table.nbytes, max(1, *(leaf.value_size for leaf in leaves))
    leaf_bytes = max(1, whole) / len(table) / len(leaves)  # What a leaf takes of a row, on average.

    def pages_of(size: int) -> dict[str, Any]:
        rows = int(2 * size / leaf_bytes)  # Ends the pages of narrow columns sooner.
        # A page can end only between two batches of values, and each batch takes time. So
        # a batch fills half a page, and the limit allows for half a batch too much.
        batch = max(1, min(4096, int(size / 2 / widest_value)))
        return {
            "data_page_size": size - min(size, int(batch * widest_value)) // 2,
            "write_batch_size": batch,
            **compat.page_rows_setting(max(1, min(_MOST_ROWS, rows))),
        }

    page_bytes, rows = _SMALLEST, len(table) * _SAMPLE_BYTES // max(1, whole)
    if whole >= _WORTH_TRYING and rows > 1 and leaf_bytes * len(table) > _SMALLEST:
        sample = table.slice((len(table) - rows) // 2, rows)
        best = _as_file(sample, settings | pages_of(2 * _SAMPLE_BYTES), pa.allocate_buffer).size
        lost = _as_file(sample, settings | pages_of(_SMALLEST), pa.allocate_buffer).size - best
        bearable = _MOST_LOSS * max(best, sample.nbytes / _BEST_RATIO)
        while page_bytes < _LARGEST and lost * _SMALLEST / page_bytes > bearable:
            page_bytes *= 2
    return pages_of(page_bytes)


def _huge_page(column: pa.ChunkedArray, spec: Spec, codec: Codec) -> tuple[Page, pa.Array] | None:
    """For one row of text, bytes or media: its first leaf's page, and the row with that emptied."""
    is_media = kind(spec) in MEDIA
    if len(column) != 1 or not (is_media or (is_bytes_type(column.type) and codec.name == "zstd")):
        return None
    row = max(column.chunks, key=len)
    cell, *others = row.flatten() if is_media else [row]
    if cell.null_count:
        return None
    first, end = offsets_of(cell).tolist()  # A scalar would be a copy.
    if not (is_huge(end - first) and end - first < _LARGEST_VALUE):
        return None
    data = cell.buffers()[2][first:end]
    # The size of the levels, a run of one level that says "not null", and the size of the value.
    start = bytes([2, 0, 0, 0, 2, 1 + is_media]) + len(data).to_bytes(4, "little")
    if is_media:
        page = new_page(PLAIN_HEADER, data, len(data), 1, prefix=start)
        return page, pa.array([{"bytes": b"", "path": others[0][0].as_py()}], column.type)
    page = new_page(PLAIN_HEADER, _compressed(start, data, codec.level), len(start) + len(data), 1)
    return page, pa.array([b""], column.type)


def _compressed(start: bytes, data: pa.Buffer, level: int | None) -> pa.Buffer:
    compressor = zstd.ZstdCompressor(1 if level is None else level)
    body = bytearray(compressor.compress(start))
    for at in range(0, len(data), _STEP):
        body += compressor.compress(data[at : at + _STEP])
    body += compressor.flush()
    return pa.py_buffer(body)
