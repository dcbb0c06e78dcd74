"""Put the bytes of media that is given by path into the rows."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from urllib.parse import unquote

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
from hfx.sources.zip import archives_of, outermost, path_of
from hfx.stores import is_url
from hfx.stores.base import File, Store
from hfx.stores.requests import scrub, without_credentials

_MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_LEAST_REMOTE_SIZE = 1 << 20
# The size of a remote file is unknown. So large a one lets a row's size count those files too.
_REMOTE = 1 << 40
_ROWS_AT_ONCE = 1 << 16
_MEDIA_BUILDERS = re.compile(".*folder|fast[aq]|genbank|pdb|mmcif")
_MEDIA_SUFFIXES = (
    *(each for each, name in compat.BUILDER_BY_SUFFIX.items() if _MEDIA_BUILDERS.fullmatch(name)),
    *(".obj", ".off", ".pcm", ".svg"),
)
_URL = re.compile(r"(https?|hf|s3|gs)://")
# The members of archives that `datasets` puts ahead of a path, as in `zip://a.png::all.zip`.
_MEMBERS = re.compile(r"((zip|tar|gzip)://((?!::).)*::)*")
_CACHED_REPOSITORY = re.compile(r"((.*[/\\])\w+--[^/\\]+[/\\])snapshots[/\\]")


@dataclass(frozen=True)
class MediaFiles:
    """Finds the files that rows name: beside them, in their source, or in the current folder."""

    # The source's folder, and the folder within it that the rows came from.
    folder: Store | None = None
    tokens: Mapping[str, str | bool | None] = field(default_factory=dict, repr=False)
    subfolder: str = ""
    # Whether the rows may be a stranger's. They name only what lies in `folder` or `media_root`.
    is_confined: bool = False
    media_root: Store | None = None
    # The zip files in `folder` that paths may lead into, by their URL.
    archives: Mapping[str, Store] = field(default_factory=dict, repr=False)

    @classmethod
    def beside(cls, file: File) -> "MediaFiles":
        """For the rows of a file that `convert` reads."""
        subfolder = posixpath.dirname(path_of(file))
        return cls(outermost(file).folder, {}, subfolder, True, archives=archives_of([file]))

    def embedded(
        self, batches: Iterable[Batch], schema: Schema, context: ReadContext
    ) -> Iterator[Batch]:
        """The same rows with their media inside, about `context.batch_bytes` at a time."""
        if not schema.has_media:
            return iter(batches)
        return replace(self, media_root=context.media_root)._embedded(batches, schema, context)

    def _embedded(
        self, batches: Iterable[Batch], schema: Schema, context: ReadContext
    ) -> Iterator[Batch]:
        budget, largest = context.batch_bytes, 0

        def pieces(batch: Batch) -> Iterator[Batch]:
            table, start = batch.table, 0
            if context.columns:  # The media of the others is not even looked for.
                table = table.select([n for n in table.column_names if n in context.columns])
            table = cast_table(table, schema, schema)
            if batch.types or batch.rejects or batch.content:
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
            data = self._contents(path)
            if data is not None and not _is_text(data, path):
                return data
            problem = f"lies outside {self.folder}. Remote rows never name files of this machine."
            if data is not None:
                problem = (
                    "is text, and may be a secret that a stranger's rows ask for. If it is media, "
                    "give it the suffix of its format."
                )
            elif self._is_local or _URL.match(_MEMBERS.sub("", path, count=1)):
                problem = (
                    f"lies outside {self.folder}. If you trust these rows, name the folder or URL "
                    "that it is under with media_root= (--media-root)."
                )
        except Exception as error:
            reason = scrub(error, {"token": self._token(path)})
            problem = f"cannot be read. Put it back, or remove the rows that name it. ({reason})"
        file = without_credentials(path)
        raise HfxError(f"Column {column!r} names the media file {file}, which {problem}")

    def _contents(self, path: str) -> bytes | None:
        """None if the rows may not name that file."""
        if self._is_local and not self.is_confined and "://" in path.removeprefix("file://"):
            return compat.read_url(path, self._token(path))
        places = self._places(file := _MEMBERS.sub("", path, count=1))
        for place in filter(self._is_allowed, places):
            with suppress(FileNotFoundError, NotADirectoryError):
                return self._bytes_at(place, members=path.removesuffix(file))
        refused = [place for place in places if not self._is_allowed(place)]
        if refused == places or any(map(os.path.exists, refused)):
            return None
        raise FileNotFoundError(f"there is no {without_credentials(places[0])}")

    def _places(self, path: str) -> list[str]:
        """The local paths and URLs that it may mean, the nearest first."""
        path = path.removeprefix("file://")
        if os.path.isabs(path) or is_url(path):
            return [path]
        names = [(self.folder, posixpath.join(self.subfolder, path))] if self.subfolder else []
        names += [(self.folder, path), (self.media_root, path)]
        places = [store.locate(posixpath.normpath(name)) for store, name in names if store]
        return [*places, path] if self._is_local else places

    def _is_allowed(self, place: str) -> bool:
        if self._member_at(place):
            return True
        if not is_url(place):
            is_inside = not self.is_confined or os.path.realpath(place).startswith(self._roots)
            return self._is_local and is_inside
        if "::" in place or ".." in re.split(r"[/\\]", unquote(place)):  # These lead anywhere.
            return False
        return place.startswith(self._roots) or bool(not self.is_confined and _URL.match(place))

    def _bytes_at(self, place: str, members: str) -> bytes:
        if member := self._member_at(place):
            return member.folder.read(member.name) or b""
        if not (members or is_url(place)):
            with open(place, "rb", buffering=0) as file:
                return file.read()
        for store in () if members else filter(None, [self.folder, self.media_root]):
            name = place.removeprefix(f"{store.url.rstrip('/')}/")
            if name != place and not (name.startswith("/") or "?" in name):  # It has the keys.
                if (data := store.read(name)) is None:
                    raise FileNotFoundError(place)
                return data
        return compat.read_url(members + place, self._token(place))

    def _size_of(self, path: str) -> int:
        # Most paths of a dataset in memory are the file itself, and each is asked about thrice.
        is_plain = self.folder is None and self.media_root is None and "://" not in path
        for place in [path] if is_plain else self._places(path):
            if member := self._member_at(place):
                return member.info.size
            with suppress(OSError, ValueError):
                if self._is_local:
                    return os.stat(place).st_size
        return _REMOTE

    def _member_at(self, place: str) -> File | None:
        for match in re.finditer(r"(?i)\.zip[/\\]", place) if self.archives else ():
            store, name = self.archives.get(place[: match.end() - 1]), place[match.end() :]
            if store and (info := store.info(name := name.replace("\\", "/"))):
                return File(store, name, info)
        return None

    @cached_property
    def _is_local(self) -> bool:
        return self.folder is None or self.folder.is_local

    @cached_property
    def _roots(self) -> tuple[str, ...]:
        """What the real paths and the URLs of confined media begin with."""
        stores = [store for store in (self.folder, self.media_root) if store]
        urls = [f"{store.url.rstrip('/')}/" for store in stores if not store.is_local]
        paths = [os.path.realpath(store.url) for store in stores if store.is_local]
        # In the Hub's cache, the files of a repository are links to its blobs, or to shared ones.
        for cached in filter(None, list(map(_CACHED_REPOSITORY.match, paths))):
            paths += [f"{folder}blobs" for folder in cached.groups()]
        return (*urls, *(os.path.join(path, "") for path in paths))

    def _token(self, path: str) -> str | bool | None:
        match = re.search(r"/datasets/([^/]+/[^/@]+)", path)
        return self.tokens.get(match[1]) if match else None


def _is_text(data: bytes, path: str) -> bool:
    """Keys and settings are text. So are a few formats of media, which their suffix tells."""
    if not data or ("::" not in path and path.lower().endswith(_MEDIA_SUFFIXES)):
        return False
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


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
