"""Flat archives of arrays, NumPy's `.npz` and safetensors, read by range."""

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hfx.common.errors import HfxError, require
from hfx.episodes.tree import Array, FlatTree, Leaf, Tree, dtype_name
from hfx.stores.base import File


@contextmanager
def open_npz(file: File) -> Iterator[Tree]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        if others := [name for name in names if not name.endswith(".npy")]:
            raise HfxError(f"{file} holds {others[0]!r}, which is not an array.")
        yield _NpzTree({name.removesuffix(".npy"): _member(archive.open(name)) for name in names})


class _Member(NamedTuple):
    """One array of an archive, and where its values start."""

    stream: IO[bytes]
    start: int
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype[Any]


def _member(stream: IO[bytes]) -> _Member:
    is_first = npy.read_magic(stream) == (1, 0)
    header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
    return _Member(stream, stream.tell(), *header)


class _NpzTree(FlatTree):
    """The arrays of an archive."""

    sequential = True

    def __init__(self, members: dict[str, _Member]) -> None:
        super().__init__(list(members))
        self._members = members
        self._whole: dict[str, Array] = {}

    def leaf(self, path: str) -> Leaf | None:
        if (member := self._members.get(path)) is None:
            return None
        pickled = member.dtype.hasobject
        return Leaf(member.shape, "pickled objects" if pickled else dtype_name(member.dtype))

    def read(self, path: str, rows: slice | None = None) -> Array:
        member = self._members[path]
        if rows is None:
            flat = self._values(member, 0, math.prod(member.shape))
            return flat.reshape(member.shape, order="F" if member.by_column else "C")
        if member.by_column:  # Its rows lie scattered through the whole array.
            if path not in self._whole:
                self._whole[path] = self.read(path)
            return self._whole[path][rows]
        width, count = math.prod(member.shape[1:]), rows.stop - rows.start
        return self._values(member, rows.start * width, count * width).reshape(
            count, *member.shape[1:]
        )

    def _values(self, member: _Member, first: int, count: int) -> Array:
        member.stream.seek(member.start + first * member.dtype.itemsize)
        return np.frombuffer(member.stream.read(count * member.dtype.itemsize), member.dtype, count)


_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LONGEST_HEADER = 100_000_000  # The format's own limit.


@contextmanager
def open_safetensors(file: File) -> Iterator[Tree]:
    library = require("safetensors", "safetensors")
    with file.open() as stream:
        path = file.local_path
        yield _SafetensorsTree(stream, file.info.size, path and library.safe_open(path, "numpy"))


class _SafetensorsTree(FlatTree):
    """Tensors, grouped by the slashes in their names."""

    def __init__(self, stream: BinaryIO, size: int, local: Any) -> None:
        self._stream, self._local = stream, local
        length = int.from_bytes(stream.read(8), "little")
        self._header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
        self._start = 8 + length
        self._metadata = self._header.pop("__metadata__", None) or {}
        ends = [entry["data_offsets"][1] for entry in self._header.values()]
        if self._start + max(ends, default=0) != size:
            raise ValueError("its size is not the one that its header gives")
        super().__init__(list(self._header))

    def leaf(self, path: str) -> Leaf | None:
        entry = self._header.get(path)
        return entry and Leaf(tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"]))

    def read(self, path: str, rows: slice | None = None) -> Array:
        leaf = self.leaf(path)
        assert leaf
        shape = leaf.shape if rows is None else (rows.stop - rows.start, *leaf.shape[1:])
        if self._local and math.prod(shape):
            found = (
                self._local.get_tensor(path) if rows is None else self._local.get_slice(path)[rows]
            )
            return np.asarray(found)
        dtype = np.dtype(leaf.dtype).newbyteorder("<")
        skipped = rows.start * math.prod(shape[1:]) * dtype.itemsize if rows else 0
        self._stream.seek(self._start + self._header[path]["data_offsets"][0] + skipped)
        return np.frombuffer(self._stream.read(math.prod(shape) * dtype.itemsize), dtype).reshape(
            shape
        )

    def attributes(self, path: str) -> dict[str, Any]:
        return {} if path else dict(self._metadata)
