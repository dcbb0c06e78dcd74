"""The splits of a folder with a card, as a source to store anew."""

import posixpath
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hfx.common.errors import HfxError
from hfx.common.threads import map_io
from hfx.data.schema import Schema
from hfx.data.spec import Spec
from hfx.format import details, inputs
from hfx.format.manifest import SplitRecord
from hfx.format.snapshot import Snapshot
from hfx.sources.base import Attachment, Source, Split
from hfx.sources.parquet.part import ParquetPart
from hfx.stores.base import File


def shards_of(snapshot: Snapshot, record: SplitRecord) -> list[File]:
    if record.patterns and not record.shards:
        raise HfxError(
            f"The card in {snapshot.store} names {record.patterns[0]}, which is missing."
        )
    return [snapshot.file(shard.path) for shard in record.shards]


def with_belongings(split: Split, snapshot: Snapshot, record: SplitRecord) -> Split:
    """The split with all that goes wherever the record's rows go."""
    attachments = [copy_of(snapshot.file(each.path)) for each in record.attachments]
    return replace(
        split,
        attachments=attachments,
        group_bytes=record.details.get(details.GROUP_BYTES, split.group_bytes),
        details=record.details | inputs.as_topic(inputs.records_of(record)),
    )


def rewritten(
    snapshot: Snapshot, records: Sequence[SplitRecord], features: Spec | None = None
) -> Source:
    """The source that replaces these splits by themselves."""
    splits = []
    for record in records:
        parts = map_io(lambda file: ParquetPart(file, file.name, {}), shards_of(snapshot, record))
        schema = Schema(features or snapshot.features_of(record))
        split = Split(*record.key, parts, schema, rewrites=record)
        splits.append(with_belongings(split, snapshot, record))
    size = sum(shard.bytes for record in records for shard in record.shards)
    return Source(splits, stored_bytes=size)


def copy_of(file: File) -> Attachment:
    return Attachment(posixpath.basename(file.name), partial(_copy, file))


def _copy(file: File, to: Any) -> None:
    with file.open() as stream:
        shutil.copyfileobj(stream, to, 1 << 24)
