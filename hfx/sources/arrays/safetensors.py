"""safetensors files. The library opens only local paths, so remote rows are read by range."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from hfx.common.errors import require
from hfx.sources.arrays.tree import Array, FlatTree, Leaf, Tree
from hfx.stores.base import File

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
