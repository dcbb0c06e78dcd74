"""The single files that hold arrays, each as a tree: HDF5, NumPy's `.npz` and safetensors."""

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, BinaryIO, NamedTuple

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
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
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
        return entry and Leaf(
            tuple(entry["shape"]), _TENSOR_DTYPES.get(entry["dtype"], entry["dtype"])
        )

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
