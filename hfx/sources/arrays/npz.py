"""NumPy's `.npz` archives. `numpy.load` would read each array whole."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hfx.common.errors import HfxError
from hfx.sources.arrays.tree import Array, FlatTree, Leaf, Tree, dtype_name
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
