"""A filter and a function as one step from Arrow to Arrow, which can run in any process."""

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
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
from hfx.sources.mapped.calls import PASSED, Arguments, Calls, named_rows
from hfx.sources.mapped.types import MappedTypes, with_feature

_NEW = -1


class Column(NamedTuple):
    """One column of a result."""

    # The new ones. None if all are the input's.
    values: pa.Array | None
    # For each row, the input's row that it takes its value from, or -1 for the next new value.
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
        masks = (calls.mask(*each) for each in calls.results(predicate, {}))
        return np.flatnonzero([is_kept for mask in masks for is_kept in mask])

    def _mapped(
        self, table: pa.Table, numbers: Integers
    ) -> tuple[int, dict[str, Column], MappedTypes | None]:
        names, results, counts, starts = list(self.before.spec), [], [], []
        if self.function is None:
            results = [{name: PASSED for name in names if name not in self.removed}]
            counts, starts = [len(numbers)], [0]
            require_columns(self.columns or (), results[0])
        else:
            calls = self._calls(table, numbers)
            for call, returned in calls.results(self.function, self.keywords):
                result = calls.columns(call, returned, self.removed, names)
                if count := calls.count(call, result):
                    if isinstance(result, pa.Table):
                        names = [] if not results else names
                        result = dict(zip(result.column_names, result.columns, strict=True))
                    require_columns(self.columns or (), result, "The function's result")
                    results.append(result)
                    counts.append(count)
                    starts.append(call.rows.start)
        present = dict.fromkeys(name for result in results for name in result)
        order = self.columns or dict.fromkeys([*(n for n in names if n in present), *present])
        if results and not order:
            Schema({}).require_storable()
        cells = {name: [each.get(name) for each in results] for name in order}
        return sum(counts), *self._columns(cells, counts, starts)

    def _columns(
        self, cells: Mapping[str, list[Any]], counts: list[int], starts: list[int]
    ) -> tuple[dict[str, Column], MappedTypes | None]:
        """`cells` has an entry for each call, whose rows `counts` and `starts` describe."""
        are_passed = {name: [each is PASSED for each in given] for name, given in cells.items()}
        types = self.no_types
        types = types and types.with_columns(cells, (n for n in cells if any(are_passed[n])))
        columns = {}
        for name, given in cells.items():
            if all(is_passed := are_passed[name]):
                columns[name] = Column(None)
                continue
            new = [pair for pair in zip(given, counts, strict=True) if pair[0] is not PASSED]
            values, sources = _joined(new, self.arguments.batch_size is not None), None
            if types is None:
                assert self.features
                array = with_feature(name, values, self.features)
            elif isinstance(values, list):
                types, array = types.with_values(name, values)
            else:
                types, array = types.with_array(name, values)
            if any(is_passed):
                shifts = np.array(starts) - np.cumsum([0, *counts[:-1]])
                own = np.arange(sum(counts)) + np.repeat(shifts, counts)
                sources = np.where(np.repeat(is_passed, counts), own, _NEW)
            columns[name] = Column(array, sources)
        return columns, types


def misfit(where: str, cause: Exception) -> HfxError:
    return HfxError(
        f"In the result for {where}, {cause}. Nothing was changed. Make the values one type, or "
        "give features= that hold them."
    )


def _joined(results: list[tuple[Any, int]], is_batched: bool) -> "list[Any] | pa.Array":
    """The values of several calls, each with their number. As Arrow if they all are that."""
    arrow = pa.Array | pa.ChunkedArray
    if not any(isinstance(each, arrow) for each, _ in results) and not is_batched:
        return [each for each, _ in results]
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
