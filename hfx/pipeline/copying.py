"""Decide what need not be encoded again: some columns of a row group, or a whole shard."""

from collections.abc import Iterable, Iterator

from hfx.data.spec import has_media
from hfx.format.manifest import StoredFile
from hfx.pipeline.tasks import Task, UploadedFile
from hfx.sources.rows import Rows

# Smaller groups are better joined with their neighbours.
_WORTH_COPYING = 1 << 20


def with_copyable_unread(rows: Rows, task: Task) -> Rows:
    """The same rows, with those unread columns decoded that this task must encode anew."""
    if not rows.unread:
        return rows
    if rows.nbytes < _WORTH_COPYING and not _shard_of(rows, task):
        return rows.decoded()
    group, export = rows.unread.group, task.export
    footer, folder = group.shard.footer(), group.shard.file.folder
    # Decoding checks that the media of others names no local files.
    is_trusted = folder.is_local or folder.address == export.store.address

    def is_copyable(name: str) -> bool:
        spec, stored = rows.schema.stored_spec[name], group.names[name]
        codecs = {footer.chunks[group.index][n].codec for n in footer.columns[stored].numbers}
        return (
            spec == footer.schema.spec[stored]
            and (is_trusted or not has_media(spec))
            and export.encoder.could_have_written(spec, codecs, folder.deduplicates)
        )

    return rows.decoded([name for name in group.names if not is_copyable(name)])


def with_kept_shards(groups: Iterable[Rows], task: Task) -> Iterator[Rows | UploadedFile]:
    """The destination's own shards stand for groups that are all of one, and in order."""
    held: list[Rows] = []  # Unread rows take next to no memory.
    for rows in groups:
        old, index = _shard_of(rows, task), rows.unread and rows.unread.group.index
        if held and not (old is _shard_of(held[0], task) and index == len(held)):
            yield from held
            held = []
        if old and index == len(held):
            held.append(rows)
            if sum(each.length for each in held) == old.rows:
                yield UploadedFile(old, {}, rows.schema)
                held = []
        else:
            yield rows
        del rows
    yield from held


def _shard_of(rows: Rows, task: Task) -> StoredFile | None:
    """The destination's shard of which they are a group, with every column as it is there."""
    if not rows.unread:
        return None
    shard, names = rows.unread.group.shard, rows.unread.group.names
    old = task.old_shards.get(shard.file.name)
    if not old or old.footer != shard.digest:
        return None
    shown = [(name, names.get(name)) for name in rows.schema.spec]
    return old if shown == [(name, name) for name in shard.footer().columns] else None
