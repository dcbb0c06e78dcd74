"""Episodes as rows, whole or step by step, in the columns that those of a split share."""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint, size
from hfx.data.build import build_table
from hfx.data.infer import RowTypes
from hfx.data.reshape import conform
from hfx.data.schema import Schema
from hfx.data.spec import Spec, list_of, value, with_text_as_strings
from hfx.episodes.containers import Array, Leaf, Opener, Tree, dtype_name, join
from hfx.episodes.layouts import Episode
from hfx.episodes.model import ID, NEXT, STEP, Names, Roles
from hfx.sources.base import Batch, Part, ReadContext
from hfx.stores.base import File

_NUMERIC = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_TIMES = re.compile(r"(datetime|timedelta)64\[(s|ms|us|ns)\]")
# Arrow counts the values of a column in 31 bits, and Parquet the bytes of a page.
_LARGEST_ROW = 2 * 10**9


def arrow_dtype(dtype: str, name: str) -> str:
    if _NUMERIC.fullmatch(dtype) or dtype in ("string", "binary", "jpeg"):
        return dtype
    if match := _TIMES.fullmatch(dtype):
        return f"{'timestamp' if match[1] == 'datetime' else 'duration'}[{match[2]}]"
    raise HfxError(
        f"The array {name!r} has the dtype {dtype}, which Parquet and `datasets` cannot hold. "
        "Store it with another dtype."
    )


