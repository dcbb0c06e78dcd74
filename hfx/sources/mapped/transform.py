"""A filter and a function as one step from Arrow to Arrow, run in this thread or in processes.

As in `datasets`, a column keeps its feature if the new values fit that. Unlike there, all rows
decide, and not the first batch.
"""

import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain, compress, repeat
from threading import Thread
from types import NoneType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.build import MisfitError, PythonColumn
from hfx.data.cast import cast_array, with_json_parsed
from hfx.data.infer import REFUSALS, InferredTypes, Remark, RowTypes
from hfx.data.reshape import Integers
from hfx.data.schema import Schema, arrow_type_of
from hfx.data.spec import (
    NULL,
    Spec,
    TypeConflictError,
    has_media,
    has_rules,
    is_list,
    is_plain_json,
    kind,
    transform,
    value,
    with_text_as_strings,
)
from hfx.data.widening import widen
from hfx.sources.arrow import Packed, features_of
from hfx.sources.columns import require_columns
from hfx.sources.mapped.calls import PASSED, Arguments, Call, Calls, named_rows

_NEW = -1
# `datasets` gives new columns of these names smaller integers.
_TOKEN_TYPES = {"input_ids": value("int32")} | dict.fromkeys(
    ("attention_mask", "special_tokens_mask", "token_type_ids"), value("int8")
)
_INT64 = value("int64")

# Those of a child process, by split.
_transforms: dict[str, "Transform"] = {}


@dataclass(frozen=True)
class MappedTypes(InferredTypes):
    """What the results so far have shown. It does not depend on how the rows were cut."""

    # The features of the input, and those that a result without rows has.
    before: Spec
    of_no_rows: Spec
    # It declares each column, to give their order.
    rows: RowTypes = field(default_factory=lambda: RowTypes(is_stream=True))
    # The columns with values of their old feature, of which `rows` knows nothing.
    own: frozenset[str] = frozenset()
    # Those with values that do not fit their old feature, or the small integers of tokens.
    misfits: frozenset[str] = frozenset()

    @cached_property
    def spec(self) -> Spec:
        return {name: self._chosen(name, seen) for name, seen in self.rows.spec.items()}

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return Schema(with_text_as_strings(self.spec) if self.spec else self.of_no_rows)

    def merge(self, other: "MappedTypes") -> "MappedTypes":
        if self.before != other.before:
            raise TypeConflictError("the inputs have other features")
        sets = self.own | other.own, self.misfits | other.misfits
        merged = MappedTypes(self.before, self.of_no_rows, self.rows.merge(other.rows), *sets)
        return self if merged.spec == self.spec and merged == self else merged

    def with_columns(self, names: Iterable[str], passed: Iterable[str]) -> "MappedTypes":
        """For one result, of which some columns hold values of the input."""
        rows = replace(self.rows, declared=dict.fromkeys(names, NULL))
        return replace(self, rows=rows, own=frozenset(passed))

    def with_values(self, name: str, values: list[Any]) -> tuple["MappedTypes", pa.Array]:
        column, wanted = PythonColumn(name, values), self.before.get(name)
        if wanted and (array := _fitted(column, wanted)) is not None:
            if is_plain_json(wanted) and not (has_rules(wanted) or column.are_bools):
                return self._after(RowTypes(column.facts)), array
            is_known = array.null_count < len(array)
            return replace(self, own=self.own | {name}) if is_known else self, array
        shown = RowTypes(column.facts)
        if not wanted and name in _TOKEN_TYPES:
            types = self._after(shown)
            if (array := _fitted(column, types.spec[name])) is not None:
                return types, array
        types = self._after(shown, [name] if wanted or name in _TOKEN_TYPES else [])
        return types, column.built(types.spec[name])

    def with_array(self, name: str, array: pa.Array) -> tuple["MappedTypes", pa.Array]:
        """Arrow keeps its type, and with the same type as before, the feature too."""
        if (wanted := self.before.get(name)) and array.type == arrow_type_of(wanted):
            with suppress(HfxError):
                checked = cast_array(array, wanted, array.type, name)
                return replace(self, own=self.own | {name}), checked
        spec = features_of(pa.schema({name: array.type})).spec
        return self._after(RowTypes(declared=spec), misfits=[name]), array

    def warnings(self) -> Iterator[Remark]:
        return self._of_inferred(self.rows.warnings())

    def notes(self) -> Iterator[Remark]:
        return self._of_inferred(self.rows.notes())

    def to_json(self) -> list[Any]:
        sets = map(sorted, (self.rows.varied, self.own, self.misfits))
        return [self.rows.to_json(), self.rows.declared, *sets]

    def from_json(self, content: list[Any]) -> "MappedTypes":
        records, declared, *sets = content
        varied, own, misfits = map(frozenset, sets)
        rows = replace(self.rows.from_json(records), declared=declared, varied=varied)
        return replace(self, rows=rows, own=own, misfits=misfits)

    def _after(self, rows: RowTypes, misfits: Iterable[str] = ()) -> "MappedTypes":
        return self.merge(replace(self, rows=rows, misfits=frozenset(misfits)))

    def _chosen(self, name: str, seen: Spec) -> Spec:
        if name in self.misfits:
            old = transform(self.before[name], _without_labels) if name in self.own else NULL
            return widen(old, seen, name)
        return self.before.get(name) or _as_tokens(seen, _TOKEN_TYPES.get(name, _INT64))

    def _of_inferred(self, remarks: Iterable[Remark]) -> Iterator[Remark]:
        fitting = tuple(f"{name}." for name in self.before if name not in self.misfits)
        return (each for each in remarks if not f"{each[0]}.".replace("[]", "").startswith(fitting))


