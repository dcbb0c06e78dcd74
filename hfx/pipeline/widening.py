"""Let splits share wider features, provided that those hold every value exactly."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import pyarrow as pa

from hfx.common.errors import HfxError
from hfx.data import compat
from hfx.data.cast import cast_table
from hfx.data.schema import Schema
from hfx.data.spec import ConflictError, Spec
from hfx.data.widening import Widening, widen
from hfx.format.assignment import NewSplit, SplitAssignment
from hfx.format.manifest import StoredFile
from hfx.format.snapshot import Snapshot
from hfx.parquet.read import open_parquet
from hfx.pipeline.tasks import ExportContext
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.rows import RowReader
from hfx.stores.base import File


def with_shared_features(source: Source) -> Source:
    """Splits of the same columns stay in one config, where stock would else force one's types."""
    by_config: dict[str, list[Split]] = {}
    appended = {split.config for split in source.splits if split.append or split.rewrites}
    for split in source.splits:
        if split.schema and split.rows != 0 and split.config not in appended:
            by_config.setdefault(split.config, []).append(split)
    shared = {split.key: split for members in by_config.values() for split in _shared(members)}
    return replace(source, splits=[shared.get(split.key, split) for split in source.splits])


def require_exact(
    export: ExportContext,
    new_splits: Sequence[NewSplit],
    snapshot: Snapshot,
    assignment: SplitAssignment,
) -> None:
    """Check the shards that a commit leaves narrower than their card."""
    for widening, shards in _narrower(new_splits, snapshot, assignment):
        if widening.needs_rewrite:
            raise HfxError(
                f"Another writer changed the features in {snapshot.store} while this export ran, "
                "so nothing was committed. Run again."
            )
        if columns := widening.doubtful_columns:
            schema = Schema({name: widening.wide[name] for name in columns})
            for shard in shards:
                _require_held(export.file(shard), schema)


def _shared(splits: Sequence[Split]) -> Sequence[Split]:
    specs = [split.schema.spec for split in splits if split.schema]
    try:
        wide = reduce(widen, specs)
    except ConflictError:
        return []
    widened = []
    for split, own in zip(splits, specs, strict=True):
        if own != wide:
            widening = Widening(own, wide)
            details = replace(split.details, own_features=split.details.own_features or own)
            if not widening.keeps_shapes or (widening.doubtful_columns and not _fits(split, wide)):
                return []
            widened.append(replace(split, schema=Schema(wide), details=details))
    return widened


def _fits(split: Split, wide: Spec) -> bool:
    if split.is_stream:  # It cannot be looked at first.
        return False
    try:
        deque(RowReader(split.parts, ReadContext(Schema(wide))), maxlen=0)
    except HfxError:
        return False
    return True


def _narrower(
    new_splits: Sequence[NewSplit], snapshot: Snapshot, assignment: SplitAssignment
) -> Iterator[tuple[Widening, Sequence[StoredFile]]]:
    for new_split, features in zip(new_splits, assignment.features, strict=True):
        if new_split.shards and new_split.features and features:
            yield Widening(new_split.features, features), new_split.shards
    for split in assignment.splits:
        if widening := assignment.widened.get(split.card_config):
            yield widening, [shard for shard in split.shards if shard.path in snapshot.in_use]


def _require_held(file: File, schema: Schema) -> None:
    with open_parquet(file) as parquet:
        columns = [name for name in schema.spec if name in parquet.schema_arrow.names]
        for index in range(parquet.num_row_groups if columns else 0):
            table = parquet.read_row_group(index, columns)
            try:
                cast_table(table, schema)
                compat.cast_as_stock_does(table, schema.features)
            except (HfxError, ValueError, TypeError, pa.ArrowException) as error:
                raise HfxError(
                    f"The new rows need wider features, which do not hold the values in {file}, "
                    f"so nothing was committed. {error}"
                ) from error
