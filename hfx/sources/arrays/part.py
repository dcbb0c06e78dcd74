"""Read episodes as rows, whole or step by step."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import fingerprint
from hfx.data.schema import Schema
from hfx.sources.arrays.columns import AttributeColumn, Column
from hfx.sources.arrays.layouts import Episode
from hfx.sources.arrays.tree import Tree, join
from hfx.sources.base import Batch, Part, ReadContext
from hfx.stores.base import File

Opener = Callable[[], AbstractContextManager[Tree]]
NEXT, STEP = "next_", "step"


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
            spec[self.step_column] = {"dtype": "int64", "_type": "Value"}
        arrays = self.arrays | self.next_arrays
        return Schema(spec | {name: column.spec(self.by_step) for name, column in arrays.items()})

    def table(self, tree: Tree, episode: Episode, rows: range) -> pa.Table:
        target = dict(zip(self.schema.arrow.names, self.schema.arrow.types, strict=True))
        first = pa.array(np.zeros(len(rows), np.int64))
        columns = {
            name: column.to_arrow(episode.attributes.get(column.name), target[name]).take(first)
            for name, column in self.attributes.items()
        }
        if self.step_column:
            columns[self.step_column] = pa.array(np.arange(rows.start, rows.stop))
        for name, column in (self.arrays | self.next_arrays).items():
            path, leaf = join(episode.group, column.name), episode.leaves.get(column.name)
            offset = (episode.span.start if episode.span else 0) + (name in self.next_arrays)
            if leaf is None:
                columns[name] = pa.nulls(len(rows), target[name])
            elif self.by_step and leaf.shape:
                steps = tree.read(path, slice(offset + rows.start, offset + rows.stop))
                columns[name] = column.to_arrow(steps, target[name])
            else:
                span = (
                    None if episode.span is None else slice(episode.span.start, episode.span.stop)
                )
                whole = column.to_arrow(tree.read(path, span)[None], target[name])
                columns[name] = whole.take(first) if self.by_step else whole
        return pa.Table.from_arrays(list(columns.values()), schema=self.schema.arrow)


class ArrayPart(Part):
    """Some episodes or steps of one container."""

    def __init__(
        self, opener: Opener, form: RowForm, runs: list[Run], name: str, files: Sequence[File]
    ) -> None:
        self._opener, self._form = opener, form
        self.name, self.files = name, files[:1]
        versions = [file.identity for file in files]
        self._version = fingerprint(versions, form.schema.key) if all(versions) else None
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


def row_form(episodes: Sequence[Episode], by_step: bool) -> RowForm:
    arrays = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.leaves):
        leaves = [episode.leaves[name] for episode in episodes if name in episode.leaves]
        arrays[name] = Column.of(name, leaves, is_optional=len(leaves) < len(episodes))
    taken = set(arrays)

    def free(name: str) -> str:
        while name in taken:
            name = f"attrs/{name}"
        taken.add(name)
        return name

    attributes = {
        free(name): AttributeColumn.of(name, (episode.attributes.get(name) for episode in episodes))
        for name in dict.fromkeys(name for episode in episodes for name in episode.attributes)
    }
    longer = {name for episode in episodes if by_step for name in _one_longer(episode)}
    for episode in episodes if longer else ():
        if uneven := (longer & episode.leaves.keys()) - _one_longer(episode):
            raise _not_steps(episode, min(uneven))
    next_arrays = {free(NEXT + name): column for name, column in arrays.items() if name in longer}
    return RowForm(
        by_step, attributes, arrays, next_arrays, free(STEP) if by_step and attributes else None
    )


def runs_of(episodes: Sequence[Episode], by_step: bool) -> list[Run]:
    counts = [_steps(episode) if by_step else 1 for episode in episodes]
    return [
        Run(episode, range(count), episode.weight / count)
        for episode, count in zip(episodes, counts, strict=True)
        if count
    ]


def _steps(episode: Episode) -> int:
    return min((leaf.shape[0] for leaf in episode.leaves.values() if leaf.shape), default=0)


def _one_longer(episode: Episode) -> set[str]:
    steps = _steps(episode)
    lengths = {name: leaf.shape[0] for name, leaf in episode.leaves.items() if leaf.shape}
    for name, length in lengths.items():
        if length > (steps + 1 if steps else 0):
            raise _not_steps(episode, name)
    return {name for name, length in lengths.items() if length > steps}


def _not_steps(episode: Episode, name: str) -> HfxError:
    return HfxError(
        f"{join(episode.group, name)} has {episode.leaves[name].shape[0]:,} rows in an episode of "
        f"{_steps(episode):,} steps, so it cannot be cut into steps. Use --rows episode."
    )