@dataclass(frozen=True)
class Column:
    """A leaf as all episodes have it. A size is None where it varies."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] = ()
    ragged: bool = False
    is_optional: bool = False
    is_promoted: bool = False
    # Whether its first axis is time, so that it can be cut into steps.
    is_timed: bool = False

    @classmethod
    def of(cls, name: str, leaves: Sequence[Leaf], is_optional: bool, is_timed: bool) -> "Column":
        dtypes = sorted({leaf.dtype for leaf in leaves})
        for dtype in dtypes:
            arrow_dtype(dtype, name)
        forms = {(len(leaf.shape), leaf.ragged) for leaf in leaves}
        if len(forms) > 1 or (len(dtypes) > 1 and not all(map(_NUMERIC.fullmatch, dtypes))):
            seen = sorted({f"{leaf.dtype} in {len(leaf.shape)} dimensions" for leaf in leaves})
            raise HfxError(
                f"The array {name!r} differs between episodes: {', '.join(seen)}. Leave it out "
                "with --arrays."
            )
        sizes = zip(*(leaf.shape for leaf in leaves), strict=True)
        shape = tuple(
            each[0] if axis and len(set(each)) == 1 else None for axis, each in enumerate(sizes)
        )
        dtype = dtypes[0] if len(dtypes) == 1 else np.result_type(*dtypes).name
        return cls(name, dtype, shape, leaves[0].ragged, is_optional, len(dtypes) > 1, is_timed)

    def spec(self, by_step: bool) -> Spec:
        """The feature of a whole episode's array, or of one step's."""
        shape = self.shape[1:] if by_step and self.is_timed else self.shape
        dtype = arrow_dtype(self.dtype, self.name)
        # `datasets` cannot give out a null ArrayND, nor one of text.
        is_plain = _NUMERIC.fullmatch(dtype) and not (self.ragged or self.is_optional)
        if is_plain and 2 <= len(shape) <= 5 and all(shape[1:]) and shape[0] != 0:
            return {"shape": list(shape), "dtype": dtype, "_type": f"Array{len(shape)}D"}
        spec = {"_type": "Image"} if dtype == "jpeg" else value(dtype)
        for length in reversed((*shape, *[None] * self.ragged)):
            spec = list_of(spec, length or -1)
        return spec

    def to_arrow(self, array: Array, target: pa.DataType) -> pa.Array:
        """One row for each item along the first axis."""
        flat = array.ravel()
        if self.ragged:
            lengths = np.fromiter(map(len, flat), np.int64, len(flat))
            items = self._values(np.concatenate(flat) if len(flat) else np.empty(0, self.dtype))
            values = pa.ListArray.from_arrays(pa.array(np.cumsum([0, *lengths]), pa.int32()), items)
        else:
            values = self._values(flat)
        for axis in range(array.ndim - 1, 0, -1):
            count = math.prod(array.shape[:axis])
            offsets = np.arange(count + 1, dtype=np.int32) * array.shape[axis]
            values = pa.ListArray.from_arrays(pa.array(offsets), values)
        return conform(values, target)

    def _values(self, flat: Array) -> pa.Array:
        if self.dtype == "jpeg":
            frames = [pa.array(flat, pa.binary()), pa.nulls(len(flat), pa.string())]
            return pa.StructArray.from_arrays(frames, names=["bytes", "path"])
        if self.dtype in ("string", "binary"):  # As objects: Arrow cuts fixed widths at a zero.
            return pa.array(flat.astype(object), pa.type_for_alias(self.dtype))
        native = flat.astype(self.dtype, copy=False)
        if self.is_promoted and not np.array_equal(native.astype(flat.dtype), flat, equal_nan=True):
            raise HfxError(
                f"The array {self.name!r} has several dtypes, and {self.dtype} cannot hold all "
                "its values. Leave it out with --arrays."
            )
        return pa.array(native)


@dataclass(frozen=True)
class AttributeColumn:
    """An attribute as all episodes have it."""

    name: str
    # JSON_TEXT where no one type holds the values.
    inferred: Spec
    # Whether the values have one numpy dtype, which the column keeps.
    is_native: bool

    @classmethod
    def of(cls, name: str, values: Iterable[Any]) -> "AttributeColumn":
        present = [given for given in values if given is not None]
        forms = {_native_form(given) for given in present}
        if len(forms) == 1 and (form := forms.pop()):
            spec = value(arrow_dtype(form[0], name))
            for _ in range(form[1]):
                spec = list_of(spec)
            return cls(name, spec, True)
        shape = RowTypes().after([{name: as_json(given, name)} for given in present])
        return cls(name, shape.spec.get(name, value("null")), False)

    @property
    def spec(self) -> Spec:
        return with_text_as_strings(self.inferred)

    def to_arrow(self, given: Any, target: pa.DataType) -> pa.Array:
        if self.is_native and given is not None:
            array = np.asarray(given, object if isinstance(given, bytes) else None)[None]
            dtype = "binary" if isinstance(given, bytes) else dtype_name(array.dtype)
            return Column(self.name, dtype).to_arrow(array, target)
        row, schema = {self.name: as_json(given, self.name)}, Schema({self.name: self.spec})
        return build_table([row], {self.name: self.inferred}, schema).column(0).chunk(0)


def as_json(given: Any, name: str) -> Any:
    """An attribute in plain Python."""
    if isinstance(given, np.ndarray | np.generic):
        if given.dtype.kind != "O":
            arrow_dtype(dtype_name(given.dtype), name)
        given = given.astype(np.int64).tolist() if given.dtype.kind in "mM" else given.tolist()
    if isinstance(given, list | tuple):
        return [as_json(item, name) for item in given]
    if isinstance(given, bytes):
        return given.decode(errors="surrogateescape")
    if given is None or isinstance(given, str | int | float | dict):
        return given
    raise HfxError(f"The attribute {name!r} is a {type(given).__name__}, which cannot be kept.")


def _native_form(given: Any) -> tuple[str, int] | None:
    if isinstance(given, np.ndarray | np.generic) and given.dtype.kind != "O":
        return dtype_name(given.dtype), given.ndim
    return ("binary", 0) if isinstance(given, bytes) else None


class Run(NamedTuple):
    """Some steps of an episode; or with one row for each episode, that one row."""

    episode: Episode
    rows: range
    row_weight: float


@dataclass(frozen=True)
class RowForm:
    """The columns that the episodes of a config share."""

    by_step: bool
    # Each by the name of its column.
    attributes: dict[str, AttributeColumn]
    arrays: dict[str, Column]
    # With one row for each step: the columns that give an array of T+1 rows one step later.
    next_arrays: dict[str, Column]
    step_column: str | None

    @cached_property
    def schema(self) -> Schema:
        spec = {name: column.spec for name, column in self.attributes.items()}
        if self.step_column:
            spec[self.step_column] = value("int64")
        arrays = self.arrays | self.next_arrays
        return Schema(spec | {name: column.spec(self.by_step) for name, column in arrays.items()})

    @property
    def roles(self) -> Roles:
        id_column = next((name for name, each in self.attributes.items() if each.name == ID), None)
        untimed = [*self.attributes, *(n for n, each in self.arrays.items() if not each.is_timed)]
        later = {column.name: name for name, column in self.next_arrays.items()}
        return Roles(self.by_step, id_column, self.step_column, untimed, later)

    def runs(self, episodes: Sequence[Episode], where: str) -> list[Run]:
        found = []
        for episode in episodes:
            if count := episode.steps if self.by_step else 1:
                self._require_room(episode, where)
                found.append(Run(episode, range(count), self._row_weight(episode, guessed=True)))
        return found

    def table(self, tree: Tree, episode: Episode, rows: range) -> pa.Table:
        target = dict(zip(self.schema.arrow.names, self.schema.arrow.types, strict=True))
        first = pa.array(np.zeros(len(rows), np.int64))
        columns = {
            name: column.to_arrow(episode.attributes.get(column.name), target[name]).take(first)
            for name, column in self.attributes.items()
        }
        if self.step_column:
            columns[self.step_column] = pa.array(np.arange(rows.start, rows.stop))
        span = None if episode.span is None else slice(episode.span.start, episode.span.stop)
        for name, column in (self.arrays | self.next_arrays).items():
            path = join(episode.group, column.name)
            offset = (span.start if span else 0) + (name in self.next_arrays)
            if column.name not in episode.leaves:
                columns[name] = pa.nulls(len(rows), target[name])
            elif self.by_step and column.is_timed:
                steps = tree.read(path, slice(offset + rows.start, offset + rows.stop))
                columns[name] = column.to_arrow(steps, target[name])
            else:
                whole = column.to_arrow(tree.read(path, span)[None], target[name])
                columns[name] = whole.take(first) if self.by_step else whole
        return pa.Table.from_arrays(list(columns.values()), schema=self.schema.arrow)

    def _row_weight(self, episode: Episode, guessed: bool) -> float:
        return sum(
            leaf.weight / (episode.steps if self.by_step and self.arrays[name].is_timed else 1)
            for name, leaf in episode.leaves.items()
            if guessed or not leaf.varies
        )

    def _require_room(self, episode: Episode, where: str) -> None:
        if (weight := self._row_weight(episode, guessed=False)) > _LARGEST_ROW:
            row = "A step" if self.by_step else "An episode"
            cure = "Choose fewer arrays with --arrays" if self.by_step else "Use --rows step"
            raise HfxError(
                f"{row} of {join(where, episode.group).rstrip('/')} takes {size(weight)}, and a "
                f"row holds at most {size(_LARGEST_ROW)}. {cure}."
            )


def without_gaps(episodes: Sequence[Episode], by_step: bool) -> list[Episode]:
    """An array that is empty where others fill it counts as absent, if it could not join them."""
    filled = {
        (name, len(leaf.shape))
        for episode in episodes
        for name, leaf in episode.leaves.items()
        if leaf.shape[:1] != (0,)
    }
    names, kept = {name for name, _ in filled}, []
    for episode in episodes:
        gaps = {
            name
            for name, rows in episode.sizes.items()
            if not rows and name in names and any(episode.sizes.values())
            if by_step or (name, len(episode.leaves[name].shape)) not in filled
        }
        leaves = {name: leaf for name, leaf in episode.leaves.items() if name not in gaps}
        kept.append(replace(episode, leaves=leaves) if gaps else episode)
    return kept


def row_form(episodes: Sequence[Episode], by_step: bool, untimed: set[str]) -> RowForm:
    arrays = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.leaves):
        leaves = [episode.leaves[name] for episode in episodes if name in episode.leaves]
        is_timed = bool(leaves[0].shape) and name not in untimed
        arrays[name] = Column.of(name, leaves, len(leaves) < len(episodes), is_timed)
    names = Names(arrays)
    attributes = {
        names.claim(name): AttributeColumn.of(name, (e.attributes.get(name) for e in episodes))
        for name in dict.fromkeys(name for episode in episodes for name in episode.attributes)
    }
    longer = _one_longer(episodes, untimed) if by_step else set()
    later = {names.claim(NEXT + name): each for name, each in arrays.items() if name in longer}
    step_column = names.claim(STEP) if by_step and attributes else None
    return RowForm(by_step, attributes, arrays, later, step_column)


def _one_longer(episodes: Sequence[Episode], untimed: set[str]) -> set[str]:
    """The arrays of T+1 rows. Those of no row, or of one, are repeated for each step."""
    extra_rows: dict[str, int] = {}
    for episode in episodes:
        for name, rows in episode.sizes.items():
            if rows <= (name in untimed):
                continue
            extra = extra_rows.setdefault(name, rows - episode.steps)
            if extra not in (0, 1) or rows - extra != episode.steps or not episode.steps:
                raise HfxError(
                    f"{join(episode.group, name)} has {rows:,} rows in an episode of "
                    f"{episode.steps:,} steps, so it cannot be cut into steps. Use --rows episode."
                )
    return {name for name, extra in extra_rows.items() if extra}


class ArrayPart(Part):
    """Some episodes or steps of one container."""

    def __init__(
        self, opener: Opener, form: RowForm, runs: list[Run], name: str, files: Sequence[File]
    ) -> None:
        self._opener, self._form, self.schema = opener, form, form.schema
        self.name, self.files = name, files[:1]
        versions = [file.identity for file in files]
        first_id = str(runs[0].episode.attributes.get(ID)) if runs else None
        self._version = fingerprint(versions, form.schema.key, first_id) if all(versions) else None
        self._choose(runs, 0)

    def slice(self, start: int, stop: int) -> "ArrayPart":
        runs, row = [], 0
        for run in self._runs:
            if rows := run.rows[max(0, start - row) : stop - row]:
                runs.append(run._replace(rows=rows))
            if (row := row + len(run.rows)) >= stop:
                break
        part = copy.copy(self)
        part._choose(runs, self._offset + start)
        return part

    def batches(self, context: ReadContext) -> Iterator[Batch]:
        with self._opener() as tree:
            for episode, rows, row_weight in self._runs:
                step = max(1, int(context.batch_bytes / max(1, row_weight)))
                for start in range(0, len(rows), step):
                    some = rows[start : start + step]
                    yield Batch(self._form.table(tree, episode, some), int(row_weight * len(some)))

    def _choose(self, runs: list[Run], offset: int) -> None:
        self._runs, self._offset = runs, offset
        self.rows = sum(len(run.rows) for run in runs)
        self.weight = int(sum(run.row_weight * len(run.rows) for run in runs))
        self.identity = self._version and f"{self._version} {offset} {self.rows}"
