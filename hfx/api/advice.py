"""What a summary says about a result that is right, and could be better."""

import posixpath
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from hfx.common.options import Codec, Options
from hfx.common.text import counted, listed, size
from hfx.data.cast import cast_table
from hfx.format.manifest import SplitRecord
from hfx.format.names import label
from hfx.format.snapshot import Snapshot
from hfx.parquet.encode import Encoder
from hfx.parquet.read import open_parquet, read_group
from hfx.pipeline.attempts import SplitState
from hfx.pipeline.tasks import UploadedFile
from hfx.sources.base import Source
from hfx.sources.inflate import COMPRESSED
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