def _with_feature(name: str, given: "list[Any] | pa.Array", features: Schema) -> pa.Array:
    """As a `Dataset` with these features would take the values."""
    if name not in features.spec:
        raise MisfitError(f"the column {name!r} is not in the features")
    spec = features.spec[name]
    if isinstance(given, list):
        return PythonColumn(name, given).built(spec, like_datasets=True)
    table = pa.table({name: given})
    if has_media(spec):
        table = compat.cast_as_stock_does(table, features.only([name]).features)
    array = with_json_parsed(table, features.only([name]))[name].chunk(0)
    return cast_array(array, spec, arrow_type_of(spec), name)


def _fitted(column: PythonColumn, spec: Spec) -> pa.Array | None:
    """True is 1 in a column of integers, but 7 is never true, nor "007" a number."""
    is_lax = has_media(spec) or kind(spec).startswith("Translation")
    with suppress(MisfitError, HfxError):
        is_count = pa.types.is_integer(arrow_type_of(spec))
        return column.built(spec, is_lax or (is_count and column.are_bools))
    return None


def _as_tokens(spec: Spec, integer: Spec) -> Spec:
    if is_list(spec):
        return {**spec, "feature": _as_tokens(spec["feature"], integer)}
    return integer if spec == _INT64 else spec


def _without_labels(spec: Spec) -> Spec:
    return _INT64 if kind(spec) == "ClassLabel" else spec


class Column(NamedTuple):
    """One column of a result."""

    # The new ones, if it has any.
    values: pa.Array | None
    # For each row, the input's row that it takes its value from, or -1 for the next new value.
    # None if all values are new, or if it is the input's whole column.
    sources: Integers | None = None


class Result(NamedTuple):
    """What some rows have become."""

    rows: int
    columns: Mapping[str, Column]
    # None if features are given, or no row is left.
    types: MappedTypes | None
    # The input's rows that passed the filter. None for all.
    kept: Integers | None
    seconds: float


@dataclass
class _Outputs:
    """Of each call that gave rows: its values by column, their number, and its first input."""

    columns: list[dict[str, Any]]
    counts: list[int]
    starts: list[int]
    # The columns that keep their values wherever a call does not name them.
    passing: Sequence[str] = ()
    # Then the order of the columns is theirs, and not the input's.
    are_tables: bool = False

    def sources(self, is_passed: list[bool]) -> Integers:
        """Those of a column that some calls have left as it was."""
        shifts = np.array(self.starts) - np.cumsum([0, *self.counts[:-1]])
        own = np.arange(sum(self.counts)) + np.repeat(shifts, self.counts)
        return np.where(np.repeat(is_passed, self.counts), own, _NEW)


