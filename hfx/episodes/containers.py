"""Containers of arrays as trees of groups, and the trees of HDF5, `.npz` and safetensors."""

import json
import math
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt
from numpy.lib import format as npy

from hfx.common.errors import HfxError, require
from hfx.stores.base import File

try:
    from isal import isal_zlib as zlib
except ImportError:  # It has no wheel for this processor.
    import zlib  # type: ignore[no-redef]

# ALOHA's array of the sizes of its padded frames, by camera and step.
FRAME_SIZES = "compress_len"
_PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n")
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

Array = npt.NDArray[Any]
Opener = Callable[[], AbstractContextManager["Tree"]]


class Leaf(NamedTuple):
    """The shape and type of an array."""

    shape: tuple[int, ...]
    # A numpy name such as "float32"; or "string", "binary", "jpeg"; or one that is refused.
    dtype: str
    # Whether each element is a vector of `dtype`, of any length.
    ragged: bool = False
    # About the bytes of an element, where they vary.
    usual_size: int = 4096

    @property
    def varies(self) -> bool:
        return self.ragged or self.dtype == "jpeg"

    @property
    def weight(self) -> int:
        """Its bytes, or a guess where they vary."""
        bits = re.search(r"\d+", self.dtype)
        width = int(bits[0]) // 8 if bits else 1 if self.dtype == "bool" else 8
        return math.prod(self.shape) * (self.usual_size if self.varies else width)


class Tree(ABC):
    """Groups and arrays, by paths with slashes. The root is ""."""

    # Whether reading far into an array costs as much as reading all before it.
    sequential = False

    @abstractmethod
    def children(self, path: str) -> list[str]:
        """The names in a group."""

    @abstractmethod
    def leaf(self, path: str) -> Leaf | None:
        """None for a group."""

    @abstractmethod
    def read(self, path: str, rows: slice | None = None) -> Array: ...

    def attributes(self, path: str) -> dict[str, Any]:
        return {}

    def walk(self, path: str = "") -> Iterator[tuple[str, Leaf | None]]:
        if path.count("/") > 64:
            raise HfxError(f"The groups around {path[:80]!r} link to each other without end.")
        yield path, (leaf := self.leaf(path) if path else None)
        for name in () if leaf else self.children(path):
            yield from self.walk(join(path, name))


class FlatTree(Tree):
    """A container that lists all its paths at once."""

    def __init__(self, paths: list[str]) -> None:
        self._groups: dict[str, dict[str, None]] = {"": {}}
        for path in paths:
            while path:
                parent, _, name = path.rpartition("/")
                self._groups.setdefault(parent, {})[name] = None
                path = parent

    def children(self, path: str) -> list[str]:
        return list(self._groups.get(path, ()))

    def walk(self, path: str = "") -> Iterator[tuple[str, Leaf | None]]:
        for found, leaf in super().walk(path):
            if leaf and found in self._groups:
                raise HfxError(f"{found!r} is both an array and the prefix of others. Rename it.")
            yield found, leaf


class WithFrames(Tree):
    """Shows the arrays of another tree whose rows are encoded pictures as frames."""

    def __init__(self, tree: Tree, is_expected: Callable[[str], bool]) -> None:
        self._tree, self._is_expected, self.sequential = tree, is_expected, tree.sequential
        self._frame_size = cache(self._first_frame_size)
        self._is_padded = FRAME_SIZES in tree.children("")

    def children(self, path: str) -> list[str]:
        return self._tree.children(path)

    def attributes(self, path: str) -> dict[str, Any]:
        return self._tree.attributes(path)

    def leaf(self, path: str) -> Leaf | None:
        leaf = self._tree.leaf(path)
        if leaf and (size := self._frame_size(path)):
            return Leaf(leaf.shape[:1], "jpeg", usual_size=size)
        return leaf

    def read(self, path: str, rows: slice | None = None) -> Array:
        array = self._tree.read(path, rows)
        if not self._frame_size(path):
            return array
        frames = np.empty(len(array), object)
        frames[:] = [frame.tobytes() for frame in array]
        if self._is_padded and array.ndim == 2:
            sizes = self._tree.read(FRAME_SIZES)[:, rows or slice(None)].T
            frames[:] = list(map(_unpadded, frames, sizes))
        return frames

    def _first_frame_size(self, path: str) -> int:
        """Zero for an array that holds no frames."""
        leaf = self._tree.leaf(path) if self._is_expected(path) else None
        if not (leaf and leaf.dtype == "uint8" and len(leaf.shape) + leaf.ragged == 2):
            return 0
        first = self._tree.read(path, slice(0, 1))[0].tobytes() if leaf.shape[0] else b""
        return len(first) if first.startswith(_PICTURE_SIGNATURES) else 0


def _unpadded(frame: bytes, sizes: Array) -> bytes:
    """The file does not say which size is this camera's. It is the least that cuts only zeros."""
    used = len(frame.rstrip(b"\0"))
    return frame[: int(min(sizes[np.asarray(sizes >= used)], default=used))]


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def dtype_name(dtype: np.dtype[Any]) -> str:
    return {"U": "string", "T": "string", "S": "binary"}.get(dtype.kind) or (
        dtype.name if dtype.kind in "biufcmM" else str(dtype)
    )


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
