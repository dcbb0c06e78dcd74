"""Put the bytes of media that is given by path into the rows."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.arrow.reshape import Integers, items_of, null_mask, relist
from hfx.data.arrow.sizes import row_sizes, spans
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, has_media, is_struct, kind
from hfx.sources.base import Batch, ReadContext
from hfx.stores.base import OnDisk, Store
from hfx.stores.secrets import scrub, without_credentials

_MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_ASSUMED_REMOTE_SIZE = 1 << 20


@dataclass(frozen=True)
class MediaFiles:
    """Finds the files that rows name."""

    # The folder that the rows came from, where a relative path is also looked for.
    folder: Store | None = None
    tokens: Mapping[str, str | bool | None] = field(default_factory=dict, repr=False)

    def embedded(
        self, batches: Iterable[Batch], schema: Schema, context: ReadContext
    ) -> Iterator[Batch]:
        """The same rows with their media inside."""
        if not schema.has_media:
            return iter(batches)
        pieces = self._pieces(batches, schema, context.batch_bytes)
        return context.pool.map(lambda piece: self._embed_piece(piece, schema), pieces)

    def _pieces(self, batches: Iterable[Batch], schema: Schema, budget: int) -> Iterator[Batch]:
        for batch in batches:
            table = cast_table(batch.table, schema, schema)
            if batch.types or batch.rejects or batch.warnings:
                yield batch._replace(table=table[:0], weight=0)
            for start, stop in spans(row_sizes(table, self._sizes), budget):
                share = batch.weight * stop // len(table) - batch.weight * start // len(table)
                yield Batch(table[start:stop], share)

    def _embed_piece(self, piece: Batch, schema: Schema) -> Batch:
        table = piece.table
        columns = [
            pa.chunked_array(
                [self._embed(chunk, spec, name) for chunk in table[name].chunks], table[name].type
            )
            for name, spec in schema.spec.items()
        ]
        return piece._replace(table=pa.Table.from_arrays(columns, schema=schema.arrow))

    def _embed(self, array: pa.Array, spec: Spec, column: str) -> pa.Array:
        if not has_media(spec):
            return array
        if kind(spec) in MEDIA:
            return self._filled(array, column)
        if not is_struct(spec):
            return relist(array, self._embed(items_of(array), spec["feature"], column), array.type)
        children = [
            self._embed(child, child_spec, column)
            for child, child_spec in zip(array.flatten(), spec.values(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=null_mask(array))

    def _filled(self, array: pa.StructArray, column: str) -> pa.StructArray:
        if not (wanted := _paths_to_read(array)):
            return array
        held, paths = array.flatten()
        contents = (
            self._read(wanted[row], column) if row in wanted else held[row].as_py()
            for row in range(len(array))
        )
        expected = held.nbytes + sum(map(_size_of, wanted.values()))
        names = paths.to_pylist()
        for row, path in wanted.items():
            # The folders are the author's business. Stock `datasets` drops them too.
            names[row] = posixpath.basename(path.split("::")[0].replace("\\", "/")).split("?")[0]
        children = [_binary_array(contents, expected), pa.array(names, pa.string())]
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=null_mask(array))

    def _sizes(self, array: pa.StructArray) -> Integers | None:
        if array.type != _MEDIA_TYPE or not (wanted := _paths_to_read(array)):
            return None
        sizes = np.zeros(len(array), np.int64)
        sizes[list(wanted)] = list(map(_size_of, wanted.values()))
        return sizes

    def _read(self, path: str, column: str) -> bytes:
        try:
            return self._contents(path)
        except Exception as error:
            raise HfxError(
                f"Column {column!r} names the media file {without_credentials(path)}, which "
                "cannot be read. Put it back, or remove the rows that name it. "
                f"({scrub(error, {'token': self._token(path)})})"
            ) from None

    def _contents(self, path: str) -> bytes:
        if re.match(r"(https?|hf|s3|gs)://", path.split("::")[-1]):
            return compat.read_url(path, self._token(path))
        # Rows from elsewhere must not be able to pull this machine's files into an export.
        if self.folder is None or isinstance(self.folder, OnDisk):
            if "://" in path:
                return compat.read_url(path, None)
            if self.folder is None or os.path.exists(path):
                with open(path, "rb", buffering=0) as file:
                    return file.read()
        if os.path.isabs(path) or (data := self.folder.read(posixpath.normpath(path))) is None:
            raise FileNotFoundError(f"it is not in {self.folder}")
        return data

    def _token(self, path: str) -> str | bool | None:
        match = re.search(r"/datasets/([^/]+/[^/@]+)", path)
        return self.tokens.get(match[1]) if match else None


def _paths_to_read(array: pa.StructArray) -> dict[int, str]:
    contents, paths = array.flatten()
    if not contents.null_count:
        return {}
    rows = np.flatnonzero(np.asarray(contents.is_null()) & np.asarray(paths.is_valid()))
    return dict(zip(rows.tolist(), paths.take(rows).to_pylist(), strict=True))


def _size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except (OSError, ValueError):
        return _ASSUMED_REMOTE_SIZE


def _binary_array(contents: Iterable[bytes | None], expected: int) -> pa.Array:
    """Copies each value once, as it comes. `pa.array` would hold all, and copy them twice."""
    data = pa.allocate_buffer(expected, resizable=True)
    offsets, valid = [0], []
    for content in contents:
        start, stop = offsets[-1], offsets[-1] + len(content or b"")
        if stop > data.size:
            data.resize(stop + stop // 2)
        if content:
            memoryview(data).cast("B")[start:stop] = content
        offsets.append(stop)
        valid.append(content is not None)
    bits, ends = pa.array(valid, pa.bool_()), pa.array(offsets, pa.int32())
    return pa.Array.from_buffers(
        pa.binary(), len(valid), [bits.buffers()[1], ends.buffers()[1], data]
    )
