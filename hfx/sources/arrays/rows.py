"""The columns that the episodes of a split share, and one episode's rows in them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.common.text import size
from hfx.data.schema import Schema
from hfx.data.spec import value
from hfx.reader.episodes.roles import ID, NEXT, STEP, Names, Roles
from hfx.sources.arrays.columns import AttributeColumn, Column
from hfx.sources.arrays.layouts import Episode
from hfx.sources.arrays.tree import Tree, join

# Arrow counts the values of a column in 31 bits, and Parquet the bytes of a page.
_LARGEST_ROW = 2 * 10**9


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
