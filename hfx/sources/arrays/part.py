"""Read episodes as rows, whole or step by step."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from hfx.common.text import fingerprint
from hfx.reader.episodes.roles import ID
from hfx.sources.arrays.rows import RowForm, Run
from hfx.sources.arrays.tree import Tree
from hfx.sources.base import Batch, Part, ReadContext
from hfx.stores.base import File

Opener = Callable[[], AbstractContextManager[Tree]]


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
