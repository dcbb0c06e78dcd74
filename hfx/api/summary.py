"""Tell what a call has done, or would do, as an `Export`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from hfx.api import advice, hazards, stock
from hfx.api.export import Export, SplitSummary
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.text import counted, listed, size
from hfx.data import chat
from hfx.data.spec import Spec
from hfx.format import cleanup, inputs, names
from hfx.format.assignment import SplitAssignment
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key, label
from hfx.format.patterns import are_parquet
from hfx.format.snapshot import Snapshot
from hfx.pipeline.attempts import SplitState
from hfx.pipeline.commit import Committed
from hfx.pipeline.plan import Plan
from hfx.sources.base import Source

# None where the rows are not known.
RowCounts = dict[Key, int | None]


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
    )


def of_plan(
    source: Source,
    snapshot: Snapshot,
    previous: RowCounts,
    plans: Sequence[Plan],
    states: Sequence[SplitState],
    assignment: SplitAssignment,
) -> Export:
    summaries, notes = [], [*source.notes, *_type_notes(states)]
    for split, plan in zip(source.splits, plans, strict=True):
        rows, before = plan.estimated_rows, previous.get(split.key)
        if split.append and rows is not None:
            rows += before or 0
        summaries.append(SplitSummary(*split.key, rows, plan.shard_bytes, before))
        if inputs := list(dict.fromkeys(part.name for part in split.parts if part.name)):
            notes.append(f"{label(split.key)} <- {listed(inputs, 4)}")
    written = [record for record in assignment.splits if not record.foreign]
    return Export(
        snapshot.store.url,
        _keyed(summaries),
        stock.call_for(snapshot.store, written),
        source.stored_bytes,
        dry_run=True,
        warnings=[
            *source.warnings,
            *assignment.warnings,
            *_type_warnings(states),
            *advice.on_name(snapshot),
            *hazards.of_call(snapshot, states),
            *_losses(source, snapshot, assignment.splits, previous, "Would remove"),
        ],
        notes=notes,
        open_call=stock.open_call_for(snapshot.store, written),
    )


def of_commit(
    source: Source,
    snapshot: Snapshot,
    previous: RowCounts,
    states: Sequence[SplitState],
    committed: Committed,
    options: Options,
) -> Export:
    store = snapshot.store
    keys = {split.key for split in source.splits}
    written = [record for record in committed.splits if record.key in keys]
    results = [result for state in states for result in state.written]
    topics = {topic: text for each in results[::-1] for topic, text in each.warnings.items()}
    warnings = [
        *source.warnings,
        *committed.warnings,
        *_type_warnings(states),
        *topics.values(),
        *_destination_warnings(snapshot, committed.splits),
        *_losses(source, snapshot, committed.splits, previous, "Removed"),
        *stock.path_warnings(store),
        *advice.on_name(snapshot),
        *advice.on_null_columns(states, written),
        *hazards.of_call(snapshot, states),
        *hazards.repeated_inputs(snapshot, source, written),
    ]
    for record in written:
        rows = sum(shard.rows or 0 for shard in record.shards)
        if 0 < rows < (options.shards_for(record.name) or 0):
            warnings.append(
                f"Split {record.name!r} has too few rows for num_shards, and got "
                f"{counted(rows, 'shard')}."
            )
    notes = [*source.notes, *_type_notes(states)]
    default = {split.key for split in committed.splits if split.card_config == names.DEFAULT_CONFIG}
    if default and not default & keys:
        notes.append("The config 'default' stays, and is what a load without a config name gives.")
    notes += advice.on_second_split(source, snapshot)
    notes += committed.notes
    notes += advice.on_size(source, store, states, options)
    notes += advice.on_small_shards(source, written)
    if reused := sum(result.reused for result in results):
        notes.append(f"Resumed: {counted(reused, 'shard')} of an interrupted run were reused.")
    rejects = [each.file for state in states for each in state.rejects]
    if skipped := sum(file.rows or 0 for file in rejects):
        kept = listed((store.locate(file.path) for file in rejects), 3)
        warnings.append(f"Skipped {counted(skipped, 'bad line')}, kept in {kept}.")
    if (unpacked := sum(s.arrow_bytes for record in written for s in record.shards)) > 1e9:
        notes.append(
            f"A plain load builds an Arrow cache of about {size(unpacked)}; streaming does not."
        )
    return Export(
        store.url,
        _keyed(_summary(record, previous.get(record.key)) for record in written),
        stock.call_for(store, written),
        source.stored_bytes,
        skipped,
        warnings=warnings,
        notes=notes,
        open_call=stock.open_call_for(store, written),
    )


def previous_rows(source: Source, snapshot: Snapshot) -> RowCounts:
    """To be asked before the commit, which removes the files that some counts come from."""
    counts: RowCounts = {}
    keys = {split.key for split in source.splits}
    for split in snapshot.splits:
        if split.key in keys or split.config in source.whole_configs:
            with suppress(HfxError):
                counts[split.key] = snapshot.rows_of(split)
    return counts


def _keyed(summaries: Iterable[SplitSummary]) -> dict[str, SplitSummary]:
    return {label((split.config, split.name)): split for split in summaries}


def _summary(record: SplitRecord, previous_rows: int | None) -> SplitSummary:
    rows = sum(shard.rows or 0 for shard in record.shards)
    sizes = tuple(shard.bytes for shard in record.shards)
    return SplitSummary(*record.key, rows, sizes, previous_rows)


def _losses(
    source: Source,
    snapshot: Snapshot,
    splits: Sequence[SplitRecord],
    previous: RowCounts,
    verb: str,
) -> Iterator[str]:
    """What goes although the call did not name it."""
    for key in sorted(previous.keys() - {split.key for split in splits}):
        rows = counted(previous[key] or 0, "row")
        yield f"{verb} the split {label(key)!r} ({rows}), which the new data lacks."
    for key, files in _dropped_inputs(source, snapshot):
        yield (
            f"{verb} the rows of split {label(key)!r} that came from {listed(files, 3)}. To add "
            "files to those of a split, use --append (append=True)."
        )
    foreign = {file.path for split in snapshot.splits if split.foreign for file in split.files}
    if foreign and snapshot.has_inferred_files:
        replaced, _ = cleanup.replaced_files(snapshot, splits, source.inputs_within(snapshot.store))
        if paths := [removal.path for removal in replaced if removal.path in foreign]:
            yield f"{verb} {listed(paths)}, which load_dataset read as the rows that are replaced."


def _dropped_inputs(source: Source, snapshot: Snapshot) -> Iterator[tuple[Key, list[str]]]:
    before = {split.key: inputs.records_of(split) for split in snapshot.splits}
    for split in source.splits:
        if split.inputs and not split.append and (old := before.get(split.key)):
            new = [each.record(with_content=False) for each in split.inputs]
            new += inputs.records_in(split.details)
            kept = set(inputs.match(old, new, by_name=True).values())
            if dropped := [record.name for record in old if record not in kept]:
                yield split.key, dropped


def _type_warnings(states: Sequence[SplitState]) -> Iterator[str]:
    configs: dict[tuple[str, str], dict[str, None]] = {}
    for state in states:
        own = state.types.warnings() if state.types else chat.warnings(*_joined(state))
        for warning in own:
            configs.setdefault(warning, {})[state.split.config] = None
    for (path, rest), found in configs.items():
        where = "" if [*found] == [names.DEFAULT_CONFIG] else f" in {listed(found)}"
        yield f"Field {path!r}{where} {rest}"


def _type_notes(states: Sequence[SplitState]) -> Iterator[str]:
    fields: dict[str, dict[str, None]] = {}
    for state in states:
        for path, text in state.types.notes() if state.types else chat.notes(*_joined(state)):
            fields.setdefault(text, {})[repr(path)] = None
    for text, paths in fields.items():
        yield f"Field{'s' * (len(paths) > 1)} {listed(paths)}: {text}"


def _joined(state: SplitState) -> tuple[Spec, chat.Varied]:
    return state.schema.spec if state.schema else {}, state.split.varied


def _destination_warnings(snapshot: Snapshot, splits: Sequence[SplitRecord]) -> Iterator[str]:
    loose = [path for paths in snapshot.loose.values() for path in paths]
    if not are_parquet(loose):
        yield f"These files stay, but load_dataset no longer reads them: {listed(loose)}."
    if any(split.card_config == names.DEFAULT_CONFIG and split.patterns for split in splits):
        for name, entry in snapshot.configs.items():
            if entry.get("default") and name != names.DEFAULT_CONFIG:
                yield f"The config {name!r} is no longer the default: 'default' now is."
