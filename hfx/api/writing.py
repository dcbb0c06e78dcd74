"""Run the pipeline, and tell what it did."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hfx.api import summary
from hfx.api.export import Export
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.text import listed
from hfx.format.names import Key
from hfx.format.snapshot import Snapshot
from hfx.pipeline import export
from hfx.pipeline.recovery import sweep
from hfx.sources.base import Source
from hfx.stores.base import Removal

_NOTHING_NEW = "There are no new files, so nothing was changed."


def write(
    source: Source,
    snapshot: Snapshot,
    options: Options,
    retired: Sequence[Removal] = (),
    retired_rows: Mapping[Key, int | None] | None = None,
) -> Export:
    """`retired` are files that the export replaces, and `retired_rows` the splits in them."""
    there = [split.key for split in snapshot.splits]
    if not source.splits:
        if not options.dry_run:
            sweep(snapshot, there)
        nothing = summary.of_snapshot(snapshot, [*source.notes, _NOTHING_NEW], source.warnings)
        return replace(nothing, dry_run=options.dry_run)
    doubts = require_plain_meaning(source, {*there, *(retired_rows or ())})
    source = replace(source, warnings=[*source.warnings, *doubts])
    previous = summary.previous_rows(source, snapshot)
    previous |= {key: rows for key, rows in (retired_rows or {}).items() if rows is not None}
    if options.dry_run:
        return summary.of_plan(
            source, snapshot, previous, *export.estimate(source, snapshot, options)
        )
    outcome = export.run(source, snapshot, options, retired)
    return summary.of_commit(source, snapshot, previous, *outcome, options)


def require_plain_meaning(source: Source, there: Collection[Key]) -> list[str]:
    """A split whose name is only a guess replaces none of several. Appending to it is warned of."""
    if not source.is_unnamed:
        return []
    appended = [split for split in source.splits if split.append]
    config, name = (appended or source.splits)[0].key
    others = sorted(repr(split) for owner, split in there if owner == config and split != name)
    if not others or not (appended or (config, name) in there):
        return []
    doubt = (
        f"the split {name!r}, beside {listed(others)}. A dataset's own name can mislead, so say "
        f"which split is meant: split={name!r} (--split), or another name."
    )
    if appended:
        return [f"The rows go to {doubt}"]
    raise HfxError(f"This would replace {doubt}")
