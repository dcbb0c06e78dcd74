"""One split of a source on its way through the stages."""

from dataclasses import dataclass, field, replace
from typing import Any

from hfx.features.schema import Schema
from hfx.format import names
from hfx.format.arrange import Arrival
from hfx.sources.base import Split
from hfx.tasks import Finished, Outcome, Task


@dataclass
class Work:
    split: Split
    # What its own rows need, and what it must be written with to fit among the other splits.
    own: Schema | None
    schema: Schema | None = None
    tasks: list[Task] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    attachments: list[Finished] = field(default_factory=list)

    @property
    def shards(self) -> list[Finished]:
        return [shard for outcome in self.outcomes for shard in outcome.shards]

    @property
    def rows(self) -> int | None:
        counts = [outcome.rows for outcome in self.outcomes if outcome.rows is not None]
        return sum(counts) if counts and len(counts) == len(self.outcomes) else self.split.rows

    def retask(self, **changes: Any) -> None:
        schema = self.schema or Schema({})
        self.tasks = [replace(task, schema=schema, **changes) for task in self.tasks]

    def expected(self) -> Arrival:
        patterns = [] if self.rows == 0 else ["not written yet"]
        features = self.own.spec if self.own else None
        return Arrival(*self.split.key, self.split.append, features, patterns)

    def written(self) -> Arrival:
        rejects = [file for outcome in self.outcomes for file in outcome.rejects]
        return replace(
            self.expected(),
            patterns=names.patterns_for(shard.file.path for shard in self.shards),
            shards=[shard.file for shard in self.shards],
            attachments=[each.file for each in (*self.attachments, *rejects)],
        )
