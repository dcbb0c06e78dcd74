"""Minari datasets. All three storages are shown as its HDF5 one, with JPEG frames marked."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hfx.common.text import natural_order
from hfx.data.reshape import is_list_type, list_lengths
from hfx.episodes.containers import Array, Leaf, Tree, WithFrames, dtype_name, join, open_hdf5
from hfx.stores.base import File

METADATA, MAIN_DATA = "metadata.json", "main_data.hdf5"
_PADDED = ("actions", "rewards", "terminations", "truncations")

Space = Mapping[str, Any]
Arrays = dict[str, tuple[Leaf, Array]]


def read_json(file: File) -> dict[str, Any]:
    return dict(json.loads(file.head()))


def box_spaces(metadata: Mapping[str, Any]) -> dict[str, tuple[tuple[int, ...], bool]]:
    """The shape of each leaf that has a space, and whether Minari takes it for an image."""
    found = {}

    def visit(space: Space, path: str) -> None:
        inner = space.get("subspaces")
        if isinstance(inner, list):
            inner = {f"_index_{index}": each for index, each in enumerate(inner)}
        for name, each in (inner or {}).items():
            visit(each, join(path, name))
        if space["type"] == "Box":
            shape = tuple(space["shape"])
            is_image = space["dtype"] == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32
            found[path] = shape, is_image
        elif space["type"] in ("MultiBinary", "MultiDiscrete"):
            size = space.get("n")
            found[path] = tuple(np.ravel(size).tolist() if size else np.shape(space["nvec"])), False

    for name, key in (("observations", "observation_space"), ("actions", "action_space")):
        if key in metadata:
            visit(json.loads(metadata[key]), name)
    return found


@contextmanager
def open_minari_hdf5(file: File, metadata: File | None) -> Iterator[Tree]:
    with open_hdf5(file) as tree:  # Early releases kept the spaces in the file's attributes.
        spaces = box_spaces(read_json(metadata) if metadata else tree.attributes(""))
        images = {path for path, (_, is_image) in spaces.items() if is_image}
        yield WithFrames(tree, lambda path: path.partition("/")[2] in images)


@contextmanager
def open_minari_tables(files: Sequence[File], metadata: File) -> Iterator[Tree]:
    yield _TablesTree(files, box_spaces(read_json(metadata)))


class _TablesTree(Tree):
    """A table of T+1 rows for each episode, whose last action and reward are padding."""

    def __init__(self, files: Sequence[File], spaces: Mapping[str, tuple[tuple[int, ...], bool]]):
        self._spaces = spaces
        self._files: dict[str, list[File]] = {}
        for file in sorted(files, key=lambda file: natural_order(file.name)):
            if match := re.search(rf"(?:^|/)(\d+)/(part-\d+\.\w+|{METADATA})$", file.name):
                self._files.setdefault(f"episode_{match[1]}", []).append(file)
        self._episode = lru_cache(1)(self._load)

    def children(self, path: str) -> list[str]:
        if not path:
            return list(self._files)
        prefix = f"{path}/"
        inside = [name.removeprefix(prefix) for name in self._of(path) if name.startswith(prefix)]
        return list(dict.fromkeys(name.partition("/")[0] for name in inside))

    def leaf(self, path: str) -> Leaf | None:
        found = self._of(path).get(path)
        return found[0] if found else None

    def read(self, path: str, rows: slice | None = None) -> Array:
        return self._of(path)[path][1][rows or ...]

    def attributes(self, path: str) -> dict[str, Any]:
        files = [file for file in self._files.get(path, ()) if file.name.endswith(METADATA)]
        return dict(_flattened(read_json(files[0]), "")) if files else {}

    def _of(self, path: str) -> Arrays:
        """The arrays of the episode that `path` lies in."""
        return self._episode(path.partition("/")[0])

    def _load(self, episode: str) -> Arrays:
        tables = []
        for file in self._files[episode]:
            if (suffix := posixpath.splitext(file.name)[1]) != ".json":
                with file.open() as stream:
                    reader = pq.ParquetFile if suffix == ".parquet" else pa.ipc.open_file
                    opened = reader(pa.BufferReader(stream.read()))
                tables.append(opened.read() if suffix == ".parquet" else opened.read_all())
        table = pa.concat_tables(tables)
        found: Arrays = {}
        for member, column in zip(table.schema, table.columns, strict=True):
            array = column.combine_chunks()
            steps = array[:-1] if member.name in _PADDED else array
            found |= self._arrays(steps, member, join(episode, member.name))
        return found

    def _arrays(self, array: pa.Array, member: pa.Field, path: str) -> Arrays:
        if pa.types.is_struct(array.type):
            is_tuple = [each.name for each in array.type] == list(map(str, range(len(array.type))))
            found: Arrays = {}
            for inner, child in zip(array.type, array.flatten(), strict=True):
                name = f"_index_{inner.name}" if is_tuple else inner.name
                found |= self._arrays(child, inner, join(path, name))
            return found
        stated, is_image = self._spaces.get(path.partition("/")[2], (None, False))
        if (given := (member.metadata or {}).get(b"shape")) is not None:
            stated = tuple(int(size) for size in given.split(b",") if size)
        shape = [len(array)]
        while is_list_type(array.type) and len(sizes := set(list_lengths(array).tolist())) <= 1:
            shape.append(sizes.pop() if sizes else 0)
            array = array.flatten()
        if stated is not None and len(shape) > 1:
            shape[1:] = stated
        values = array.to_numpy(zero_copy_only=False).reshape(shape)
        ragged = is_list_type(array.type)
        item = array.flatten() if ragged else array
        if item.null_count or array.null_count:
            dtype = f"{item.type} with gaps"
        elif pa.types.is_binary(item.type):
            dtype = "jpeg" if is_image else "binary"
        elif pa.types.is_string(item.type):
            dtype = "string"
        else:
            dtype = dtype_name(np.asarray(item).dtype)
        return {path: (Leaf(tuple(shape), dtype, ragged), values)}


def _flattened(content: Mapping[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    for name, given in content.items():
        if isinstance(given, dict) and given:
            yield from _flattened(given, join(path, name))
        else:
            yield join(path, name), given
