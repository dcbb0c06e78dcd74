"""Tell what a call has done, or would do, as an `Export`."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from hfx.api import stock
from hfx.api.export import Export, SplitSummary
from hfx.common.errors import HfxError
from hfx.common.text import counted, listed, size
from hfx.format import names
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key, label
from hfx.format.snapshot import Snapshot, version_of_export
from hfx.pipeline.export import Outcome
from hfx.pipeline.splits import SplitState
from hfx.sources.base import Source
from hfx.sources.registry import format_of

# None where the rows are not known.
RowCounts = dict[Key, int | None]

_MANY_SHARDS, _SMALL_SHARD = 32, 16_000_000


def of_snapshot(
    snapshot: Snapshot, notes: Sequence[str] = (), warnings: Sequence[str] = ()
) -> Export:
    splits = [split for split in snapshot.splits if not split.foreign]
    return Export(
        snapshot.store.url,
        _keyed(_summary(split, None) for split in splits),
        stock.call_for(snapshot.store, splits or snapshot.splits),
        warnings=list(warnings),
        notes=list(notes),
        open_call=stock.open_call_for(snapshot.store, splits or snapshot.splits),
        version=snapshot.version,
    )


def of_plan(source: Source, snapshot: Snapshot, previous: RowCounts, outcome: Outcome) -> Export:
    summaries, notes = [], [*_notes(source, snapshot, outcome)]
    for split, plan in zip(source.splits, outcome.plans, strict=True):
        rows, before = plan.estimated_rows, previous.get(split.key)
        if split.append and rows is not None:
            rows += before or 0
        summaries.append(SplitSummary(*split.key, rows, plan.shard_bytes, before))
        if inputs := list(dict.fromkeys(part.name for part in split.parts if part.name)):
            notes.append(f"{label(split.key)} <- {listed(inputs, 4)}")
    written = [record for record in outcome.committed.splits if not record.foreign]
    return Export(
        snapshot.store.url,
        _keyed(summaries),
        stock.call_for(snapshot.store, written),
        source.stored_bytes,
        dry_run=True,
        warnings=list(_warnings(source, snapshot, outcome)),
        notes=[*notes, *(f"Would remove {loss.what}." for loss in outcome.losses)],
        open_call=stock.open_call_for(snapshot.store, written),
    )


def of_commit(source: Source, snapshot: Snapshot, previous: RowCounts, outcome: Outcome) -> Export:
    store, splits, states = snapshot.store, outcome.committed.splits, outcome.states
    keys = {split.key for split in source.splits}
    written = [record for record in splits if record.key in keys]
    warnings = [
        *_warnings(source, snapshot, outcome),
        *_hidden_by(snapshot, splits),
        *stock.path_warnings(store),
        *_unlike_the_source(states, written),
    ]
    notes = [
        *_notes(source, snapshot, outcome),
        *(f"Removed {loss.what}." for loss in outcome.losses),
        *_on_loading(source, splits, written),
    ]
    if reused := sum(result.reused for state in states for result in state.written):
        notes.append(f"Resumed: {counted(reused, 'shard')} of an interrupted run were reused.")
    if skipped := sum(state.skipped for state in states):
        pairs = (pair for state in states for pair in zip(state.tasks, state.written, strict=True))
        kept = listed((str(task.rejects_path) for task, result in pairs if result.skipped), 3)
        warnings.append(f"Skipped {counted(skipped, 'bad line')}, kept in {kept}.")
    return Export(
        store.url,
        _keyed(_summary(record, previous.get(record.key)) for record in written),
        stock.call_for(store, written),
        source.stored_bytes,
        skipped,
        warnings=warnings,
        notes=notes,
        open_call=stock.open_call_for(store, written),
        version=version_of_export(splits),
    )


def previous_rows(source: Source, snapshot: Snapshot) -> RowCounts:
    """To be asked before the commit, which removes the files that some counts come from."""
    counts: RowCounts = {}
    keys = {split.key for split in source.splits}
    for split in snapshot.splits:
        if split.key in keys:
            with suppress(HfxError):
                counts[split.key] = snapshot.rows_of(split)
    appended = {split.key for split in source.splits if split.append}
    # A saved split that is appended to is migrated first, by the same call.
    counts |= {s.key: s.rows for s in source.splits if s.key in appended and not s.append}
    return counts | {key: rows for key, rows in source.retired_splits.items() if rows is not None}


def _keyed(summaries: Iterable[SplitSummary]) -> dict[str, SplitSummary]:
    return {label((split.config, split.name)): split for split in summaries}


def _summary(record: SplitRecord, previous_rows: int | None) -> SplitSummary:
    sizes = tuple(shard.bytes for shard in record.shards)
    return SplitSummary(*record.key, record.rows, sizes, previous_rows)


def _warnings(source: Source, snapshot: Snapshot, outcome: Outcome) -> Iterator[str]:
    yield from (*source.warnings, *outcome.committed.warnings, *_type_warnings(outcome.states))
    name = posixpath.basename(snapshot.store.address)
    if not snapshot.marker and format_of(name):
        yield f"{name} is named like a file, but an export is always a folder of Parquet shards."


def _notes(source: Source, snapshot: Snapshot, outcome: Outcome) -> Iterator[str]:
    yield from (*source.notes, *_type_notes(outcome.states))
    yield from (*outcome.committed.notes, *snapshot.store.notes)


def _unlike_the_source(
    states: Sequence[SplitState], written: Sequence[SplitRecord]
) -> Iterator[str]:
    records = {record.key: record for record in written}
    for state in states:
        split, record, own = state.split, records[state.split.key], state.own_schema
        name, rows = label(split.key), state.rows or 0
        absent = [repr(each) for each in record.features or {} if own and each not in own.spec]
        if split.append and rows and absent:
            yield f"The new rows of {name!r} lack {listed(absent)}: now null."
        if 0 < rows < (split.settings.num_shards or 0) and not split.old_shards:
            shards = counted(rows, "shard")
            yield f"Split {name!r} has too few rows for num_shards, and got {shards}."
        if rows and split.origin.has_metadata and not (record.attachments or split.append):
            yield (
                f"Split {name!r} is saved without the metadata of the export that it came from, "
                "since it cannot be told which source files its rows belong to. Metadata follows "
                "after filter, select and shuffle."
            )


def _on_loading(
    source: Source, splits: Sequence[SplitRecord], written: Sequence[SplitRecord]
) -> Iterator[str]:
    default = {split.key for split in splits if split.card_config == names.DEFAULT_CONFIG}
    if default and not default & {record.key for record in written}:
        yield "The config 'default' stays, and is what a load without a config name gives."
    appended = {split.key for split in source.splits if split.append}
    shards = [shard for record in written if record.key in appended for shard in record.shards]
    if (small := sum(shard.bytes < _SMALL_SHARD for shard in shards)) >= _MANY_SHARDS:
        yield (
            f"{counted(small, 'shard')} are under {size(_SMALL_SHARD)}, which makes load_dataset "
            "slow. `hfx compact` merges them."
        )
    if (unpacked := sum(shard.arrow_bytes for record in written for shard in record.shards)) > 1e9:
        yield f"A plain load builds an Arrow cache of about {size(unpacked)}; streaming does not."


def _type_warnings(states: Sequence[SplitState]) -> Iterator[str]:
    configs: dict[tuple[str, str], dict[str, None]] = {}
    for state in states:
        for warning in state.inferred.warnings() if state.inferred else ():
            configs.setdefault(warning, {})[state.split.config] = None
    for (path, rest), found in configs.items():
        where = "" if [*found] == [names.DEFAULT_CONFIG] else f" in {listed(found)}"
        yield f"Field {path!r}{where} {rest}"


def _type_notes(states: Sequence[SplitState]) -> Iterator[str]:
    fields: dict[str, dict[str, None]] = {}
    for state in states:
        for path, text in state.inferred.notes() if state.inferred else ():
            fields.setdefault(text, {})[repr(path)] = None
    for text, paths in fields.items():
        yield f"Field{'s' * (len(paths) > 1)} {listed(paths)}: {text}"


def _hidden_by(snapshot: Snapshot, splits: Sequence[SplitRecord]) -> Iterator[str]:
    if any(split.card_config == names.DEFAULT_CONFIG and split.patterns for split in splits):
        for name, entry in snapshot.configs.items():
            if entry.get("default") and name != names.DEFAULT_CONFIG:
                yield f"The config {name!r} is no longer the default: 'default' now is."
