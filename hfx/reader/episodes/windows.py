"""Read some steps of an episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.arrow.reshape import storage_of
from hfx.reader.episodes import values
from hfx.reader.episodes.index import EpisodeIndex
from hfx.reader.episodes.roles import ID, Names
from hfx.reader.tensors import Tensor, take_tensors


class WindowReader:
    """Gives the same from rows that are episodes and rows that are steps."""

    def __init__(self, index: EpisodeIndex, columns: Sequence[str] | None) -> None:
        self._index, self._spec, roles = index, index.schema.spec, index.roles
        names = [n for n in self._spec if n != roles.step and n not in roles.next.values()]
        # Steps of flat arrays have no id, and get the one that their episode would have as a row.
        is_flat = roles.by_step and not (roles.id or roles.step or roles.untimed)
        counter = Names(names).claim(ID) if is_flat else None
        self._paths = values.paths_of([counter, *names] if counter else names)
        chosen = list(self._paths) if columns is None else self._chosen(columns)
        self._counter = counter if counter in chosen else None
        self.columns = [name for name in chosen if name != counter]

    def read(self, number: int, steps: slice | None) -> dict[str, Any]:
        """All of the episode if `steps` is None."""
        if self._index.roles.by_step:
            found = self._from_steps(number, steps or slice(None))
        else:
            found = self._from_row(number, steps)
        first = {self._counter: np.int64(number)} if self._counter else {}
        return values.nested(first | {n: _writable(found[n]) for n in self.columns}, self._paths)

    def _chosen(self, columns: Sequence[str]) -> list[str]:
        chosen: list[str] = []
        for wanted in columns:
            way = wanted.rstrip("/").split("/")
            if not (found := [n for n, path in self._paths.items() if path[: len(way)] == way]):
                raise HfxError(
                    f"The episodes of {self._index.where} have no array or group {wanted!r}. "
                    f"They have: {listed(map('/'.join, self._paths.values()), 40)}."
                )
            chosen += found
        return list(dict.fromkeys(chosen))

    def _from_row(self, number: int, steps: slice | None) -> dict[str, Any]:
        found = {}
        for name, column in self._take(range(number, number + 1), self.columns).items():
            spec = self._spec[name]
            if steps is None or name in self._index.untimed:
                found[name] = self._first(name, column)
            elif isinstance(column, Tensor):
                found[name] = column.items(self._cut(number, steps, column.lengths[0]))
            elif column.null_count:
                found[name] = None
            else:  # Cut before frames are decoded, but keep one, for the shape of an empty window.
                items = storage_of(column).flatten()
                cut = self._cut(number, steps, len(items))
                kept = values.as_one_list(items[cut.start : cut.stop] if cut else items[:1])
                found[name] = values.from_arrow(kept, spec)[: len(cut)]
        return found

    def _cut(self, number: int, steps: slice, size: int) -> range:
        """The items of an array of `size` that belong to some steps."""
        length = int(self._index.lengths[number])
        if size != length + 1:
            return range(size)[steps]
        own = range(length)[steps]
        return range(own.start, max(own.start, own.stop) + 1)

    def _from_steps(self, number: int, steps: slice) -> dict[str, Any]:
        episode = range(*self._index.starts[number : number + 2].tolist())
        wanted = episode[steps]
        # An empty window reads one step, for the shapes of its arrays.
        rows = wanted or episode[min(wanted.start - episode.start, len(episode) - 1) :][:1]
        untimed, later = self._index.untimed, self._index.roles.next
        timed = [name for name in self.columns if name not in untimed]
        once = [name for name in self.columns if name in untimed]
        last = self._take(rows[-1:], once + [later[name] for name in timed if name in later])
        found = {name: self._first(name, last[name]) for name in once}
        for name, column in self._take(rows, timed).items():
            array, size = self._stacked(name, column), len(wanted)
            if array is not None and name in later:
                array, size = _joined(array, self._stacked(name, last[later[name]])), size + 1
            found[name] = None if array is None else array[wanted.start - rows.start :][:size]
        return found

    def _take(self, rows: range, names: Sequence[str]) -> dict[str, "Tensor | pa.Array"]:
        found = take_tensors(self._index.rows, rows, {name: self._spec[name] for name in names})
        if others := [name for name in names if name not in found]:
            table = self._index.take(np.arange(rows.start, rows.stop), others)
            found |= {name: values.combined(table[name]) for name in others}
        return found

    def _first(self, name: str, column: "Tensor | pa.Array") -> Any:
        if isinstance(column, Tensor):
            return column.items(range(column.lengths[0]))
        return values.from_arrow(column, self._spec[name])

    def _stacked(self, name: str, column: "Tensor | pa.Array") -> Any:
        if isinstance(column, Tensor):
            return column.stacked()
        is_absent = column.null_count == len(column)
        return None if is_absent else values.stacked(column, self._spec[name])


def _joined(steps: Any, last: Any) -> Any:
    if last is None:
        return steps
    if isinstance(steps, np.ndarray) and steps.shape[1:] == np.shape(last)[1:]:
        return np.concatenate([steps, last])
    return [*steps, *last]


def _writable(given: Any) -> Any:
    """PyTorch warns of an array that is not."""
    return given.copy() if isinstance(given, np.ndarray) and not given.flags.writeable else given
