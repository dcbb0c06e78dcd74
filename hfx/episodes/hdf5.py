"""HDF5 files, through h5py."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from hfx.common.errors import require
from hfx.episodes.tree import Array, Leaf, Tree, dtype_name
from hfx.stores.base import File

try:
    from isal import isal_zlib as zlib
except ImportError:  # It has no wheel for this processor.
    import zlib  # type: ignore[no-redef]

_CHUNK_CACHE = 32 << 20
_SMALLEST_FRAME = 4096
_CHUNK_ERRORS: Any = OSError, RuntimeError, ValueError, zlib.error


@contextmanager
def open_hdf5(file: File) -> Iterator[Tree]:
    h5py = require("h5py", "hdf5")
    with ExitStack() as stack:
        where = file.local_path or stack.enter_context(file.open())
        root = stack.enter_context(h5py.File(where, "r", rdcc_nbytes=_CHUNK_CACHE))
        yield _Hdf5Tree(h5py, root)


class _Hdf5Tree(Tree):
    """An open HDF5 file."""

    def __init__(self, h5py: Any, root: Any) -> None:
        self._h5py, self._root = h5py, root
        self._sliced: dict[str, Any] = {}

    def children(self, path: str) -> list[str]:
        node = self._root[path or "/"]
        return list(node) if isinstance(node, self._h5py.Group) else []

    def leaf(self, path: str) -> Leaf | None:
        node = self._root[path]
        if not isinstance(node, self._h5py.Dataset):
            return None
        shape = (0,) if node.shape is None else node.shape
        if text := self._h5py.check_string_dtype(node.dtype):
            return Leaf(shape, "string" if text.encoding == "utf-8" else "binary")
        if item := self._h5py.check_vlen_dtype(node.dtype):
            return Leaf(shape, dtype_name(np.dtype(item)), ragged=True)
        return Leaf(shape + node.dtype.shape, dtype_name(node.dtype.base))

    def read(self, path: str, rows: slice | None = None) -> Array:
        node = self._sliced.get(path) or self._root[path]
        if node.shape is None:
            return np.empty(0, node.dtype)
        if rows is not None:  # An open dataset keeps its chunk cache.
            self._sliced = {**dict(list(self._sliced.items())[-64:]), path: node}
        if (frames := _inflated(node, rows)) is not None:
            return frames
        if (text := self._h5py.check_string_dtype(node.dtype)) and text.encoding == "utf-8":
            node = node.asstr()
        found = node[() if rows is None else rows]
        return np.asarray(found, object if isinstance(found, str | bytes) else None)

    def attributes(self, path: str) -> dict[str, Any]:
        node = self._root[path or "/"]
        found = {
            name: None if isinstance(given, self._h5py.Empty) else given
            for name, given in node.attrs.items()
        }
        if isinstance(node, self._h5py.Dataset) and (
            names := self._h5py.check_enum_dtype(node.dtype)
        ):
            found.setdefault("enum", {name: int(number) for name, number in names.items()})
        return found


def _inflated(node: Any, rows: slice | None) -> Array | None:
    """Frames that are gzipped one by one. h5py is slower at it, and holds one lock meanwhile."""
    shape = node.shape[1:]
    if node.dtype != np.uint8 or math.prod(shape) < _SMALLEST_FRAME or node.chunks != (1, *shape):
        return None
    if node.compression != "gzip" or node.id.get_create_plist().get_nfilters() != 1:
        return None
    steps = range(node.shape[0])[rows or slice(None)]
    frames = np.empty((len(steps), *shape), np.uint8)
    try:
        for frame, step in zip(frames, steps, strict=True):
            is_raw, chunk = node.id.read_direct_chunk((step, *[0] * len(shape)))
            data = chunk if is_raw else zlib.decompress(chunk, bufsize=frame.size)
            frame.data.cast("B")[:] = data
    except _CHUNK_ERRORS:
        return None  # A frame that was never written, or a damaged one. h5py knows which.
    return frames
