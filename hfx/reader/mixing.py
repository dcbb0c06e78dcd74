"""Concatenate open datasets on both axes, also with others, and leave their rows where they are."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, wraps
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features
from datasets.table import ConcatenationTable, InMemoryTable, list_table_cache_files

from hfx.data.batches import HeldRows, Rows, by_run, in_any_order
from hfx.data.build import without_columns
from hfx.data.reshape import Integers, conform_table
from hfx.reader import compat
from hfx.reader.ahead import numbers_in
from hfx.reader.shard import StoredGroup
from hfx.reader.stored import RowSource, StoredSplit
from hfx.reader.table import LazyTable


class _Mix(RowSource):
    """Rows that come from other lazy tables."""

    def __init__(self, members: Sequence[LazyTable]) -> None:
        self.members = members
        self.is_scattered = any(member.is_scattered for member in members)
        self._selected: dict[tuple[int, tuple[str, ...]], LazyTable | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.members,)

    @cached_property
    def splits(self) -> list[StoredSplit]:
        return list(dict.fromkeys(split for member in self.members for split in member.splits))

    @property
    def mapped_files(self) -> list[str]:
        return [file for member in self.members for file in member.source.mapped_files]

    def bytes_of(self, names: Sequence[str]) -> int:
        chosen = (self._columns(number, names) for number in range(len(self.members)))
        return sum(member.nbytes for member in chosen if member is not None)

    def is_remote(self, name: str) -> bool:
        return any(name in each.column_names and each.is_remote(name) for each in self.members)

    def _columns(self, number: int, names: Sequence[str]) -> LazyTable | None:
        """A member with those of the columns that it has."""
        if (key := (id(member := self.members[number]), tuple(names))) not in self._selected:
            own = set(member.column_names)
            present = [name for name in names if name in own]
            self._selected[key] = member.select(present) if present else None
        return self._selected[key]


class _Stacked(_Mix):
    """Tables one below the other. A column that one lacks is null there."""

    def __init__(self, members: Sequence[LazyTable]) -> None:
        super().__init__(members)
        self._starts = list(accumulate(map(len, members), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        def read(ascending: Rows) -> list[pa.RecordBatch]:
            batches = []
            for number, own in by_run(ascending, self._starts):
                if (member := self._columns(number, schema.names)) is None:
                    batches += conform_table(without_columns(len(own)), schema).to_batches()
                else:
                    batches += conform_table(member.read(own, may_keep), schema).to_batches()
            return batches

        return in_any_order(read, rows, schema)

    def origin_of(self, rows: Rows) -> tuple[StoredSplit, Rows] | None:
        """Rows that were added to those of one split are left out."""
        rows = np.asarray(rows, np.int64)
        origins = (member.origin_of(rows[:0]) for member in self.members if member.splits)
        if len(self.splits) > 1 or not all(origins):
            return None
        from_one = self.addresses(rows, {self.splits[0]: 1})  # Added rows get zero.
        return self.splits[0], from_one[from_one > 0] - 1

    def addresses(self, rows: Integers, starts: Mapping[StoredSplit, int]) -> Integers:
        found = np.empty_like(rows)
        for member, (start, stop) in zip(self.members, pairwise(self._starts), strict=True):
            if (is_own := (rows >= start) & (rows < stop)).any():
                found[is_own] = member.addresses(rows[is_own] - start, starts)
        return found

    def groups(self, rows: range, names: Sequence[str]) -> list[StoredGroup]:
        found = []
        for number, own in by_run(rows, self._starts):
            if (member := self._columns(number, names)) is not None:
                found += [group.moved(self._starts[number]) for group in member.groups(own)]
        return found


class _Joined(_Mix):
    """Tables side by side."""

    def __len__(self) -> int:
        return len(self.members[0])

    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        columns: dict[str, pa.ChunkedArray] = {}
        for number in range(len(self.members)):
            if (member := self._columns(number, schema.names)) is not None:
                table = member.read(rows, may_keep)
                columns |= zip(table.column_names, table.columns, strict=True)
        return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)

    def origin_of(self, rows: Rows) -> tuple[StoredSplit, Rows] | None:
        first, *others = (member for member in self.members if member.splits)
        return None if others else first.origin_of(rows)

    def addresses(self, rows: Integers, starts: Mapping[StoredSplit, int]) -> Integers:
        return self.members[self._largest].addresses(rows, starts)

    def groups(self, rows: range, names: Sequence[str]) -> list[StoredGroup]:
        member = self._columns(self._largest, names)
        return [] if member is None else member.groups(rows)

    @cached_property
    def _largest(self) -> int:
        """The number of the member that has the most in stores."""
        return int(np.argmax([member.nbytes if member.splits else -1 for member in self.members]))


class _Ordered(_Mix):
    """The rows of one table that a shuffle, select or filter has chosen."""

    def __init__(self, members: Sequence[LazyTable], order: Any) -> None:
        super().__init__(members)
        self.is_scattered, self._order = True, order

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ordered, (self.members, self._order)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def mapped_files(self) -> list[str]:
        return [*super().mapped_files, *list_table_cache_files(self._order)]

    def bytes_of(self, names: Sequence[str]) -> int:
        return super().bytes_of(names) * len(self) // len(self.members[0])

    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        member = self._columns(0, schema.names)
        assert member is not None
        return member.read(self._numbers(rows), may_keep)

    def origin_of(self, rows: Rows) -> tuple[StoredSplit, Rows] | None:
        return self.members[0].origin_of(self._numbers(rows))

    def addresses(self, rows: Integers, starts: Mapping[StoredSplit, int]) -> Integers:
        return self.members[0].addresses(np.asarray(self._numbers(rows)), starts)

    def _numbers(self, rows: Rows) -> Rows:
        if isinstance(rows, range):
            return numbers_in(self._order, rows.start, rows.stop)
        numbers: Rows = self._held.take(rows).column(0).to_numpy().astype(np.int64)
        return numbers

    @cached_property
    def _held(self) -> HeldRows:
        return HeldRows(self._order.to_batches(), self._order.schema)


class _Unpacked(RowSource):
    """A table of `datasets`' own, in memory or mapped."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._held: dict[tuple[str, ...], HeldRows] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unpacked, (self._table,)

    def __len__(self) -> int:
        return len(self._table)

    @property
    def mapped_files(self) -> list[str]:
        return list(list_table_cache_files(self._table))

    def bytes_of(self, names: Sequence[str]) -> int:
        return int(self._table.table.select(names).nbytes)

    def read(self, rows: Rows, schema: pa.Schema, may_keep: bool = False) -> pa.Table:
        if (names := tuple(schema.names)) not in self._held:
            chosen = self._table.table.select(names)
            self._held[names] = HeldRows(chosen.to_batches(), chosen.schema)
        return self._held[names].take(rows)


