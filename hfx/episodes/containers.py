"""The single files that hold arrays, each as a tree: HDF5, NumPy's `.npz` and safetensors."""

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from hfx.common.errors import HfxError, require
from hfx.episodes.tree import Array, FlatTree, Leaf, Tree, dtype_name
from hfx.stores.base import File

try:
    from isal import isal_zlib as zlib
except ImportError:  # It has no wheel for this processor.
    import zlib  # type: ignore[no-redef]

_CHUNK_CACHE = 32 << 20
_SMALLEST_FRAME = 4096
_CHUNK_ERRORS: Any = OSError, RuntimeError, ValueError, zlib.error
_TENSOR_DTYPES = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"I{8 * size}": f"<i{size}" for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": f"<u{size}" for size in (1, 2, 4, 8)},
}
_LONGEST_HEADER = 100_000_000  # The limit that safetensors sets.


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
        is_array = isinstance(node, self._h5py.Dataset)
        if is_array and (names := self._h5py.check_enum_dtype(node.dtype)):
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


class _Packed(NamedTuple):
    """An array whose values lie one after the other in a stream."""

    stream: IO[bytes]
    start: int
    leaf: Leaf
    dtype: np.dtype[Any]
    by_column: bool = False

    def values(self, first: int, count: int) -> Array:
        self.stream.seek(self.start + first * self.dtype.itemsize)
        return np.frombuffer(self.stream.read(count * self.dtype.itemsize), self.dtype, count)


class _PackedTree(FlatTree):
    """Packed arrays, grouped by the slashes in their names."""

    def __init__(self, arrays: dict[str, _Packed], about: dict[str, Any], sequential: bool) -> None:
        super().__init__(list(arrays))
        self._arrays, self._about, self.sequential = arrays, about, sequential
        self._whole: dict[str, Array] = {}

    def leaf(self, path: str) -> Leaf | None:
        return self._arrays[path].leaf if path in self._arrays else None

    def read(self, path: str, rows: slice | None = None) -> Array:
        array = self._arrays[path]
        shape = array.leaf.shape
        if rows is None:
            flat = array.values(0, math.prod(shape))
            return flat.reshape(shape, order="F" if array.by_column else "C")
        if array.by_column:  # Its rows lie scattered through the whole array.
            if path not in self._whole:
                self._whole[path] = self.read(path)
            return self._whole[path][rows]
        width, count = math.prod(shape[1:]), rows.stop - rows.start
        return array.values(rows.start * width, count * width).reshape(count, *shape[1:])

    def attributes(self, path: str) -> dict[str, Any]:
        return {} if path else dict(self._about)


@contextmanager
def open_npz(file: File) -> Iterator[Tree]:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        if others := [name for name in names if not name.endswith(".npy")]:
            raise HfxError(f"{file} holds {others[0]!r}, which is not an array.")
        arrays = {name.removesuffix(".npy"): _npy(archive.open(name)) for name in names}
        yield _PackedTree(arrays, {}, sequential=True)


def _npy(stream: IO[bytes]) -> _Packed:
    is_first = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(stream)
    leaf = Leaf(shape, "pickled objects" if dtype.hasobject else dtype_name(dtype))
    return _Packed(stream, stream.tell(), leaf, dtype, by_column)


@contextmanager
def open_safetensors(file: File) -> Iterator[Tree]:
    library = require("safetensors", "safetensors")
    with file.open() as stream:
        if file.local_path:  # The library checks the header, but only of a file that it can map.
            library.safe_open(file.local_path, "numpy")
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, _LONGEST_HEADER)))
        about, start = header.pop("__metadata__", None) or {}, 8 + length
        ends = [entry["data_offsets"][1] for entry in header.values()]
        if start + max(ends, default=0) != file.info.size:
            raise ValueError("its size is not the one that its header gives")
        arrays = {name: _tensor(stream, start, entry) for name, entry in header.items()}
        yield _PackedTree(arrays, about, sequential=False)


def _tensor(stream: IO[bytes], start: int, entry: dict[str, Any]) -> _Packed:
    shape, (first, end) = tuple(entry["shape"]), entry["data_offsets"]
    if entry["dtype"] not in _TENSOR_DTYPES:  # It is left out, or refused by this name.
        name = "bfloat16" if entry["dtype"] == "BF16" else entry["dtype"]
        return _Packed(stream, start + first, Leaf(shape, name), np.dtype("V"))
    dtype = np.dtype(_TENSOR_DTYPES[entry["dtype"]])
    if end - first != math.prod(shape) * dtype.itemsize:
        raise ValueError("a tensor's size does not fit its shape")
    return _Packed(stream, start + first, Leaf(shape, dtype.name), dtype)
