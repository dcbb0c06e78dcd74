"""Run the pipeline, and tell what it did."""

from collections.abc import Mapping, Sequence

from hfx.api import summary
from hfx.api.export import Export
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.text import listed
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.pipeline.export import Pipeline
from hfx.sources.base import Source
from hfx.stores.base import Removal


def write(
    source: Source,
    snapshot: Snapshot,
    options: Options,
    retired: Sequence[Removal] = (),
    retired_rows: Mapping[Key, int | None] | None = None,
) -> Export:
    """`retired` are files that the export replaces, and `retired_rows` the splits in them."""
    _require_plain_meaning(source, snapshot, retired_rows or {})
    pipeline = Pipeline(source, snapshot, options)
    previous = summary.previous_rows(source, snapshot)
    previous |= {key: rows for key, rows in (retired_rows or {}).items() if rows is not None}
    if options.dry_run:
        return summary.of_plan(source, snapshot, previous, *pipeline.estimate())
    return summary.of_commit(source, snapshot, previous, *pipeline.run(retired), options)


def _require_plain_meaning(source: Source, snapshot: Snapshot, also: Mapping[Key, object]) -> None:
    if source.is_unnamed and not any(split.append for split in source.splits):
        config, name = source.splits[0].key
        there = {split.key for split in snapshot.splits} | also.keys()
        others = sorted(repr(split) for owner, split in there if owner == config and split != name)
        if others and (config, name) in there:
            raise HfxError(
                f"This would replace the split {name!r} in {snapshot.store}, beside "
                f"{listed(others)}. A dataset's own name can mislead, so say which split is meant: "
                f"split={name!r} (--split), or another name."
            )