@dataclass(frozen=True, eq=False)
class Transform:
    """What `hfx.map` does to the rows of one split."""

    split: str
    before: Schema
    filter: Callable[..., Any] | None
    function: Callable[..., Any] | None
    arguments: Arguments
    keywords: Mapping[str, Any]
    removed: Sequence[str]
    # The only columns of the result that are wanted.
    columns: Sequence[str] | None
    features: Schema | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.pickled,)

    @cached_property
    def pickled(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps([getattr(self, each.name) for each in fields(self)]))
        except Exception as error:
            raise HfxError(
                f"The function cannot be sent to other processes. ({error}) Open files and "
                "connections inside it, or leave out num_proc and executor."
            ) from error

    @property
    def inputs(self) -> Sequence[str]:
        """The columns that must be decoded for it."""
        if not (self.filter or self.function):
            return ()
        return list(dict.fromkeys(self.arguments.input_columns or self.before.spec))

    @property
    def no_types(self) -> MappedTypes | None:
        """What is known before any row."""
        return None if self.features else MappedTypes(self.before.spec, self.of_no_rows.spec)

    @cached_property
    def of_no_rows(self) -> Schema:
        spec = self.before.spec
        left = (n for n in self.columns or spec if n in spec and n not in self.removed)
        return self.features or self.before.only(left)

    def __call__(self, table: pa.Table, rows: range) -> Result:
        """`rows` are the table's numbers in the dataset."""
        began, kept, numbers = time.monotonic(), None, np.arange(rows.start, rows.stop)
        if self.filter and len(passed := self._passed(self.filter, table, numbers)) < len(rows):
            kept, numbers = passed, numbers[passed]
            table = table.take(kept) if self.function else table
        try:
            count, columns, types = self._mapped(table, numbers)
        except (TypeConflictError, MisfitError) as error:
            where = named_rows(rows.start, rows.stop - 1, self.split)
            raise misfit(where, error) from error
        return Result(count, columns, types if count else None, kept, time.monotonic() - began)

    def _calls(self, table: pa.Table, numbers: Any) -> Calls:
        return Calls(table, numbers, self.before, self.arguments, self.split)

    def _passed(self, predicate: Callable[..., Any], table: pa.Table, numbers: Any) -> Integers:
        calls = self._calls(table, numbers)
        if calls.take_values(predicate):
            return np.flatnonzero(list(map(bool, calls.returned(predicate, {}))))
        masks = (calls.mask(*each) for each in calls.results(predicate, {}))
        return np.flatnonzero([is_kept for mask in masks for is_kept in mask])

    def _mapped(
        self, table: pa.Table, numbers: Integers
    ) -> tuple[int, dict[str, Column], MappedTypes | None]:
        outputs = self._outputs(table, numbers)
        present = dict.fromkeys(chain(outputs.passing, chain.from_iterable(outputs.columns)))
        old = () if outputs.are_tables else (name for name in self.before.spec if name in present)
        order = self.columns or dict.fromkeys(chain(old, present))
        if outputs.counts and not order:
            Schema({}).require_storable()
        for each in outputs.columns if self.columns else ():
            require_columns(self.columns or (), [*outputs.passing, *each], "The result")
        absent = dict.fromkeys(outputs.passing, PASSED)
        cells = {
            name: list(map(dict.get, outputs.columns, repeat(name), repeat(absent.get(name))))
            for name in order
        }
        return sum(outputs.counts), *self._columns(cells, outputs, len(numbers))

    def _outputs(self, table: pa.Table, numbers: Integers) -> _Outputs:
        names, count = list(self.before.spec), len(numbers)
        passing = [name for name in names if name not in self.removed]
        if self.function is None:
            return _Outputs([{}], [count], [0], passing)
        calls, outputs = self._calls(table, numbers), _Outputs([], [], [])
        if calls.take_values(self.function):
            returned = calls.returned(self.function, self.keywords)
            if set(map(type, returned)) <= {dict, NoneType}:
                updates = [each or {} for each in returned]
                return _Outputs(updates, [1] * count, list(range(count)), passing)
            results: Iterator[tuple[Call, Any]]
            results = ((Call(range(at, at + 1), {}), each) for at, each in enumerate(returned))
        else:
            results = calls.results(self.function, self.keywords)
        for call, each in results:
            result = calls.columns(call, each, self.removed, names)
            if count := calls.count(call, result):
                if isinstance(result, pa.Table):
                    outputs.are_tables = True
                    result = dict(zip(result.column_names, result.columns, strict=True))
                outputs.columns.append(result)
                outputs.counts.append(count)
                outputs.starts.append(call.rows.start)
        return outputs

    def _columns(
        self, cells: Mapping[str, list[Any]], outputs: _Outputs, input_rows: int
    ) -> tuple[dict[str, Column], MappedTypes | None]:
        """`cells` has an entry for each of the outputs."""
        counts = outputs.counts
        are_passed = {name: [each is PASSED for each in given] for name, given in cells.items()}
        types = self.no_types
        types = types and types.with_columns(cells, (n for n in cells if any(are_passed[n])))
        columns = {}
        for name, given in cells.items():
            is_passed, array = are_passed[name], None
            if not all(is_passed):
                is_new = [not each for each in is_passed]
                new = list(compress(given, is_new)), list(compress(counts, is_new))
                values = _joined(*new, self.arguments.batch_size is not None)
                types, array = self._typed(name, values, types)
            is_whole = array is None and sum(counts) == input_rows
            sources = outputs.sources(is_passed) if any(is_passed) and not is_whole else None
            columns[name] = Column(array, sources)
        return columns, types

    def _typed(
        self, name: str, values: "list[Any] | pa.Array", types: MappedTypes | None
    ) -> tuple[MappedTypes | None, pa.Array]:
        if types is None:
            assert self.features
            return None, _with_feature(name, values, self.features)
        if isinstance(values, list):
            return types.with_values(name, values)
        return types.with_array(name, values)


