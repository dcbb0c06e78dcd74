"""Add to each split what the manifest must know for a later call to build on this one."""

from dataclasses import replace

from hfx.common.options import Options
from hfx.format import details, inputs
from hfx.pipeline.runner import Runner, Worker
from hfx.sources.base import ROW_GROUP_BYTES, Source, Split


def with_details(source: Source, options: Options, runner: Runner) -> Source:
    """Inputs are hashed before they are read, so one that changes meanwhile counts as changed."""
    files = [each for split in source.splits for each in split.inputs]
    records = iter(runner.run(_record, files))

    def described(split: Split) -> Split:
        settings = {
            "compression": options.codec.name,
            "compression_level": options.codec.level,
            "max_shard_size": options.size_cap,
            "num_shards": options.shards_for(split.name),
            "one_to_one": options.one_to_one,
        }
        topics = {**split.details, details.SETTINGS: settings}
        if split.group_bytes != ROW_GROUP_BYTES:
            topics[details.GROUP_BYTES] = split.group_bytes
        own = [next(records) for _ in split.inputs]
        return replace(split, details=topics | inputs.as_topic(inputs.records_in(topics) + own))

    return replace(source, splits=list(map(described, source.splits)))


def _record(files: inputs.InputFiles, worker: Worker) -> inputs.InputRecord:
    return files.record()
