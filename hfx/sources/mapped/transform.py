"""A filter and a function as one step from Arrow to Arrow, which can run in any process."""

import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, compress, repeat
from types import NoneType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data.build import MisfitError
from hfx.data.infer import REFUSALS
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.data.spec import TypeConflictError
from hfx.sources.columns import require_columns
from hfx.sources.mapped.calls import PASSED, Arguments, Call, Calls, named_rows
from hfx.sources.mapped.types import MappedTypes, with_feature

_NEW = -1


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

    def _outputs(self, table: pa.Table, numbers: Integers) -> "_Outputs":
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
            return None, with_feature(name, values, self.features)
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