def as_lazy(table: Any) -> LazyTable:
    if isinstance(table, LazyTable):
        return table
    own = InMemoryTable(table) if isinstance(table, pa.Table) else table
    return LazyTable.of(_Unpacked(own), table.schema)


def _members(kind: type[_Mix], tables: Iterable[Any]) -> list[LazyTable]:
    """A mix of the same kind gives its own, so that adding in a loop nests no deeper."""
    found: list[LazyTable] = []
    for table in map(as_lazy, tables):
        source = table.source
        found += source.members if isinstance(source, kind) and table.is_whole else [table]
    return found


def _concatenated(stock: Callable[..., Any]) -> Any:
    @wraps(stock)
    def from_tables(cls: Any, tables: Sequence[Any], axis: int = 0) -> Any:
        if not any(isinstance(table, LazyTable) for table in tables):
            return stock(cls, tables, axis)
        # `datasets` works out the columns, and refuses what does not fit together.
        no_rows = [pa.Table.from_batches([], table.schema) for table in tables]
        schema = stock(cls, no_rows, axis).schema
        if axis == 0:
            return LazyTable.of(_Stacked(_members(_Stacked, filter(len, tables))), schema)
        if any(len(one) != len(other) for one, other in pairwise(tables)):
            raise ValueError(
                "Failed to concatenate on axis=1 because tables don't have the same number of rows"
            )
        return LazyTable.of(_Joined(_members(_Joined, tables)), schema)

    return classmethod(from_tables)


def _with_order_inside(dataset: Dataset) -> Dataset:
    """The same rows without a table of row numbers, for which `datasets` would copy them."""

    def ordered(table: Any, order: Any) -> Any:
        if not len(order):
            return InMemoryTable(pa.Table.from_batches([], table.schema))
        return LazyTable.of(_Ordered([as_lazy(table)], order), table.schema)

    return compat.without_indices(dataset, ordered)


def _side_by_side(datasets: Sequence[Dataset]) -> list[Dataset]:
    is_lazy = any(isinstance(dataset.data, LazyTable) for dataset in datasets)
    return list(map(_with_order_inside, datasets) if is_lazy else datasets)


def _without_a_copy(method: Callable[..., Any], is_needed: Callable[[Dataset], bool]) -> Any:
    @wraps(method)
    def wrapped(self: Dataset, *arguments: Any, **options: Any) -> Any:
        is_lazy = isinstance(self.data, LazyTable) and is_needed(self)
        return method(_with_order_inside(self) if is_lazy else self, *arguments, **options)

    return wrapped


def _with_lazy_chats(stock: Callable[..., Dataset]) -> Any:
    """Chats mix with those that call tools as `List(Json())`, a cast that cannot fail."""

    @wraps(stock)
    def cast_column(self: Dataset, column: str, feature: Any, *rest: Any, **options: Any) -> Any:
        if isinstance(self.data, LazyTable) and column in self.features and not (rest or options):
            features = Features({**self.features, column: feature})
            old, new = self.data.field(column).type, features.arrow_schema.field(column).type
            is_chat = pa.types.is_list(old) and pa.types.is_struct(old.value_type)
            if is_chat and pa.types.is_list(new) and isinstance(new.value_type, pa.JsonType):
                return compat.with_features(self, features)
        return stock(self, column, feature, *rest, **options)

    return cast_column


Dataset.cast_column = _with_lazy_chats(Dataset.cast_column)
ConcatenationTable.from_tables = _concatenated(ConcatenationTable.from_tables.__func__)
Dataset.add_column = _without_a_copy(Dataset.add_column, lambda dataset: True)
Dataset.unique = _without_a_copy(Dataset.unique, lambda dataset: len(dataset) != len(dataset.data))
compat.prepare_joins(_side_by_side)
