"""Find the episodes among the rows of a split, and read some steps of one."""

import math
import pickle
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import listed
from hfx.data.compare import Vector
from hfx.data.reshape import Integers, is_list_type, storage_of
from hfx.data.schema import Schema
from hfx.data.spec import Spec, has_media, is_array, walk
from hfx.episodes import model, values
from hfx.episodes.model import END_FLAGS, ID, ONE_FOR_EACH_STEP, Names, Roles, Timeline, has_axes
from hfx.episodes.values import Tensor, take_tensors
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.parquet.pages import storage_type
from hfx.reader.stored import Rows, StoredSplit
from hfx.sources.metadata import Metadata, row_counts

_SMALLEST_FRAME = 1024
_EPISODES_AT_ONCE, _STEPS_AT_ONCE = 64, 1 << 18


class EpisodeIndex:
    """The lengths in the manifest are a shortcut. Without them, the small columns tell."""

    def __init__(self, snapshot: Snapshot, record: SplitRecord) -> None:
        self.where, self.rows = str(snapshot.store), StoredSplit.of(snapshot, record)
        self.schema = Schema(snapshot.features_of(record))
        calls = Metadata.read([snapshot.file(each.path) for each in record.attachments])
        self.roles = Roles.of(calls, self.schema.spec)
        # "episode" or "step", if it was converted from arrays.
        self.row_kind: str | None = calls[0].sources[0]["rows"] if calls else None
        # The rows of each source file. None if the rows no longer tell where those end.
        self._file_rows: list[int] | None = row_counts(calls)
        if len(self._file_rows) < 2:
            self._file_rows = [len(self.rows)]
        is_shuffled = any(call.order == "shuffled" for call in calls)
        if is_shuffled or sum(self._file_rows) != len(self.rows):
            self._file_rows = None
        stated = record.details.episode_lengths
        is_whole = (sum if self.roles.by_step else len)(stated) == len(self.rows)
        self._stated = np.array(stated, np.int64) if is_whole else None
        # A table whose rows are only looked up by id.
        if self.roles.by_step and not is_whole and ID in self.schema.spec:
            is_plain = not (self.roles.id or self._flag_names)
            if is_plain or (not calls and len(self.starts) > len(self.rows)):
                self.roles = Roles(by_step=False, id=ID, is_guess=True)

    def __getstate__(self) -> dict[str, Any]:
        """What has a number for each episode is sent compressed, or is worked out again."""
        state = {name: vars(self)[name] for name in ("where", "rows", "schema", "roles")}
        return state | {"packed": zlib.compress(pickle.dumps((self._stated, self._file_rows)))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._stated, self._file_rows = pickle.loads(zlib.decompress(state.pop("packed")))
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.starts) - 1 if self.roles.by_step else len(self.rows)

    @cached_property
    def starts(self) -> Integers:
        """Where rows are steps: the first row of each episode, and then the number of rows."""
        if self._stated is not None:
            ends = np.cumsum(self._stated)
        else:
            ends = self._ends_by_id() if self.roles.id or self.roles.step else self._ends_by_flags()
        return np.unique(np.concatenate([[0, len(self.rows)], ends]))

    @cached_property
    def lengths(self) -> Integers:
        if self.roles.by_step:
            return np.diff(self.starts)
        return np.array(self._measured.lengths, np.int64) if self._stated is None else self._stated

    @cached_property
    def untimed(self) -> set[str]:
        found = set(self.roles.untimed)
        if not self.roles.by_step:
            found |= {name for name, spec in self.schema.spec.items() if not has_axes(spec)}
        return found | self._measured.untimed if self.roles.is_guess else found

    @cached_property
    def ids(self) -> list[Any]:
        """Steps of flat arrays have none, so their episodes are counted."""
        if self.roles.id is None:
            return list(range(len(self)))
        firsts = self.starts[:-1] if self.roles.by_step else np.arange(len(self))
        return list(self.take(firsts, [self.roles.id]).column(0).to_pylist())

    def take(self, rows: Rows, names: Sequence[str]) -> pa.Table:
        return self.rows.read(rows, pa.schema({name: self._types[name] for name in names}))

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        """Without extension types, which pyarrow builds anew whenever one is looked at."""
        return {each.name: storage_type(each.type) for each in self.schema.arrow}

    def _scan(self, names: Sequence[str], at_once: int) -> Iterator[pa.Table]:
        for start in range(0, len(self.rows), at_once):
            yield self.take(range(len(self.rows))[start : start + at_once], names)

    def _whole(self, names: Sequence[str]) -> dict[str, Vector]:
        tables = list(self._scan(names, _STEPS_AT_ONCE))
        return {name: _innermost([c for t in tables for c in t[name].chunks]) for name in names}

    def _ends_by_id(self) -> Integers:
        columns = self._whole(list(filter(None, (self.roles.id, self.roles.step))))
        is_end = np.zeros(len(self.rows) - 1, bool)
        if (ids := columns.get(self.roles.id or "")) is not None:
            is_end |= (ids[1:] != ids[:-1]) & (ids[1:] == ids[1:])  # Nulls come as NaN.
        if (steps := columns.get(self.roles.step or "")) is not None:
            is_end |= (rise := np.diff(steps)) < 1
            if np.any(rise[~is_end] > 1):
                raise HfxError(
                    f"The steps of the episodes in {self.where} do not follow each other: rows "
                    "were shuffled or left out. Open the export that they were taken from."
                )
        return np.flatnonzero(is_end) + 1

    @property
    def _flag_names(self) -> list[str]:
        spec = self.schema.spec
        return [name for name in END_FLAGS if name in spec and _values_in(spec[name]) == 1]

    def _ends_by_flags(self) -> Integers:
        missing = [name for name in self.roles.flags if name not in self._flag_names]
        if missing or self._file_rows is None:
            cause = f"{listed(missing)} was left out" if missing else "rows were moved or added"
            raise HfxError(
                f"{self.where} does not say where its episodes end, since {cause}. Read its steps "
                "with hfx.load_from_disk, or convert the source with --rows episode."
            )
        flags, ends = self._whole(self._flag_names), []
        for start, stop in pairwise(accumulate(self._file_rows, initial=0)):
            own = {name: each[start:stop] for name, each in flags.items()}
            ends.append(start + model.flagged_ends(own, self.where))
        return np.concatenate(ends)

    @cached_property
    def _measured(self) -> Timeline:
        """For rows that are episodes. Frames are read only if the rest may be attributes."""
        spec = self.schema.spec
        names = [name for name in spec if has_axes(spec[name]) and name not in self.roles.untimed]
        small = [name for name in names if not _holds_frames(spec[name])]
        frames = [name for name in names if name not in small]
        if not any(is_array(spec[name]) or name in ONE_FOR_EACH_STEP for name in small):
            small += sorted(frames, key=lambda name: _values_in(spec[name]))[:1]
        sizes: list[dict[str, int]] = []
        for table in self._scan(small, 1 if set(frames) & set(small) else _EPISODES_AT_ONCE):
            columns = {name: _sizes(table[name]) for name in small}
            sizes += [
                {name: each[row] for name, each in columns.items() if each[row] is not None}
                for row in range(table.num_rows)
            ]
        found = model.timeline(sizes) if small else Timeline([0] * len(self.rows), set())
        return found._replace(untimed=found.untimed | _attribute_lists(spec, sizes, found.lengths))


