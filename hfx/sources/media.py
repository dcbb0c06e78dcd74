"""Put the bytes of media that is given by path into the rows."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.batches import row_sizes, spans
from hfx.data.cast import cast_table
from hfx.data.reshape import Integers, items_of, null_mask, relist
from hfx.data.schema import Schema
from hfx.data.spec import MEDIA, Spec, has_media, is_struct, kind
from hfx.sources.base import Batch, ReadContext
from hfx.stores.base import File, Store
from hfx.stores.requests import scrub, without_credentials

_MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_LEAST_REMOTE_SIZE = 1 << 20
# The size of a remote file is unknown. So large a one lets a row's size count those files too.
_REMOTE = 1 << 40
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class MediaFiles:
    """Finds the files that rows name: beside them, in their source, or in the current folder."""

    # The source's folder, and the folder within it that the rows came from.
    folder: Store | None = None
    tokens: Mapping[str, str | bool | None] = field(default_factory=dict, repr=False)
    subfolder: str = ""

    @classmethod
    def beside(cls, file: File) -> "MediaFiles":
        return cls(file.folder, subfolder=posixpath.dirname(file.name))

    def embedded(
        self, batches: Iterable[Batch], schema: Schema, context: ReadContext
    ) -> Iterator[Batch]:
        """The same rows with their media inside, about `context.batch_bytes` at a time."""
        return self._embedded(batches, schema, context) if schema.has_media else iter(batches)

    def _embedded(
        self, batches: Iterable[Batch], schema: Schema, context: ReadContext
    ) -> Iterator[Batch]:
        budget, largest = context.batch_bytes, 0

        def pieces(batch: Batch) -> Iterator[Batch]:
            table, start = cast_table(batch.table, schema, schema), 0
            if batch.types or batch.rejects or batch.warnings:
                yield batch._replace(table=table[:0], weight=0)
            remote, known = np.divmod(row_sizes(table, self._sizes), _REMOTE)
            while start < len(table):
                ahead = slice(start, start + _ROWS_AT_ONCE)
                # A remote file counts as the largest row so far; before the first, as a batch.
                assumed = max(largest, _LEAST_REMOTE_SIZE) if largest else budget
                stop = start + next(spans(known[ahead] + assumed * remote[ahead], budget))[1]
                share = batch.weight * stop // len(table) - batch.weight * start // len(table)
                yield Batch(table[start:stop], share)
                start = stop

        unread = chain.from_iterable(map(pieces, batches))
        for piece in context.pool.map(lambda each: self._embed_piece(each, schema), unread):
            largest = int(row_sizes(piece.table).max(initial=largest))
            yield piece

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
        expected = held.nbytes + sum(self._size_of(path) % _REMOTE for path in wanted.values())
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
        sizes[list(wanted)] = list(map(self._size_of, wanted.values()))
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
        if self._is_local:
            if "://" in path:
                return compat.read_url(path, None)
            with open(self._local(path), "rb", buffering=0) as file:
                return file.read()
        assert self.folder
        # Rows from elsewhere must not be able to pull this machine's files into an export.
        for name in () if os.path.isabs(path) else self._names(path):
            if (data := self.folder.read(posixpath.normpath(name))) is not None:
                return data
        raise FileNotFoundError(f"it is not in {self.folder}")

    @cached_property
    def _is_local(self) -> bool:
        return self.folder is None or self.folder.is_local

    def _names(self, path: str) -> Iterable[str]:
        return dict.fromkeys([posixpath.join(self.subfolder, path), path])

    def _local(self, path: str) -> str:
        if self.folder is None:
            return path
        places = [*map(self.folder.locate, self._names(path)), path]
        return next(filter(os.path.exists, places), places[0])

    def _size_of(self, path: str) -> int:
        if self._is_local:
            with suppress(OSError, ValueError):
                return os.stat(self._local(path)).st_size
        return _REMOTE

    def _token(self, path: str) -> str | bool | None:
        match = re.search(r"/datasets/([^/]+/[^/@]+)", path)
        return self.tokens.get(match[1]) if match else None


def _paths_to_read(array: pa.StructArray) -> dict[int, str]:
    contents, paths = array.flatten()
    if not contents.null_count:
        return {}
    rows = np.flatnonzero(np.asarray(contents.is_null()) & np.asarray(paths.is_valid()))
    return dict(zip(rows.tolist(), paths.take(rows).to_pylist(), strict=True))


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
