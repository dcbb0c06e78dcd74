"""Call a user's function on some rows, with the arguments and meaning that `Dataset.map` has."""

import asyncio
import copy
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets.formatting import format_table, get_formatter
from datasets.formatting.formatting import LazyDict

from hfx.common.errors import HfxError
from hfx.data.infer import is_image
from hfx.data.schema import Schema
from hfx.data.spec import has_media

# As many as `datasets` awaits at once.
CALLS_AT_ONCE = 1000

# Stands for the input's own values.
PASSED: Any = object()


@dataclass(frozen=True)
class Arguments:
    """How a function is called."""

    # None for one row at a time.
    batch_size: int | None
    with_indices: bool
    input_columns: Sequence[str] | None
    # Those of `get_formatter`.
    format: Mapping[str, Any]


class Call(NamedTuple):
    """What a function is given at once."""

    # Among the rows of its table.
    rows: range
    inputs: Any


class Calls:
    """One function's calls on one table."""

    def __init__(
        self, table: pa.Table, numbers: Sequence[int], schema: Schema, how: Arguments, split: str
    ) -> None:
        """`numbers` are those of its rows in the dataset."""
        self._table, self._numbers, self._how, self._split = table, numbers, how, split
        self._formatter = get_formatter(features=schema.features, **how.format)
        self._is_python = how.format["format_type"] is None
        self._columns = {
            name: _Cells(table.select([name]), self._formatter, has_media(schema.spec[name]))
            for name in table.column_names
        }

    def results(
        self, function: Callable[..., Any], keywords: Mapping[str, Any]
    ) -> Iterator[tuple[Call, Any]]:
        step, count = self._how.batch_size or 1, len(self._numbers)
        spans = (range(start, min(count, start + step)) for start in range(0, count, step))
        calls = (Call(rows, self._inputs(rows)) for rows in spans)
        if inspect.iscoroutinefunction(function):
            gathered = self._awaited(function, keywords, list(calls))
            yield from asyncio.run_coroutine_threadsafe(gathered, _loop(os.getpid())).result()
            return
        for call in calls:
            try:
                yield call, function(*self._positional(call), **keywords)
            except Exception as error:
                raise self._failure(call, error) from error

    def take_values(self, function: Callable[..., Any]) -> bool:
        """Whether a function gets one row's plain values, which `returned` passes far faster."""
        how = self._how
        is_plain = self._is_python and how.batch_size is None and bool(how.input_columns)
        has_media = any(column.is_media for column in self._columns.values())
        return is_plain and not (has_media or inspect.iscoroutinefunction(function))

    def returned(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> list[Any]:
        rows, found = range(len(self._numbers)), []
        given = [self._columns[name].values(rows) for name in self._how.input_columns or ()]
        given += [list(map(int, self._numbers))] if self._how.with_indices else []
        try:
            for values in zip(*given, strict=True):
                found.append(function(*values, **keywords))
        except Exception as error:
            raise self._failure(Call(rows[len(found) :][:1], {}), error) from error
        return found

    def mask(self, call: Call, result: Any) -> list[bool]:
        """What a predicate has said of each row."""
        with self._explained(call):
            if self._how.batch_size is None:
                return [bool(result)]
            given = result.to_pylist() if isinstance(result, pa.Array | pa.ChunkedArray) else result
            if isinstance(given, Mapping) or len(given) != len(call.rows):
                raise ValueError(f"A filter must return {len(call.rows):,} truth values for them.")
            return list(map(bool, given))

    def columns(self, call: Call, result: Any, removed: Sequence[str], names: Sequence[str]) -> Any:
        """A table, or the result by column with PASSED for those of `names` that it leaves."""
        inputs, is_lazy = call.inputs, isinstance(call.inputs, LazyDict)
        if result is not None and not isinstance(result, Mapping):
            with self._explained(call):
                return _as_table(result)
        is_update = isinstance(inputs, Mapping) or result is None
        merged = dict.fromkeys(names if is_update else (), PASSED)
        if is_lazy and result is not None:  # The function may have changed what it was given.
            merged = {name: merged.get(name) for name in inputs} | _touched(inputs)
        new = _touched(result) if isinstance(result, LazyDict) else result or {}
        for name in removed:
            merged.pop(name, None)
            if isinstance(result, LazyDict):
                new.pop(name, None)
        merged.update(new)
        for name in inputs.shown.keys() & merged.keys() if is_lazy else ():
            merged[name] = self._columns[name].unless_same(merged[name], call.rows, inputs)
        return merged

    def count(self, call: Call, columns: Any) -> int:
        """The rows that a result has."""
        if self._how.batch_size is None and isinstance(columns, dict):
            return 1
        if isinstance(columns, pa.Table):
            counts = {"": len(columns)} | ({} if self._how.batch_size else {"the input": 1})
        else:
            with self._explained(call):
                counts = {name: _length(name, each, call) for name, each in columns.items()}
        if len(set(counts.values())) > 1:
            lengths = ", ".join(f"{name or 'the result'} has {n:,}" for name, n in counts.items())
            raise HfxError(
                f"For {self._named(call.rows)}, the columns differ in their number of values: "
                f"{lengths}. To change the number of rows, pass batched=True, and name the "
                "columns that the function does not return in remove_columns."
            )
        return next(iter(counts.values()), len(call.rows))

    def _named(self, rows: range) -> str:
        return named_rows(self._numbers[rows.start], self._numbers[rows.stop - 1], self._split)

    def _inputs(self, rows: range) -> Any:
        how, is_row = self._how, self._how.batch_size is None
        if not self._is_python:
            key, table = 0 if is_row else range(len(rows)), self._table[rows.start : rows.stop]
            return format_table(table, key, self._formatter, how.input_columns)
        inputs = _Inputs(self._columns, rows, is_row)
        return inputs if how.input_columns is None else {n: inputs[n] for n in how.input_columns}

    def _positional(self, call: Call) -> list[Any]:
        names = self._how.input_columns
        given = [call.inputs] if names is None else [call.inputs[name] for name in names]
        if self._how.with_indices:
            numbers = list(map(int, self._numbers[call.rows.start : call.rows.stop]))
            given.append(numbers if self._how.batch_size else numbers[0])
        return given

    async def _awaited(
        self, function: Callable[..., Any], keywords: Mapping[str, Any], calls: Iterable[Call]
    ) -> list[tuple[Call, Any]]:
        async def one(call: Call) -> tuple[Call, Any]:
            with self._explained(call):
                return call, await function(*self._positional(call), **keywords)

        tasks = [asyncio.ensure_future(one(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    @contextmanager
    def _explained(self, call: Call) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise self._failure(call, error) from error

    def _failure(self, call: Call, error: Exception) -> HfxError:
        return HfxError(
            f"The function failed on {self._named(call.rows)}, so nothing was changed. "
            f"{type(error).__name__}: {error}"
        )


def named_rows(first: int, last: int, split: str) -> str:
    rows = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
    return f"{rows} of split {split!r}"


class _Cells:
    """One column as Python values. Media is decoded only as it is asked for."""

    def __init__(self, column: pa.Table, formatter: Any, is_media: bool) -> None:
        self._column, self._formatter, self.is_media = column, formatter, is_media
        self._name, own = column.field(0).name, column.field(0).type
        self._is_flat = not (pa.types.is_nested(own) or isinstance(own, pa.BaseExtensionType))

    def values(self, rows: range) -> list[Any]:
        if self.is_media:
            return list(self._formatter.format_column(self._column[rows.start : rows.stop]))
        return self._all[rows.start : rows.stop]

    def unless_same(self, given: Any, rows: range, inputs: "_Inputs") -> Any:
        """PASSED for what was only looked at. Encoding a decoded JPEG again would change it."""
        if not (self._is_flat or self.is_media):
            return given
        cells, shown = [given] if inputs.is_row else given, inputs.shown[self._name]
        if not (isinstance(cells, list) and len(cells) == len(shown)):
            return given
        same = list(map(operator.is_, cells, shown))
        if self.is_media and any(same):  # It may have been drawn on.
            same = list(map(operator.and_, same, map(_are_equal, cells, self.values(rows))))
            if any(same) and not all(same):
                stored = self._column[rows.start : rows.stop].column(0).to_pylist()
                return [stored[at] if same[at] else cell for at, cell in enumerate(cells)]
        return PASSED if all(same) else given

    @cached_property
    def _all(self) -> list[Any]:
        return list(self._formatter.format_column(self._column))


class _Inputs(LazyDict):  # type: ignore[misc]
    """A row or a batch. A column is converted for all rows of its table at once."""

    def __init__(self, columns: Mapping[str, _Cells], rows: range, is_row: bool) -> None:
        self._columns, self._rows, self.is_row = columns, rows, is_row
        self.data, self.keys_to_format = dict.fromkeys(columns), set(columns)
        # The values that the function has been given.
        self.shown: dict[str, list[Any]] = {}

    def format(self, key: str) -> Any:
        self.shown[key] = values = self._columns[key].values(self._rows)
        return values[0] if self.is_row else list(values)

    def copy(self) -> "_Inputs":
        return copy.copy(self)


def _touched(lazy: Any) -> dict[str, Any]:
    return {name: each for name, each in lazy.data.items() if name not in lazy.keys_to_format}


def _are_equal(one: Any, other: Any, is_nested: bool = False) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and _are_equal(list(one.values()), list(other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_are_equal, one, other, repeat(True)))
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    is_comparable = is_image(one) or isinstance(one, str | bytes | int | float | None)
    return bool(one == other) if is_comparable else not is_nested  # A decoder cannot be changed.


def _as_table(result: Any) -> pa.Table:
    if not hasattr(result, "__arrow_c_stream__"):
        raise TypeError(f"It must return a dict, a table or None, not {type(result).__name__}.")
    return pa.table(result)


def _length(name: str, values: Any, call: Call) -> int:
    if values is PASSED:
        return len(call.rows)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
        raise TypeError(f"With batched=True, {name!r} must be a list, not {type(values).__name__}.")
    return len(values)


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since clients bind to theirs. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="hfx-io-async", daemon=True).start()
    return loop
