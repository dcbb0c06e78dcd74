"""Run `hfx.map`: choose its passes and its parts, and give those to the pipeline."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from datasets import Dataset

from hfx.api.export import Export
from hfx.api.writing import write
from hfx.common.compat import as_executor, slots
from hfx.common.errors import HfxError
from hfx.common.options import Options
from hfx.common.progress import progress
from hfx.common.text import fingerprint
from hfx.data import compat
from hfx.data.reshape import Integers
from hfx.format.snapshot import Snapshot
from hfx.pipeline.export import keeps_shards
from hfx.pipeline.runner import Runner, Worker
from hfx.reader.mixing import as_lazy
from hfx.reader.origins import origins_of
from hfx.sources.arrow import as_indices
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.mapped import (
    MappedPart,
    edges_by_shard,
    edges_by_size,
    identity_of_transform,
    mapped_parts,
)
from hfx.sources.mapped.processes import Caller, caller_for
from hfx.sources.mapped.transform import Transform
from hfx.sources.stored import DatasetOrigin, LazyPart
from hfx.stores.base import Store

# Of input. A part is the most work that a kill loses.
_PART_BYTES = 256 << 20
_SHARDS_PER_PART = 8


@dataclass(frozen=True)
class Job:
    """One split as `hfx.save` would write it, and what is to be done to its rows first."""

    split: Split
    dataset: Dataset
    transform: Transform

    def is_in_place(self, store: Store) -> bool:
        places = {(each.address, each.key) for each in origins_of(self.dataset.info)}
        return (store.address, self.split.key) in places and not self.split.append

    def require_all_rows_seen(self, snapshot: Snapshot) -> None:
        """`overwrite` is meant for the rows that the filter drops, and not for these."""
        place = snapshot.store.address, self.split.key
        seen = max(o.rows for o in origins_of(self.dataset.info) if (o.address, o.key) == place)
        if any(each.key == self.split.key and each.rows > seen for each in snapshot.splits):
            raise HfxError(
                f"Rows were added to split {self.split.name!r} of {snapshot.store} after it was "
                "opened, and would be lost. Nothing was changed. Open it again, and run again."
            )

    def must_filter_first(self, store: Store, options: Options) -> bool:
        """Else each row is read once. Batches, numbers and metadata depend on the rows left."""
        how = self.transform.arguments
        return bool(self.transform.filter and len(self.dataset)) and bool(
            (self.transform.function and (how.batch_size or how.with_indices))
            or DatasetOrigin(self.dataset, ()).has_metadata
            or (self.is_in_place(store) and not options.overwrite)  # To be refused early.
        )

    def parts(
        self, options: Options, caller: Caller, by_shard: bool = False, resumes: bool = False
    ) -> list[MappedPart]:
        indices = compat.row_indices(self.dataset)
        chosen = range(len(self.dataset)) if indices is None else as_indices(indices)
        rows = LazyPart(as_lazy(self.dataset.data), self.transform.before, chosen)
        size = _SHARDS_PER_PART * options.size_cap if options.size_cap else _PART_BYTES
        workers = options.executor and slots(as_executor(options.executor))
        count = min(len(chosen), max(math.ceil(rows.weight / size), workers or 1))
        edges = (by_shard and edges_by_shard(rows)) or edges_by_size(self.transform, rows, count)
        return mapped_parts(self.transform, rows, edges, caller, resumes)


def identity_of_edit(jobs: Sequence[Job], *reading: object) -> str:
    """Of jobs on a path, which was opened with the options `reading`."""
    steps = [identity_of_transform(job.transform) for job in jobs[:1]]  # All splits share them.
    return fingerprint(steps, *reading) if all(steps) else ""


def run(jobs: Sequence[Job], source: Source, store: Store, options: Options) -> Export:
    for job in jobs if options.executor else ():
        job.transform.pickled  # noqa: B018 (It raises what an executor would hide.)
    jobs = [_filtered(j, options) if j.must_filter_first(store, options) else j for j in jobs]
    with caller_for([job.transform for job in jobs], _processes(options)) as caller:

        def source_for(snapshot: Snapshot) -> Source:
            for job in filter(lambda job: job.is_in_place(store), jobs):
                job.require_all_rows_seen(snapshot)
            splits = [_split(job, snapshot, options, caller) for job in jobs]
            return replace(source, splits=splits, stored_bytes=None)

        return write(source_for, store, options, depth=4)


def _processes(options: Options) -> int | None:
    return None if options.executor else options.num_proc


def _filtered(job: Job, options: Options) -> Job:
    alone = replace(job.transform, function=None, removed=(), columns=None, features=None)
    only = replace(job, transform=alone)
    with caller_for([only.transform], _processes(options)) as caller:
        parts = only.parts(options, caller)
        total = sum(part.weight for part in parts)
        with closing(Runner(options)) as runner, progress("Filtering", total) as advance:
            runner.require_visible(parts[0].files, "source")
            kept = runner.run(
                _kept_rows,
                parts,
                done=lambda part, _: advance(part.weight),
                here=not runner.is_remote,
            )
    dataset = job.dataset.select(np.concatenate(kept), keep_in_memory=True)
    return Job(job.split, dataset, replace(job.transform, filter=None))


def _kept_rows(part: MappedPart, worker: Worker) -> Integers:
    return part.kept_rows(ReadContext(part.transform.before, pool=worker.pool))


def _split(job: Job, snapshot: Snapshot, options: Options, caller: Caller) -> Split:
    transform, details = job.transform, job.split.details
    if transform.function and details.saved:  # New columns are shown too.
        format = {key: each for key, each in details.saved["format"].items() if key != "columns"}
        details = replace(details, saved={**details.saved, "format": format})
    origin = DatasetOrigin(job.dataset, (), transform.removed)
    split = replace(job.split, details=details, origin=origin)
    if not len(job.dataset):
        return replace(split, parts=(), schema=transform.of_no_rows)
    parts = job.parts(options, caller, keeps_shards(split, snapshot, options), not options.dry_run)
    return replace(split, parts=parts, schema=transform.features, types=transform.no_types)
