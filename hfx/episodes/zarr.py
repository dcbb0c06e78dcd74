"""Zarr stores of version 2 or 3, as a folder or a zip file."""

import json
import math
import posixpath
import zipfile
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from hfx.common.errors import HfxError, require
from hfx.episodes.containers import Array, FlatTree, Leaf, Tree, dtype_name, join
from hfx.stores.base import File, Store

NODE_FILES = ("zarr.json", ".zgroup", ".zarray")
_NOT_CHUNKS = (*NODE_FILES, ".zattrs")
_TEXT_CODECS = {"vlen-utf8": "string", "vlen-bytes": "binary"}

_INDEX_ENTRY = 16  # The bytes that a shard's index has for each chunk.
_SHARDS_HELD = 2

Read = Callable[[str], bytes | None]


@dataclass(frozen=True)
class _Shard:
    """A file of many chunks, from which zarr slices its index and the chunks that it needs."""

    size: int
    read: Callable[[int, int], bytes]
    wrap: Callable[[bytes], Any] = bytes

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> Any:
        start, stop, _ = part.indices(self.size)
        return self.wrap(self.read(start, stop) if start < stop else b"")


@contextmanager
def open_zarr_folder(folder: Store, node_files: list[str]) -> Iterator[Tree]:
    def shard(key: str) -> _Shard | None:
        info = folder.info(key)
        return info and _Shard(info.size, partial(folder.read_range, key))

    yield _ZarrTree(folder.read, shard, node_files)


@contextmanager
def open_zarr_zip(file: File) -> Iterator[Tree]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = set(archive.namelist())
        nodes = [name for name in names if posixpath.basename(name) in NODE_FILES]
        if not nodes:
            raise HfxError(f"{file} is a zip file without a Zarr store in it. Unpack it.")
        root = posixpath.dirname(min(nodes, key=lambda name: name.count("/")))

        def read(key: str) -> bytes | None:
            return archive.read(join(root, key)) if join(root, key) in names else None

        def shard(key: str) -> _Shard | None:
            """A zip file is slow to seek in, so a shard is held whole."""
            data = read(key)
            return None if data is None else _Shard(len(data), lambda start, stop: data[start:stop])

        if not all(name.startswith(join(root, "")) for name in nodes):
            raise HfxError(f"{file} holds several Zarr stores. Unpack it.")
        yield _ZarrTree(read, shard, [name.removeprefix(join(root, "")) for name in nodes])


