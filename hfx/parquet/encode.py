"""Encode one row group, with the encodings that pay for its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hfx.common.options import Codec
from hfx.data.arrow.huge import in_turn
from hfx.data.arrow.reshape import conform, conform_table, is_list_type, items_of, storage_of
from hfx.data.arrow.sizes import is_bytes_type
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, is_array, is_list, is_struct, kind
from hfx.parquet import page_size
from hfx.parquet.group import RowGroup
from hfx.parquet.huge_values import huge_page
from hfx.parquet.integers import integer_pages

_PROBE_VALUES = 4096
_PROBE_BYTES = 128 << 10
_LONG_VALUE = 256  # Bytes. Nobody filters by the range of longer values.
_SPARE_ROOM = 1 << 20
_SMALL_CHUNK = 32 << 10

Allocate = Callable[[int], pa.Buffer]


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
        self, table: pa.Table, schema: Schema, allocate: Allocate = pa.allocate_buffer
    ) -> RowGroup:
        with in_turn(table.nbytes):
            return self._encode(table, schema, allocate)

    def _encode(self, table: pa.Table, schema: Schema, allocate: Allocate) -> RowGroup:
        schema.require_storable()
        stored = conform_table(table, schema.stored)
        if stored.nbytes < _SMALL_CHUNK * stored.column(0).num_chunks:
            stored = stored.combine_chunks()
        codec, columns, refills = self._integer_codec(), [], {}
        leaves: list[_Leaf] = []
        for (name, spec), column in zip(schema.stored_spec.items(), stored.columns, strict=True):
            # Frames gain far more from sharing a page than from being deduplicated.
            is_cut_by_size = not self.content_defined or is_array(spec)
            if codec is not None and is_cut_by_size and (pages := integer_pages(column, codec)):
                refills[len(leaves)] = pages
                column = pa.chunked_array([conform(pa.nulls(len(column)), column.type)])
            sample = max(column.chunks, key=len)
            if huge := huge_page(column, spec, self.codec):
                refills[len(leaves)], column = [huge[0]], pa.chunked_array([huge[1]])
            columns.append(column)
            leaves += _leaves(sample, spec, name, False, False)
        rest = pa.Table.from_arrays(columns, schema=schema.stored)
        settings = self._settings(leaves)
        settings |= self._page_settings(rest, leaves, settings)
        return RowGroup(_as_file(rest, settings, allocate), refills)

    def _integer_codec(self) -> pa.Codec | None:
        """Integer pages leave it to zstd to squeeze out unused bits, and are cut by size alone."""
        return pa.Codec("zstd", self.codec.level) if self.codec.name == "zstd" else None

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

    def _page_settings(
        self, table: pa.Table, leaves: list[_Leaf], settings: dict[str, Any]
    ) -> dict[str, Any]:
        def size_of(sample: pa.Table, **pages: Any) -> int:
            return int(_as_file(sample, settings | pages, pa.allocate_buffer).size)

        if self.content_defined:
            return page_size.by_content()
        widest = max(1, *(leaf.value_size for leaf in leaves))
        widths = page_size.Widths(widest, max(1, table.nbytes) / len(table) / len(leaves))
        return page_size.by_trial(table, widths, size_of)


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