def _attribute_lists(
    spec: Spec, sizes: Sequence[dict[str, int]], lengths: Sequence[int]
) -> set[str]:
    """The lists before the first column that keeps time. Attributes come before arrays."""
    found = set()
    for name in filter(lambda name: has_axes(spec[name]), spec):
        pairs = zip(sizes, lengths, strict=False)
        if is_array(spec[name]) or all(0 <= each.get(name, n) - n <= 1 for each, n in pairs):
            break
        found.add(name)
    return found


def _innermost(chunks: Sequence[pa.Array]) -> Vector:
    """The values of a column without the lists around them."""
    flat = []
    for chunk in map(storage_of, chunks):
        while is_list_type(chunk.type):
            chunk = chunk.flatten()
        flat.append(chunk.to_numpy(zero_copy_only=False))
    return np.concatenate(flat)


def _sizes(column: pa.ChunkedArray) -> list[Any]:
    return [size for each in column.chunks for size in storage_of(each).value_lengths().to_pylist()]


def _holds_frames(spec: Spec) -> bool:
    return has_media(spec) or _values_in(spec) >= _SMALLEST_FRAME


def _values_in(spec: Spec) -> int:
    """Along the axes of fixed size."""
    sizes = (size for _, node in walk(spec) for size in node.get("shape", [node.get("length")]))
    return math.prod(size for size in sizes if isinstance(size, int))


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
            table = self._index.take(rows, others)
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