class _ZarrTree(FlatTree):
    """A Zarr store, whose files are read through hfx's own stores."""

    def __init__(
        self, read: Read, shard: Callable[[str], _Shard | None], node_files: list[str]
    ) -> None:
        self._zarr = require("zarr", "zarr")
        self._is_zarr3 = int(self._zarr.__version__.partition(".")[0]) >= 3
        self._read, self._shard = read, shard
        self._node_files = set(node_files)
        # A store that is a single array shows it under a name.
        self._is_single = self._array_metadata("") is not None
        folders = sorted(map(posixpath.dirname, node_files))
        super().__init__(["array"] if self._is_single else folders)
        self._array = cache(self._open)
        self._held: dict[str, tuple[int, Array]] = {}

    def leaf(self, path: str) -> Leaf | None:
        if (meta := self._array_metadata(self._key(path))) is None:
            return None
        stages = [*(meta.get("filters") or []), meta.get("compressor") or {}]
        codecs = {codec.get("id") for codec in stages}
        if "pickle" in codecs:
            return Leaf(tuple(meta["shape"]), "pickled objects")
        codecs |= {codec.get("name") for codec in meta.get("codecs", [])}
        text = next((_TEXT_CODECS[name] for name in codecs if name in _TEXT_CODECS), None)
        return Leaf(tuple(meta["shape"]), text or dtype_name(self._array(path).dtype))

    def read(self, path: str, rows: slice | None = None) -> Array:
        array = self._array(path)
        if rows is None:
            return np.asarray(array[...])
        # Episodes are often shorter than a chunk, which would be inflated once for each.
        start, held = self._held.get(path, (0, np.empty(0)))
        if not (start <= rows.start and rows.stop <= start + len(held)) or not len(held):
            start, step = rows.start, _rows_at_once(array)
            held = np.asarray(array[start : min(-(-rows.stop // step) * step, array.shape[0])])
            self._held = {**dict(list(self._held.items())[-64:]), path: (start, held)}
        return held[rows.start - start : rows.stop - start]

    def attributes(self, path: str) -> dict[str, Any]:
        if self._is_single and not path:
            return {}
        key = self._key(path)
        if join(key, "zarr.json") in self._node_files:
            return dict(self._json(join(key, "zarr.json")).get("attributes") or {})
        return self._json(join(key, ".zattrs"))

    def _key(self, path: str) -> str:
        return "" if self._is_single else path

    def _array_metadata(self, key: str) -> dict[str, Any] | None:
        """None for a group."""
        if join(key, "zarr.json") in self._node_files:
            if not self._is_zarr3:
                raise HfxError(
                    "Version 3 of Zarr needs zarr 3, and that needs Python 3.11 or later."
                )
            meta = self._json(join(key, "zarr.json"))
            return meta if meta.get("node_type") == "array" else None
        name = join(key, ".zarray")
        return self._json(name) if name in self._node_files else None

    def _json(self, key: str) -> dict[str, Any]:
        return dict(json.loads(self._read(key) or b"{}"))

    def _open(self, path: str) -> Any:
        key = self._key(path)
        meta = self._array_metadata(key) or {}
        last = meta.get("compressor") or (meta.get("codecs") or [{}])[-1]
        read = partial(_whole_blosc, self._read) if "blosc" in last.values() else self._read
        if not self._is_zarr3:
            return self._zarr.open_array(_Keys(read, bytes), mode="r", path=key)
        wrap = self._zarr.core.buffer.default_buffer_prototype().buffer.from_bytes
        keys = _Keys(read, wrap)
        if last.get("name") == "sharding_indexed":
            shard = lru_cache(_SHARDS_HELD)(self._shard)
            keys = _Keys(
                lambda name: (read if posixpath.basename(name) in _NOT_CHUNKS else shard)(name),
                lambda data: replace(data, wrap=wrap) if isinstance(data, _Shard) else wrap(data),
            )
        store = self._zarr.storage.MemoryStore(keys, read_only=True)
        return self._zarr.open_array(store, mode="r", path=key)


def _rows_at_once(array: Any) -> int:
    """Whole chunks. Each read fetches a shard's index again, so it takes far more than that."""
    rows: int = array.chunks[0]
    if not getattr(array, "shards", None):
        return rows
    index_bytes = _INDEX_ENTRY * math.prod(array.shards) // math.prod(array.chunks)
    step_bytes: int = rows * array.nbytes // max(1, array.shape[0])
    return rows * max(1, 8 * int(index_bytes) // max(1, step_bytes))


def _whole_blosc(read: Read, key: str) -> bytes | None:
    """Blosc trusts the length in its header, and reads past the end of a cut chunk."""
    data = read(key)
    is_chunk = posixpath.basename(key) not in _NOT_CHUNKS
    if data is not None and is_chunk and len(data) < max(16, int.from_bytes(data[12:16], "little")):
        raise ValueError(f"the chunk {key} is not whole")
    return data


class _Keys(MutableMapping[str, Any]):
    """Shows a folder or archive as the mapping that both generations of zarr can read from."""

    def __init__(self, read: Callable[[str], Any], wrap: Callable[[Any], Any]) -> None:
        self._read, self._wrap = read, wrap

    def __getitem__(self, key: str) -> Any:
        if (data := self._read(key)) is None:
            raise KeyError(key)
        return self._wrap(data)

    def __setitem__(self, key: str, value: Any) -> None:
        raise PermissionError("A source is never changed.")

    def __delitem__(self, key: str) -> None:
        raise PermissionError("A source is never changed.")

    def __iter__(self) -> Iterator[str]:
        return iter(())  # Arrays are opened by path, so nothing is ever listed.

    def __len__(self) -> int:
        return 0