def misfit(where: str, cause: Exception) -> HfxError:
    return HfxError(
        f"In the result for {where}, {cause}. Nothing was changed. Make the values one type, or "
        "give features= that hold them."
    )


def _joined(given: list[Any], counts: list[int], is_batched: bool) -> "list[Any] | pa.Array":
    """The values of several calls. As Arrow if they all are that."""
    arrow = pa.Array | pa.ChunkedArray
    if not (is_batched or any(issubclass(each, arrow) for each in set(map(type, given)))):
        return given
    results = list(zip(given, counts, strict=True))
    if all(isinstance(each, arrow) and len(each) == count for each, count in results):
        with suppress(*REFUSALS):
            chunks = [c for each, _ in results for c in getattr(each, "chunks", [each])]
            return pa.concat_arrays(chunks)
    values: list[Any] = []
    for each, count in results:
        if isinstance(each, arrow):
            each = each.to_pylist() if len(each) == count else [each.to_pylist()]
        elif each is None or not is_batched:
            each = [each] * count
        values.extend(each)
    return values


def _unpickled(data: bytes) -> Transform:
    return Transform(*pickle.loads(data))


class Caller:
    """Runs a transform at once."""

    # How many tables may be under way.
    depth = 1

    def submit(self, transform: Transform, table: pa.Table, rows: range) -> "Future[Result]":
        (future := Future[Result]()).set_result(transform(table, rows))
        return future


class _Processes(Caller):
    """Gives each process a table to work on, and one to go on with."""

    def __init__(self, pool: ProcessPoolExecutor, count: int) -> None:
        self._pool, self.depth = pool, 2 * count

    def submit(self, transform: Transform, table: pa.Table, rows: range) -> "Future[Result]":
        return self._pool.submit(_run, transform.split, Packed([table]), rows)


@contextmanager
def caller_for(transforms: Sequence[Transform], count: int | None) -> Iterator[Caller]:
    """Enter it before an export begins, so that no child inherits its locks."""
    if count is None:
        yield Caller()
        return
    # As bytes even for a fork, so that what works here works on every system.
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(pickle.dumps(transforms),))
    is_done = False
    try:
        pool.submit(int).result()
        yield _Processes(pool, count)
        is_done = True
    except BrokenProcessPool as error:
        raise HfxError(
            "A process that ran the function has died, so nothing was changed. It may have run "
            "out of memory: lower num_proc or batch_size. Without num_proc, its error shows."
        ) from error
    finally:
        pool.shutdown(wait=is_done, cancel_futures=True)


def _start(transforms: bytes) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent reports an interrupt.
    Thread(target=_end_with_parent, daemon=True).start()
    _transforms.update((each.split, each) for each in pickle.loads(transforms))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(split: str, table: Packed, rows: range) -> Result:
    return _transforms[split](table(), rows)
