"""Tell what a call has done, or would do, as an `Export`."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from hfx.api import stock
from hfx.api.export import Export, SplitSummary
from hfx.api.opening import split_of_parent
from hfx.common.errors import HfxError
from hfx.common.options import Codec, Options
from hfx.common.text import counted, listed, size
from hfx.data import chat
from hfx.data.cast import cast_table
from hfx.data.spec import NULL, Spec, walk
from hfx.format import cleanup, inputs, names
from hfx.format.assignment import SplitAssignment
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key, label
from hfx.format.patterns import are_parquet
from hfx.format.snapshot import Snapshot, version_of_export
from hfx.parquet.encode import Encoder
from hfx.parquet.read import open_parquet, read_group
from hfx.pipeline.attempts import SplitState
from hfx.pipeline.commit import Committed
from hfx.pipeline.plan import Plan
from hfx.pipeline.tasks import UploadedFile
from hfx.sources.base import Source
from hfx.sources.lines import COMPRESSED
from hfx.sources.registry import format_of
from hfx.stores.base import File, FileInfo, Store

_COMPRESSED = re.compile(f"(?i){COMPRESSED}$")
_LEVELS = (3, 6, 9, 15, 19)
_SAMPLE_BYTES = 1 << 20
_MANY_SHARDS, _SMALL_SHARD = 32, 16_000_000


def on_name(snapshot: Snapshot) -> Iterator[str]:
    name = posixpath.basename(snapshot.store.address)
    if not snapshot.marker and format_of(name):
        yield f"{name} is named like a file, but an export is always a folder of Parquet shards."


def on_second_split(source: Source, snapshot: Snapshot) -> Iterator[str]:
    """`save_to_disk` would have replaced the first, and `concatenate_datasets` drops its name."""
    if source.is_unnamed and len(snapshot.splits) == 1:
        (old,), new = snapshot.splits, source.splits[0]
        if old.config == new.config and old.name != new.name:
            yield f"The split {old.name!r} stays. To replace it instead, pass split={old.name!r}."


def on_null_columns(states: Sequence[SplitState], written: Sequence[SplitRecord]) -> Iterator[str]:
    features = {record.key: record.features or {} for record in written}
    for state in states:
        if state.split.append and state.rows and (own := state.own_schema):
            absent = [repr(name) for name in features[state.split.key] if name not in own.spec]
            if absent:
                yield f"The new rows of {label(state.split.key)!r} lack {listed(absent)}: now null."


def on_small_shards(source: Source, written: Sequence[SplitRecord]) -> Iterator[str]:
    appended = {split.key for split in source.splits if split.append}
    shards = [shard for record in written if record.key in appended for shard in record.shards]
    if (small := sum(shard.bytes < _SMALL_SHARD for shard in shards)) >= _MANY_SHARDS:
        yield (
            f"{counted(small, 'shard')} are under {size(_SMALL_SHARD)}, which makes load_dataset "
            "slow. `hfx compact` merges them."
        )


def on_size(
    source: Source, store: Store, states: Sequence[SplitState], options: Options
) -> Iterator[str]:
    shards = [shard for state in states for shard in state.shards]
    before, after = source.stored_bytes or 0, sum(shard.file.bytes for shard in shards)
    is_compressed = source.inputs and all(_COMPRESSED.search(file.name) for file in source.inputs)
    if is_compressed and after >= before > _SAMPLE_BYTES:
        largest = max(shards, key=lambda shard: shard.file.bytes)
        cure = "No level of zstd would change that."
        for level, ratio in _ratios(store, largest, options.codec):
            if after * ratio < before:
                flags = "" if options.codec.name == "zstd" else "--compression zstd "
                cure = f"{flags}--compression-level {level} would give about {size(after * ratio)}."
                break
        yield f"The result is no smaller than the compressed source. {cure}"


def _ratios(store: Store, shard: UploadedFile, codec: Codec) -> Iterator[tuple[int, float]]:
    """The size of a shard's first rows at higher levels of zstd, beside their size now."""
    schema = shard.schema
    assert schema
    with open_parquet(File(store, shard.file.path, FileInfo(shard.file.bytes, "", ""))) as parquet:
        tables: list[pa.Table] = []
        for table in read_group(parquet, 0, _SAMPLE_BYTES // 2):
            tables.append(table)
            if sum(each.nbytes for each in tables) >= _SAMPLE_BYTES:
                break
    sample = cast_table(pa.concat_tables(tables), schema, schema)
    now = Encoder(codec).encode(sample, schema).page_bytes
    for level in _LEVELS:
        if codec.name != "zstd" or level > (codec.level or 0):
            yield level, Encoder(Codec("zstd", level)).encode(sample, schema).page_bytes / now


def of_call(snapshot: Snapshot, states: Sequence[SplitState]) -> Iterator[str]:
    """`snapshot` is the destination before the call."""
    store, before = snapshot.store, {split.key: split for split in snapshot.splits}
    if not snapshot.marker and split_of_parent(store, None):
        name = posixpath.basename(store.address)
        yield (
            f"{store} is an export of its own, and the split {name!r} of {store.at('..')} stays as "
            f"it was. To change that split, save to that folder with split={name!r} (--split)."
        )
    for state in states:
        split, old = state.split, before.get(state.split.key)
        if old and split.append:
            yield from _plain_beside_text(state, old)
        elif old and not (split.inputs or split.details.inputs):
            yield from _forgotten_inputs(old)


def repeated_inputs(
    snapshot: Snapshot, source: Source, now: Sequence[SplitRecord]
) -> Iterator[str]:
    """A file that was compressed or renamed, as when logs are rotated, counts as a new one."""
    converted = {split.key for split in source.splits if split.inputs}
    appended = converted & {split.key for split in source.splits if split.append}
    before = {s.key: set(s.details.inputs) for s in snapshot.splits if s.key in appended}
    for split in now:
        if split.key not in converted:
            continue
        old, records = before.get(split.key, set()), split.details.inputs
        contents = {each.content: each.name for each in old if each.content and each.bytes}
        stems: dict[str, str] = {}
        pairs = []
        for each in records:
            twin = stems.setdefault(re.sub(f"(?i){COMPRESSED}$", "", each.name), each.name)
            if each not in old and (twin := contents.get(each.content, twin)) != each.name:
                pairs.append(f"{each.name} and {twin}")
        if pairs:
            yield (
                f"Split {label(split.key)!r} may hold rows twice, from {listed(pairs, 3)}. If so, "
                "keep one of each, and convert all files again without append."
            )


def _plain_beside_text(state: SplitState, old: SplitRecord) -> Iterator[str]:
    new = set(state.expected.details.json_text) - set(old.details.json_text)
    if paths := [repr(at) for at, node in walk(old.features or {}) if at in new and node != NULL]:
        yield (
            f"The older rows of {label(old.key)!r} may hold plain strings in {listed(paths)}, and "
            "the new ones JSON text. Convert all files again without append to make them alike."
        )


def _forgotten_inputs(old: SplitRecord) -> Iterator[str]:
    if names := [each.name for each in old.details.inputs]:
        yield (
            f"Split {label(old.key)!r} no longer counts as converted from {listed(names, 3)}, so "
            "appending those files with convert would add their rows again."
        )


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
        version=snapshot.version,
    )


def of_plan(
    source: Source,
    snapshot: Snapshot,
    previous: RowCounts,
    plans: Sequence[Plan],
    states: Sequence[SplitState],
    assignment: SplitAssignment,
) -> Export:
    summaries, notes = [], [*source.notes, *_type_notes(states), *snapshot.store.notes]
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
            *on_name(snapshot),
            *of_call(snapshot, states),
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
        *on_name(snapshot),
        *on_null_columns(states, written),
        *of_call(snapshot, states),
        *repeated_inputs(snapshot, source, written),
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
    notes += on_second_split(source, snapshot)
    notes += [*committed.notes, *store.notes]
    notes += on_size(source, store, states, options)
    notes += on_small_shards(source, written)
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
        version=version_of_export(committed.splits),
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
    before = {split.key: split.details.inputs for split in snapshot.splits}
    for split in source.splits:
        if split.inputs and not split.append and (old := before.get(split.key)):
            new = [each.record(with_content=False) for each in split.inputs]
            new += split.details.inputs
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
