"""Tell what a call has done, or would do, as an `Export`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

from hfx import stock
from hfx.errors import HfxError
from hfx.export import Export, SplitSummary
from hfx.features.shape import Shape
from hfx.format import litter, names
from hfx.format.arrange import Arrangement
from hfx.format.layout import Layout
from hfx.format.manifest import SplitRecord
from hfx.format.names import Key
from hfx.format.patterns import are_parquet
from hfx.options import Options
from hfx.sources.base import Source, Split
from hfx.sources.takeover import Takeover
from hfx.stages.commit import Committed
from hfx.stages.plan import Plan
from hfx.tasks import Outcome
from hfx.text import counted, listed, size


def of_layout(layout: Layout, notes: Sequence[str] = (), warnings: Sequence[str] = ()) -> Export:
    splits = [split for split in layout.splits if not split.foreign]
    return Export(
        layout.target.url,
        _keyed(_summary(split, None) for split in splits),
        stock.call_for(layout.target, splits or layout.splits),
        warnings=list(warnings),
        notes=list(notes),
    )


def of_plan(
    takeover: Takeover, layout: Layout, arrangement: Arrangement, plans: Sequence[Plan]
) -> Export:
    source, previous = takeover.source, previous_rows(takeover, layout)
    summaries, notes = [], list(source.notes)
    for split, plan in zip(source.splits, plans, strict=True):
        rows, before = plan.estimated_rows, previous.get(split.key)
        if split.append and rows is not None:
            rows += before or 0
        summaries.append(SplitSummary(*split.key, rows, plan.shard_bytes, before))
        if inputs := list(dict.fromkeys(part.name for part in split.parts if part.name)):
            notes.append(f"{label(split.key)} <- {listed(inputs, 4)}")
    if takeover.removals:
        verb = "move" if takeover.removals[0].move_to else "remove"
        notes.append(f"Would then {verb} {listed(each.path for each in takeover.removals)}.")
    written = [record for record in arrangement.splits if not record.foreign]
    shapes = [(split, plan.shape) for split, plan in zip(source.splits, plans, strict=True)]
    return Export(
        layout.target.url,
        _keyed(summaries),
        stock.call_for(layout.target, written),
        source.stored_bytes,
        dry_run=True,
        warnings=[
            *source.warnings,
            *arrangement.warnings,
            *_text_warnings(shapes),
            *_losses(source, layout, arrangement.splits, previous, "Would remove"),
        ],
        notes=notes,
    )


def of_commit(
    takeover: Takeover,
    layout: Layout,
    previous: dict[Key, int | None],
    committed: Committed,
    outcomes: Sequence[tuple[Split, Outcome]],
    options: Options,
) -> Export:
    source, target = takeover.source, layout.target
    keys = {split.key for split in source.splits}
    written = [record for record in committed.splits if record.key in keys]
    topics = {
        topic: message
        for _, outcome in reversed(outcomes)
        for topic, message in outcome.warnings.items()
    }
    warnings = [
        *source.warnings,
        *committed.warnings,
        *_text_warnings([(split, outcome.shape) for split, outcome in outcomes]),
        *topics.values(),
        *_destination_warnings(layout, committed.splits),
        *_losses(source, layout, committed.splits, previous, "Removed"),
        *stock.path_warnings(target),
    ]
    for record in written:
        rows = sum(shard.rows or 0 for shard in record.shards)
        if 0 < rows < (options.shards_for(record.name) or 0):
            warnings.append(
                f"Split {record.name!r} has too few rows for num_shards, and got "
                f"{counted(rows, 'shard')}."
            )
    notes = list(source.notes)
    if takeover.removals:
        verb = "moved" if takeover.removals[0].move_to else "removed"
        notes.append(f"Compared every value that was written, then {verb} the save_to_disk files.")
    default = {split.key for split in committed.splits if split.card_config == names.DEFAULT_CONFIG}
    if default and not default & keys:
        notes.append("The config 'default' stays, and is what a load without a config name gives.")
    if committed.was_repeat:
        notes.append("An interrupted call had already appended these rows, so none were added.")
    if reused := sum(outcome.reused for _, outcome in outcomes):
        notes.append(f"Resumed: {counted(reused, 'shard')} of an interrupted run were reused.")
    rejects = [each.file for _, outcome in outcomes for each in outcome.rejects]
    if skipped := sum(file.rows or 0 for file in rejects):
        kept = listed((target.locate(file.path) for file in rejects), 3)
        warnings.append(f"Skipped {counted(skipped, 'bad line')}, kept in {kept}.")
    if (unpacked := sum(s.arrow_bytes for record in written for s in record.shards)) > 1e9:
        notes.append(
            f"A plain load builds an Arrow cache of about {size(unpacked)}; streaming does not."
        )
    return Export(
        target.url,
        _keyed(_summary(record, previous.get(record.key)) for record in written),
        stock.call_for(target, written),
        source.stored_bytes,
        skipped,
        warnings=warnings,
        notes=notes,
    )


def previous_rows(takeover: Takeover, layout: Layout) -> dict[Key, int | None]:
    """To be asked before the commit, which removes the files that some counts come from."""
    source = takeover.source
    counts: dict[Key, int | None] = {}
    keys = {split.key for split in source.splits}
    for split in layout.splits:
        if split.key in keys or split.config in source.whole_configs:
            with suppress(HfxError):
                counts[split.key] = layout.rows_of(split)
    return counts | {key: rows for key, rows in takeover.previous_rows.items() if rows is not None}


def label(key: Key) -> str:
    return key[1] if key[0] == names.DEFAULT_CONFIG else "/".join(key)


def _keyed(summaries: Iterable[SplitSummary]) -> dict[str, SplitSummary]:
    return {label((split.config, split.name)): split for split in summaries}


def _summary(record: SplitRecord, previous_rows: int | None) -> SplitSummary:
    rows = sum(shard.rows or 0 for shard in record.shards)
    sizes = tuple(shard.bytes for shard in record.shards)
    return SplitSummary(*record.key, rows, sizes, previous_rows)


def _losses(
    source: Source,
    layout: Layout,
    splits: Sequence[SplitRecord],
    previous: dict[Key, int | None],
    verb: str,
) -> Iterator[str]:
    """What goes although the call did not name it."""
    for key in sorted(previous.keys() - {split.key for split in splits}):
        rows = counted(previous[key] or 0, "row")
        yield f"{verb} the split {label(key)!r} ({rows}), which the new data lacks."
    foreign = {file.path for split in layout.splits if split.foreign for file in split.files}
    if foreign and layout.has_inferred_files:
        replaced, _ = litter.replaced_files(layout, splits, source.inputs_within(layout.target))
        if paths := [removal.path for removal in replaced if removal.path in foreign]:
            yield f"{verb} {listed(paths)}, which load_dataset read as the rows that are replaced."


def _text_warnings(shapes: Sequence[tuple[Split, Shape | None]]) -> Iterator[str]:
    by_config: dict[str, list[Shape]] = {}
    for split, shape in shapes:
        if shape:
            by_config.setdefault(split.config, []).append(shape)
    fields: dict[tuple[str, str], list[str]] = {}
    for config, seen in by_config.items():
        for found in reduce(Shape.merge, seen).text_fields():
            fields.setdefault(found, []).append(config)
    for (path, reason), configs in fields.items():
        where = "" if configs == [names.DEFAULT_CONFIG] else f" in {listed(configs)}"
        yield f"Field {path!r}{where} {reason}, so it is stored as JSON text, for json.loads."


def _destination_warnings(layout: Layout, splits: Sequence[SplitRecord]) -> Iterator[str]:
    loose = [path for paths in layout.loose.values() for path in paths]
    if not are_parquet(loose):
        yield f"These files stay, but load_dataset no longer reads them: {listed(loose)}."
    if any(split.card_config == names.DEFAULT_CONFIG and split.patterns for split in splits):
        for name, entry in layout.configs.items():
            if entry.get("default") and name != names.DEFAULT_CONFIG:
                yield f"The config {name!r} is no longer the default: 'default' now is."
