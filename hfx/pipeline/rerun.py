"""Tell, by content alone, whether a destination already holds what a call would write."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from io import RawIOBase
from itertools import accumulate, pairwise
from typing import Any

import xxhash

from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.threads import map_io
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import SplitRecord, StoredFile
from hfx.format.operations import Append, Commit, Layout, Operation, Replace
from hfx.format.snapshot import Snapshot
from hfx.format.writers import Intent, OtherWriters, keeper_of_evidence
from hfx.pipeline.runner import Runner
from hfx.pipeline.splits import SplitState
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile
from hfx.pipeline.verify import compare_all, damaged, digest_of
from hfx.sources.base import Attachment, Part, ReadContext, Source
from hfx.sources.parquet import ParquetPart
from hfx.sources.rows import RowRanges, RowReader
from hfx.stores.base import File, Store

# An export that lives lets go of its lock a moment before it drops its intent.
_LAST_STEP_SECONDS = 0.5


class Rerun:
    """A source, and the splits that it would replace."""

    def __init__(
        self, source: Source, snapshot: Snapshot, export: ExportContext, options: Options
    ) -> None:
        self._source, self._snapshot = source, snapshot
        self._export, self._options = export, options
        self._stored = {split.key: split for split in snapshot.splits if not split.foreign}
        # Whether the call could turn out to change nothing.
        self.is_possible = not source.retired and all(
            not split.append
            and (stored := self._stored.get(split.key))
            and stored.details.settings == split.details.settings
            and not stored.details.is_appended
            and all(shard.footer for shard in stored.shards)
            for split in source.splits
        )

    @property
    def checksums(self) -> set[str | None]:
        """Those of the files that a rerun would write again."""
        records = (self._stored[split.key] for split in self._source.splits if self.is_possible)
        return {file.xxh3 for record in records for file in record.files}

    def has_same_values(self, planned: Commit) -> bool:
        """Before any writing. Only rows that are counted and can be read twice are compared."""
        splits = self._source.splits
        if not (self.is_possible and all(each.schema and each.rows is not None for each in splits)):
            return False
        if not self._is_described_alike(planned):
            return False
        pairs = []
        for split, new in zip(splits, planned.operations, strict=True):
            if split.rewrites:
                continue
            record = self._stored[new.key]
            checksums = list(map(_checksum_of, split.attachments_for(self._snapshot, new)))
            if new.rows != record.rows or checksums != _checksums(record.attachments):
                return False
            pairs.append((split, record))
        tasks = (task for split, record in pairs for task in self._comparisons(split.parts, record))
        return not pairs or (self._are_equal(tasks) and self._is_intact())

    def has_same_bytes(self, written: Commit) -> bool:
        """After writing. The same rows and options always give the same shards."""
        return (
            self.is_possible
            and all(
                _checksums([*new.shards, *new.attachments])
                == _checksums(self._stored[new.key].files)
                for new in written.operations
            )
            and self._is_described_alike(written)
            and self._is_intact()
        )

    def keeps_rows(self, new: Operation, state: SplitState) -> bool:
        """Whether shards that are readable by now hold the rows of the split that they replace."""
        old = self._stored.get(new.key)
        if not (old and old.rows == new.rows and old.features == new.features):
            return False
        if not (same := set(_placed(new.shards))) - set(_placed(old.shards)):
            return True
        parts = _parts_of([self._export.file(shard) for shard in state.shards])
        pairs = zip(self._comparisons(parts, old), _placed(old.shards), strict=True)
        return self._are_equal(task for task, shard in pairs if shard not in same)

    def _is_described_alike(self, commit: Commit) -> bool:
        snapshot, source = self._snapshot, self._source
        operations = [
            replace(each, keeps_rows=True) if isinstance(each, Replace) else each
            for each in commit.operations
        ]
        with suppress(HfxError):
            after = Layout(snapshot, replace(commit, operations=operations))
            records = [self._stored[split.key] for split in source.splits]
            return (
                _description(after.splits) == _description(snapshot.splits)
                and snapshot.card.inheriting(source.card) is snapshot.card
                and not any(any(snapshot.disagreements(record)) for record in records)
                and all(
                    snapshot.infos.get(record.card_config, {}).get(key) == text
                    for record in records
                    for key, text in source.about.get(record.config, {}).items()
                    if record.patterns
                )
            )
        return False

    def _comparisons(self, parts: Sequence[Part], record: SplitRecord) -> Iterator[Task]:
        """One for each of the record's shards."""
        schema, ranges = Schema(record.features or {}), RowRanges(parts)
        blank = Task(self._export, record.key, (), schema, None, names.ShardNames("", "", ""), 0, 0)
        edges = pairwise([0, *accumulate(shard.rows or 0 for shard in record.shards)])
        for shard, (start, stop) in zip(record.shards, edges, strict=True):
            stored, parts = [UploadedFile(shard, {}, schema)], ranges.between(start, stop)
            yield replace(blank, parts=parts, size=shard.arrow_bytes, earlier_shards=stored)

    def _are_equal(self, comparisons: Iterable[Task]) -> bool:
        """On a runner of their own, which the first difference stops."""
        with closing(Runner(self._options)) as runner:
            try:
                compare_all(list(comparisons), "Comparing", runner)
            except HfxError:
                log.info("The rows differ from those that are there.")
                return False
        return True

    def _is_intact(self) -> bool:
        files = [file for split in self._source.splits for file in self._stored[split.key].files]
        with suppress(HfxError):
            return not damaged(self._snapshot, files)
        return False


