"""Tell, by content alone, whether a destination already holds what a call would write."""

from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from io import RawIOBase
from itertools import accumulate
from typing import Any

import xxhash

from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.progress import log
from hfx.common.threads import map_io
from hfx.data.compare import Digest
from hfx.data.schema import Schema
from hfx.data.spec import Spec
from hfx.format import names
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.intent import Intent
from hfx.format.manifest import SplitRecord, StoredFile
from hfx.format.snapshot import Snapshot
from hfx.format.writers import OtherWriters
from hfx.pipeline import passes
from hfx.pipeline.checksums import damaged
from hfx.pipeline.runner import Runner
from hfx.pipeline.tasks import ExportContext, Task, UploadedFile
from hfx.sources.base import Attachment, ReadContext, Source, Split
from hfx.sources.parquet import ParquetPart
from hfx.sources.rows import RowRanges, RowReader
from hfx.sources.stored import with_belongings


class Rerun:
    """A source, and the splits that it would replace."""

    def __init__(
        self, source: Source, snapshot: Snapshot, export: ExportContext, options: Options
    ) -> None:
        self._source, self._snapshot = source, snapshot
        self._export, self._options = export, options
        self._stored = {split.key: split for split in snapshot.splits if not split.foreign}
        self.is_possible = all(
            not split.append
            and split.key in self._stored
            and split.details.settings == (stored := self._stored[split.key]).details.settings
            and not stored.details.is_appended
            and all(shard.footer for shard in stored.shards)
            for split in source.splits
        )

    @property
    def checksums(self) -> set[str | None]:
        """Those of the files that a rerun would write again."""
        records = (self._stored[split.key] for split in self._source.splits if self.is_possible)
        return {file.xxh3 for record in records for file in record.files}

    def has_same_values(self, expected: Sequence[NewSplit]) -> bool:
        """Before any writing. Only rows that are counted and can be read twice are compared."""
        splits = self._source.splits
        if not (self.is_possible and all(each.schema and each.rows is not None for each in splits)):
            return False
        pairs = [(split, self._stored[split.key]) for split in splits]
        if not self._is_described_alike(expected) or any(
            split.rows != sum(shard.rows or 0 for shard in record.shards)
            or list(map(_checksum_of, split.attachments)) != _checksums(record.attachments)
            for split, record in pairs
        ):
            return False
        with closing(Runner(self._options)) as runner:
            try:
                tasks = [task for pair in pairs for task in self._comparisons(*pair)]
                passes.compare_all(tasks, "Comparing", runner)
            except HfxError:
                log.info("The rows differ from those that are there.")
                return False
        return self._is_intact()

    def has_same_bytes(self, written: Sequence[NewSplit]) -> bool:
        """After writing. The same rows and options always give the same shards."""
        return (
            self.is_possible
            and all(
                _checksums([*new.shards, *new.attachments])
                == _checksums(self._stored[new.key].files)
                for new in written
            )
            and self._is_described_alike(written)
            and self._is_intact()
        )

    def _is_described_alike(self, new_splits: Sequence[NewSplit]) -> bool:
        snapshot, source = self._snapshot, self._source
        with suppress(HfxError):
            after = SplitAssignment(snapshot, new_splits, source.whole_configs, self._export.id)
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

    def _comparisons(self, split: Split, record: SplitRecord) -> Iterable[Task]:
        schema, ranges = Schema(record.features or {}), RowRanges(split.parts)
        unused = names.ShardNames("", "", "")
        blank = Task(self._export, split.key, (), schema, None, unused, None, split.group_bytes)
        stops = accumulate(shard.rows or 0 for shard in record.shards)
        for shard, stop in zip(record.shards, stops, strict=True):
            parts = ranges.between(stop - (shard.rows or 0), stop)
            stored = [UploadedFile(shard, {}, schema)]
            yield replace(blank, parts=parts, size=shard.arrow_bytes, earlier_shards=stored)

    def _is_intact(self) -> bool:
        files = [file for split in self._source.splits for file in self._stored[split.key].files]
        with suppress(HfxError):
            return not damaged(self._snapshot, files)
        return False


def repeated_append(
    snapshot: Snapshot, export: ExportContext, written: Sequence[NewSplit]
) -> Intent | None:
    """The call that had added these same rows, and was stopped before it could say so."""
    if not all(new.append for new in written):
        return None
    splits = {split.key: split for split in snapshot.splits}

    def was_added_by(intent: Intent, new: NewSplit) -> bool:
        shards = splits[new.key].shards if new.key in splits else []
        theirs = [shard for shard in shards if names.writer_of(shard.path) == intent.id]
        # The same export may have migrated the rows ahead of them, under another token.
        last = [names.token_of(shard.path) for shard in theirs[-1:]]
        theirs = [shard for shard in theirs if names.token_of(shard.path) in last]
        if _checksums(theirs) == _checksums(new.shards):
            return True
        if sum(each.rows or 0 for each in theirs) != sum(each.rows or 0 for each in new.shards):
            return False
        # Another release, or narrower features, give the same rows other bytes.
        with suppress(HfxError):
            schema = Schema(new.features or {})
            return _digest(export, theirs, schema) == _digest(export, new.shards, schema)
        return False

    stopped = OtherWriters(snapshot, export.id).interrupted([new.key for new in written])
    return next((each for each in stopped if all(was_added_by(each, n) for n in written)), None)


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


def _digest(export: ExportContext, shards: Sequence[StoredFile], schema: Schema) -> str:
    digest, parts = Digest(), [ParquetPart(export.file(shard), "", {}) for shard in shards]
    for rows in RowReader(parts, ReadContext(schema)):
        digest.update(rows.table)
    return digest.hexdigest()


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


def rewritten(
    snapshot: Snapshot, records: Sequence[SplitRecord], features: Spec | None = None
) -> Source:
    """The source that replaces these splits by themselves."""
    splits = []
    for record in records:
        parts = map_io(lambda file: ParquetPart(file, file.name, {}), snapshot.shards_of(record))
        schema = Schema(features or snapshot.features_of(record))
        split = Split(*record.key, parts, schema, rewrites=record)
        splits.append(with_belongings(split, snapshot, record))
    size = sum(shard.bytes for record in records for shard in record.shards)
    return Source(splits, stored_bytes=size)
