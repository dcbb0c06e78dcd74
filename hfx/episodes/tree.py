"""A container of arrays as a tree of groups, which is all that the layouts know of it."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hfx.common.errors import HfxError

# ALOHA's array of the sizes of its padded frames, by camera and step.
FRAME_SIZES = "compress_len"
_PICTURE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n")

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
