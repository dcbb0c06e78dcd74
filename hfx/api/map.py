"""`hfx.map`: open the data, choose the passes and parts, and give those to the pipeline."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, Features

from hfx.api.export import Export
from hfx.api.load_from_disk import load_from_disk
from hfx.api.writing import write
from hfx.common.compat import as_executor, slots
from hfx.common.errors import HfxError
from hfx.common.options import Access, DaskClient, Options, PathLike
from hfx.common.progress import progress
from hfx.common.text import fingerprint, listed
from hfx.data import compat
from hfx.data.reshape import Integers
from hfx.data.schema import Schema
from hfx.format.names import DEFAULT_CONFIG
from hfx.format.snapshot import Snapshot
from hfx.pipeline.export import keeps_shards
from hfx.pipeline.runner import Runner, Worker
from hfx.reader.mixing import as_lazy
from hfx.reader.origins import origins_of
from hfx.sources.arrow import as_indices
from hfx.sources.base import ReadContext, Source, Split
from hfx.sources.columns import column_names, require_columns
from hfx.sources.mapped import (
    MappedPart,
    edges_by_shard,
    edges_by_size,
    identity_of_transform,
    mapped_parts,
)
from hfx.sources.mapped.calls import Arguments
from hfx.sources.mapped.transform import Caller, Transform, caller_for
from hfx.sources.memory import memory_source
from hfx.sources.stored import DatasetOrigin, LazyPart
from hfx.stores import open_store
from hfx.stores.base import Store

# Of input. A part is the most work that a kill loses.
_PART_BYTES = 256 << 20
_SHARDS_PER_PART = 8


def map(
    data: PathLike | Dataset | Mapping[str, Dataset],
    function: Callable[..., Any] | None,
    dest: PathLike,
    *,
    filter: Callable[..., Any] | None = None,
    batched: bool = False,
    batch_size: int | None = 1000,
    with_indices: bool = False,
    input_columns: str | Sequence[str] | None = None,
    remove_columns: str | Sequence[str] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    features: Features | None = None,
    name: str | None = None,
    split: str | None = None,
    config_name: str | None = None,
    columns: Sequence[str] | None = None,
    append: bool = False,
    overwrite: bool = False,
    verify: bool = False,
    max_shard_size: int | str | None = None,
    num_shards: int | Mapping[str, int] | None = None,
    compression: str | None = "zstd",
    compression_level: int | None = None,
    num_proc: int | None = None,
    executor: Executor | DaskClient | None = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    token: str | bool | None = None,
    private: bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
) -> Export:
    """Filter and map a dataset straight into an export, with no cache on the way.

    The rows are those of `data.filter(filter).map(function)`. `dest` may be where `data` lies.
    The options that are not named here are those of `hfx.save`.

    Args:
        data: What `hfx.load_from_disk` opens, or a Dataset, or a dict of those by split.
        function: As for `Dataset.map`, or None to leave the rows as they are.
        dest: A local path, an fsspec URL such as "s3://bucket/dir", or "hf://datasets/user/name".
        filter: As for `Dataset.filter`. It runs first.
        batched: Call both with batches. The function may then change the number of rows.
        batch_size: The rows of a batch. None for all.
        with_indices: Also pass the numbers of the rows.
        input_columns: Pass only these columns, each as an argument. Only they are decoded.
        remove_columns: The columns of the input to leave out.
        fn_kwargs: Keyword arguments for the function.
        features: Those of the result. By default they come from all its rows.
        name: The config to read, where `data` is a path.
        split: The only split to read, also sliced. For a Dataset, the split that it becomes.
        config_name: The config to write. By default the one that is read.
        columns: The columns of the result to keep, in this order.
        num_proc: The number of processes that call the function. By default this one does.

    Raises:
        HfxError: The call was refused or the function failed. Readers still get the old data.
    """
    how = max_shard_size, num_shards, compression, compression_level, num_proc, executor
    options = Options(*how, dry_run, verify, overwrite)
    access = Access(storage_options, token, private, revision, commit_message, create_pr)
    store = open_store(dest, access)
    reading = name, split, config_name, append
    opened, config, split = _opened(data, name, split, config_name, store.address, access)
    members = dict(opened) if isinstance(opened, Mapping) else {split: opened}
    inputs, removed = _names(input_columns), _names(remove_columns) or []
    _require_callables(function, filter, fn_kwargs)
    require_columns(removed, (name for each in members.values() for name in each.column_names))
    source = memory_source(opened, config, split, append, None)
    given = None if features is None else Schema(compat.spec_of(features))

    def job_for(split: Split, dataset: Dataset) -> Job:
        require_columns(inputs or (), dataset.column_names)
        size = batch_size if batch_size and batch_size > 0 else max(1, len(dataset))
        format = {"format_type": dataset.format["type"], **dataset.format["format_kwargs"]}
        arguments = Arguments(size if batched else None, with_indices, inputs, format)
        assert split.schema
        steps = filter, function, arguments, fn_kwargs or {}, removed, column_names(columns), given
        return Job(split, dataset, Transform(split.name, split.schema, *steps))

    jobs = [job_for(*pair) for pair in zip(source.splits, members.values(), strict=True)]
    if _is_at(data, store.address, access):
        source = replace(source, identity=identity_of_edit(jobs, *reading))
    return run(jobs, source, store, options)


def _opened(
    data: Any, name: str | None, split: str | None, config: str | None, dest: str, access: Access
) -> tuple[Any, str, str | None]:
    """The data, the config to write, and the split that a single dataset becomes."""
    if is_path := isinstance(data, str | os.PathLike):
        # The revision is the destination's.
        revision = access.revision if _is_at(data, dest, access) else None
        reading = replace(access.for_reading(), revision=revision)
        data = _from_path(data, name, split, config, reading)
    elif isinstance(data, Mapping) and split is not None:
        if split not in data:
            raise HfxError(f"There is no split {split!r}. There are: {listed(data)}.")
        data = data[split]
    members = list(data.values()) if isinstance(data, Mapping) else [data]
    if wrong := [type(each).__name__ for each in members if not isinstance(each, Dataset)]:
        raise HfxError(
            f"hfx.map takes a path, a Dataset or a dict of those, not {wrong[0]}. Save other data "
            "with hfx.save first, or give a stream's own map to hfx.save."
        )
    origins = [each for member in members for each in origins_of(member.info)]
    keys = {each.key for each in origins if is_path or each.address == dest}
    configs = {key[0] for key in keys}
    config = config or name or (configs.pop() if len(configs) == 1 else DEFAULT_CONFIG)
    if isinstance(data, Mapping):
        return data, config, None
    # A dataset's own name can mislead, and a slice such as "train[:10]" is no name.
    is_edit = split is None and any(each.address == dest for each in origins)
    if is_edit or (is_path and split is not None and len(data)):
        split = keys.pop()[1] if len(keys) == 1 else None
    return data, config, split


def _is_at(data: Any, address: str, access: Access) -> bool:
    is_path = isinstance(data, str | os.PathLike)
    return is_path and open_store(data, access.for_reading()).address == address


def _from_path(
    path: PathLike, name: str | None, split: str | None, config: str | None, access: Access
) -> Dataset | DatasetDict:
    if config and name is None:
        configs = {each.config for each in Snapshot.read(open_store(path, access)).splits}
        if config in configs and len(configs) > 1:
            raise HfxError(
                f"config_name={config!r} says only which config to write, and the data has one of "
                f"that name too. Say which to read, with name=: {listed(sorted(configs))}."
            )
    return load_from_disk(
        path,
        False,
        access.storage_options,
        name=name,
        split=split,
        revision=access.revision,
        token=access.token,
    )


def _names(given: str | Sequence[str] | None) -> list[str] | None:
    return None if given is None else [given] if isinstance(given, str) else list(given)


def _require_callables(function: Any, predicate: Any, keywords: Any) -> None:
    for option, given in (("function", function), ("filter", predicate)):
        if not (given is None or callable(given)):
            raise HfxError(
                f"{option} must be callable or None, not {type(given).__name__}. The order is "
                "hfx.map(data, function, dest)."
            )
    if keywords and function is None:
        raise HfxError("fn_kwargs are for the function. Bind the filter's with functools.partial.")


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