def repeated_append(
    before: Snapshot, export: ExportContext, commit: Commit, states: Sequence[SplitState]
) -> str | None:
    """The export that had added these same rows, and was stopped before it could say so."""
    appends = [each for each in commit.operations if isinstance(each, Append)]
    if commit.retired or len(appends) < len(commit.operations):
        return None
    for stopped in OtherWriters(before, export.id).interrupted([new.key for new in appends]):
        now = Snapshot.read(export.store)  # A compaction may have come between.
        pairs = zip(appends, states, strict=True)
        is_same = stopped.edit is None and all(
            _was_added(now, stopped.id, new, state.shards, export) for new, state in pairs
        )
        if is_same and _stays_silent(stopped, export.store):
            return stopped.id
    return None


def stopped_edits(snapshot: Snapshot, commit: Commit) -> list[Intent]:
    """Those that this edit may repeat: they had landed, and were stopped before they said so."""
    if commit.edit is None:
        return []
    stopped = OtherWriters(snapshot).interrupted([new.key for new in commit.operations])
    return [s for s in stopped if s.edit is not None and _stays_silent(s, snapshot.store)]


def _stays_silent(intent: Intent, store: Store) -> bool:
    time.sleep(_LAST_STEP_SECONDS)
    return any(each.info(names.intent_of(intent.id)) for each in (store, keeper_of_evidence(store)))


def _was_added(
    snapshot: Snapshot, by: str, new: Append, shards: Sequence[UploadedFile], export: ExportContext
) -> bool:
    split = next((split for split in snapshot.splits if split.key == new.key), None)
    if split is None or (rows := split.rows_added_by(by)) is None or len(rows) != new.rows:
        return False
    if set(_placed(new.shards, rows.start)) <= set(_placed(split.shards)):
        return True
    # Another release, other features or a compaction give the same rows other bytes.
    with suppress(HfxError):
        schema = Schema(split.features or {})
        theirs = RowRanges(_parts_of(snapshot.shards_of(split))).between(rows.start, rows.stop)
        ours = _parts_of([export.file(shard) for shard in shards])
        return _digest(theirs, schema) == _digest(ours, schema)
    return False


class _Hashing(RawIOBase):
    """A file that keeps only the checksum of what is written to it."""

    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()

    def write(self, data: Any) -> int:
        self.state.update(data)
        return len(data)


def _checksum_of(attachment: Attachment) -> str:
    attachment.write_to(file := _Hashing())
    return file.state.hexdigest()


def _checksums(files: Iterable[StoredFile]) -> list[str | None]:
    return [file.xxh3 for file in files]


def _placed(shards: Sequence[StoredFile], first_row: int = 0) -> list[tuple[str | None, int]]:
    """Each shard's checksum, and its first row."""
    starts = accumulate((shard.rows or 0 for shard in shards), initial=first_row)
    return list(zip(_checksums(shards), starts, strict=False))


def _parts_of(files: Sequence[File]) -> list[ParquetPart]:
    return map_io(lambda file: ParquetPart(file, "", {}), files)


def _digest(parts: Sequence[Part], schema: Schema) -> str:
    return digest_of(rows.table for rows in RowReader(parts, ReadContext(schema)))


def _description(splits: Sequence[SplitRecord]) -> list[Any]:
    """All but the rows. Touching or moving an input makes no difference."""
    return [
        (
            split.key,
            split.card_key,
            Schema(split.features or {}),
            replace(split.details, inputs=[]),
            [(each.name, each.content) for each in split.details.inputs],
        )
        for split in sorted(splits, key=lambda split: split.config)
    ]
