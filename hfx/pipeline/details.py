"""Add to each split what the manifest must know for a later call to build on this one."""

from dataclasses import replace

from hfx.common.options import Options
from hfx.format import inputs
from hfx.format.manifest import InputRecord, Settings
from hfx.pipeline.runner import Runner, Worker
from hfx.sources.base import ROW_GROUP_BYTES, Source, Split


def with_details(source: Source, options: Options, runner: Runner) -> Source:
    """Inputs are hashed before they are read, so one that changes meanwhile counts as changed."""
    files = [each for split in source.splits for each in split.inputs]
    records = iter(runner.run(_record, files))

    def described(split: Split) -> Split:
        settings = Settings(
            options.codec.name,
            options.codec.level,
            options.size_cap,
            options.shards_for(split.name),
            options.one_to_one,
        )
        details = replace(
            split.details,
            settings=settings,
            is_appended=False,
            group_bytes=None if split.group_bytes == ROW_GROUP_BYTES else split.group_bytes,
            inputs=split.details.inputs + [next(records) for _ in split.inputs],
            is_converted=bool(split.inputs or (split.rewrites and split.details.is_converted)),
        )
        return replace(split, details=details)

    return replace(source, splits=list(map(described, source.splits)))


def _record(files: inputs.InputFiles, worker: Worker) -> InputRecord:
    return files.record()
