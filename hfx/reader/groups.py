"""Row groups that a dataset shows just as hfx stored them, so that they can be copied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from hfx.parquet.join import Chunk
from hfx.parquet.read import damage_explained
from hfx.reader.shard import Shard


@dataclass(frozen=True)
class StoredGroup:
    """One row group of a sealed shard."""

    shard: Shard
    index: int
    # Its place among the rows of whatever shows it.
    rows: range
    # The columns that are shown unchanged, each with its name in the shard.
    names: Mapping[str, str]

    def moved(self, distance: int) -> "StoredGroup":
        return replace(self, rows=range(self.rows.start + distance, self.rows.stop + distance))

    def only(self, names: Sequence[str]) -> "StoredGroup":
        return replace(self, names={name: self.names[name] for name in names})

    def chunks(self) -> dict[str, list[Chunk]] | None:
        """Of each column's leaves, checked for damage. None if a page index is unusable."""
        footer = self.shard.footer()
        leaves = {name: footer.columns[stored].numbers for name, stored in self.names.items()}
        numbers = tuple(sorted({number for each in leaves.values() for number in each}))
        if len(pages := self.shard.pages(self.index, numbers)) < len(numbers):
            return None
        ranges = [(pages[number].chunk.start, pages[number].chunk.stop) for number in numbers]
        data = dict(zip(numbers, self.shard.read(ranges), strict=True))
        structs = footer.chunk_structs[self.index]
        with damage_explained(self.shard.file):
            return {
                name: [Chunk.copied(structs[n], pages[n], data[n]) for n in own]
                for name, own in leaves.items()
            }


def runs_by_shard(groups: Sequence[StoredGroup]) -> Iterator[range]:
    """The rows that neighbouring groups of one shard cover."""
    for _, run in groupby(groups, lambda group: group.shard):
        same = list(run)
        yield range(same[0].rows.start, same[-1].rows.stop)
