"""What the layouts need to know of a container."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from hfx.common.errors import HfxError

Array = npt.NDArray[Any]


class Leaf(NamedTuple):
    """The shape and type of an array."""

    shape: tuple[int, ...]
    # A numpy name such as "float32"; or "string", "binary", "jpeg"; or one that is refused.
    dtype: str
    # Whether each element is a vector of `dtype`, of any length.
    ragged: bool = False
    # About the bytes of an element, where they vary.
    usual_size: int = 4096
    # Whether it only tells how other arrays are stored, and so is never row data.
    is_aside: bool = False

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


class TreeView(Tree):
    """Shows some arrays of another tree as something else."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self.sequential = tree, tree.sequential

    def children(self, path: str) -> list[str]:
        return self._tree.children(path)

    def attributes(self, path: str) -> dict[str, Any]:
        return self._tree.attributes(path)


def objects(items: list[bytes]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def dtype_name(dtype: np.dtype[Any]) -> str:
    return {"U": "string", "T": "string", "S": "binary"}.get(dtype.kind) or (
        dtype.name if dtype.kind in "biufcmM" else str(dtype)
    )
