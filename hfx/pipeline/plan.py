"""Estimate a split's size from encoded samples, cut it into tasks, and name their shards."""

import math
import posixpath
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from hfx.common.options import DEFAULT_MAX_SHARD_SIZE
from hfx.common.progress import log
from hfx.common.text import counted, size
from hfx.common.threads import CorePool
from hfx.data.infer import InferredTypes
from hfx.data.schema import Schema
from hfx.format import names
from hfx.format.manifest import StoredFile
from hfx.format.names import CARD, Key, ShardNames, harmless_stem
from hfx.format.snapshot import Snapshot
from hfx.pipeline.runner import Runner, Worker
from hfx.pipeline.tasks import ExportContext, Task
from hfx.reader.shard import runs_by_shard
from hfx.sources.base import Part, ReadContext, Split
from hfx.sources.lines import COMPRESSED
from hfx.sources.rows import RowRanges, RowReader

_CROWDED = 4000  # Entries in a folder, beyond which new shards go into folders of their own.
_SMALLEST_DEFAULT_SHARD = 64_000_000
_WANTED_SHARDS = 32
_HEADROOM = 0.9  # Aim below the cap, so that a low estimate seldom spills into a small shard.
# Under a given cap, only a task's last shard is not full. Long tasks keep the average high.
_SHARDS_PER_TASK, _SHARDS_PER_CLUSTER_TASK = 16, 8
_MOST_SAMPLES = 32
_MIB = 1 << 20
_SMALLEST_GROUP = 256 << 10
# Each column of each row group costs time and room in the footer, so wide tables get large groups.
_SMALLEST_CHUNK = 16 << 10

Floats = npt.NDArray[np.float64]


class ShardNamer:
    """Names the shards of an export's splits. A split may be among them twice."""

    def __init__(
        self, snapshot: Snapshot, splits: Sequence[Key], appended: Collection[Key], export_id: str
    ) -> None:
        self._first_runs = {
            split.key: names.number_after(shard.path for shard in split.shards)
            for split in snapshot.splits
            if split.key in appended and split.shards
        }
        self._is_limited = snapshot.store.has_history
        self._id = export_id
        self._keys, self._counts = splits, Counter(splits)
        self._entries = Counter(map(posixpath.dirname, snapshot.files))
        self._folders = _folders(snapshot, list(dict.fromkeys(config for config, _ in splits)))
        self._stems: dict[Key, str] = {}
        taken: dict[str, list[str]] = {config: [] for config in self._folders}
        for config, name in dict.fromkeys(splits):
            self._stems[config, name] = names.unique(names.file_safe(name), taken[config])
            taken[config].append(self._stems[config, name])

    @property
    def prefixes(self) -> list[str]:
        """Every new shard's path starts with one of these."""
        return [f"{self._folders[key[0]]}/{stem}-" for key, stem in self._stems.items()]

    def names(self, place: int, attempt: int = 0) -> ShardNames:
        """Each attempt has a token of its own, so a late task cannot add to another."""
        split = self._keys[place]
        ahead = self._keys[:place].count(split) if self._counts[split] > 1 else 0
        use, folder = ahead + attempt * self._counts[split], self._folders[split[0]]
        token = f"{self._id}r{use}" if use else self._id
        is_run = split in self._first_runs or self._counts[split] > 1
        return ShardNames(
            folder,
            self._stems[split],
            token,
            per_folder=names.SHARDS_PER_FOLDER if self._is_limited else None,
            crowded=self._entries[folder] > _CROWDED,
            run=self._first_runs.get(split, 0) + ahead if is_run else None,
        )


def _folders(snapshot: Snapshot, configs: Sequence[str]) -> dict[str, str]:
    """A config keeps its folder. A new one avoids files, and folders of other letter case."""
    folders = {
        split.config: shard.path.partition("/")[0]
        for split in snapshot.splits
        for shard in split.shards[-1:]
        if not split.foreign and shard.xxh3
    }
    top = {path.partition("/")[0] for path in snapshot.files}
    for config in configs:
        if config not in folders:
            default = config == names.DEFAULT_CONFIG
            wanted = names.DEFAULT_FOLDER if default else names.file_safe(config, keep="-")
            taken = {name for name in top if name != wanted or name in snapshot.files}
            taken |= {*folders.values(), CARD} | (set() if default else {names.DEFAULT_FOLDER})
            folders[config] = names.unique(wanted, taken)
    return {config: folders[config] for config in configs}


class Probe(NamedTuple):
    """A place to take a sample from."""

    export: ExportContext
    part: Part
    schema: Schema
    types: InferredTypes | None
    size: int


class Sample(NamedTuple):
    """What some rows came to when they were encoded."""

    # Encoded bytes, bytes in memory and rows, each for one unit of the part's weight.
    density: tuple[float, float, float] | None
    types: InferredTypes | None
    # What a file takes besides its pages.
    footer_bytes: int = 0


def plan(
    splits: Sequence[Split],
    names: Sequence[ShardNames],
    export: ExportContext,
    runner: Runner,
    dry_run: bool = False,
) -> list["Plan"]:
    planners = [Planner(split, export, dry_run) for split in splits]
    probes = [probe for each in planners for probe in each.probes]
    here = any(probe.part.is_computed for probe in probes) and not runner.is_remote
    samples = iter(runner.run(_take_sample, probes, here=here))
    plans = []
    for planner, own in zip(planners, names, strict=True):
        plans.append(new := planner.plan([next(samples) for _ in planner.probes], own))
        estimate = counted(len(new.tasks), "task"), size(new.estimated_bytes)
        log.info("Planned %r as %s, about %s.", "/".join(planner.split.key), *estimate)
    return plans


def _take_sample(probe: Probe, worker: Worker) -> Sample:
    with worker.pool.core():
        (sample,) = worker.pool.map(_sample, [probe])
    return sample


def _sample(probe: Probe) -> Sample:
    skip = probe.export.skip_bad_lines
    context = ReadContext(probe.schema, probe.types, CorePool(), probe.size, skip)
    reader = RowReader([probe.part], context)
    rows, weight = reader.sample(), reader.weight
    if not (rows and weight and rows.schema.spec):
        return Sample(None, reader.types)
    group = probe.export.encoder.encode(rows.table, rows.schema)
    density = group.page_bytes / weight, rows.table.nbytes / weight, rows.length / weight
    return Sample(density, reader.types, group.metadata_bytes + group.frame_size)


class Planner:
    """Sees a split as a row of stretches, samples some, and cuts it into tasks by their sizes."""

    def __init__(self, split: Split, export: ExportContext, dry_run: bool) -> None:
        self.split, self._export, self._dry_run = split, export, dry_run
        self._ranges, self._schema = RowRanges(split.parts), split.schema or Schema({})
        count, size = _sampling(split, thorough=dry_run)
        if (rows := split.rows) is None:
            stretches = [[part] for part in split.parts if not part.is_stream]
        else:
            self._edges = _evenly(rows, min(count, rows))
            stretches = [self._ranges.between(*pair) for pair in pairwise(self._edges)]
        self._weights = np.array([sum(part.weight for part in each) for each in stretches], float)
        count = count if dry_run or not split.is_computed else 0
        places = np.linspace(0, len(stretches) - 1, min(count, len(stretches)))
        self._sampled = places.round().astype(int).tolist()
        parts = [stretches[at][0].for_sampling() for at in self._sampled]
        self.probes = [Probe(export, part, self._schema, split.types, size) for part in parts]

    def plan(self, samples: Sequence[Sample], names: ShardNames) -> "Plan":
        pairs = zip(self._sampled, samples, strict=True)
        known = {index: sample.density for index, sample in pairs if sample.density}
        known = known or {0: (1, 1, 0)}
        encoded, raw, rows = (
            self._weights * np.interp(range(len(self._weights)), list(known), densities)
            for densities in zip(*known.values(), strict=True)
        )
        schema, types = self._schema, self.split.types
        seen = types and reduce(lambda seen, sample: seen.merge(sample.types), samples, types)
        settings = self.split.settings
        cap, count = settings.max_shard_size, settings.num_shards
        if not (cap or count or settings.one_to_one):
            cap = DEFAULT_MAX_SHARD_SIZE
        # Eight row groups to a shard fill it well without being cut and encoded again.
        fitting = (cap or math.inf) / 8 * max(1, raw.sum()) / max(1, encoded.sum())
        wide = _SMALLEST_CHUNK * (seen.schema if seen else schema).width
        group_bytes = int(min(max(self.split.group_bytes, wide), max(_SMALLEST_GROUP, fitting)))
        blank = Task(self._export, self.split.key, (), schema, types, names, cap, group_bytes)
        tasks = self._tasks(blank, encoded, raw)
        if self._dry_run and count and self.split.rows is None and not self.split.is_stream:
            tasks = in_fixed_shards(tasks, round(rows.sum()), count)
        return Plan(
            tasks,
            seen,
            float(encoded.sum()),
            max((sample.footer_bytes for sample in samples), default=0),
            None if self.split.is_stream else self.split.rows or round(rows.sum()),
        )

    def _tasks(self, blank: Task, encoded: Floats, raw: Floats) -> list[Task]:
        split, settings, total = self.split, self.split.settings, float(encoded.sum())
        if split.rows == 0:
            return []
        if split.is_stream:
            return [replace(blank, parts=split.parts)]
        if settings.one_to_one or split.is_computed:
            runs = [[part] for part in split.parts if part.rows != 0]
        elif split.rows is None:
            runs = _grouped(split.parts, encoded, self._task_count(total))
        elif wanted := settings.num_shards:
            edges = _evenly(split.rows, min(wanted, split.rows))
            runs = [self._ranges.between(*pair) for pair in pairwise(edges)]
        else:
            shares = np.linspace(0, total, self._task_count(total) + 1)[1:-1]
            cuts = np.interp(shares, np.cumsum([0, *encoded]), self._edges).round().astype(int)
            edges = sorted({0, *self._snapped(cuts.tolist()), split.rows})
            runs = [self._ranges.between(*pair) for pair in pairwise(edges)]
        scale = raw.sum() / max(1, self._weights.sum())
        per_folder = blank.names.per_folder
        if per_folder and settings.max_shard_size and len(runs) > 1:
            per_folder //= _SHARDS_PER_TASK
        return [
            replace(
                blank,
                parts=parts,
                old_shards=_read_by(parts, split.old_shards),
                size=int(scale * sum(part.weight for part in parts)),
                names=replace(
                    blank.names,
                    task=index if len(runs) > 1 else None,
                    per_folder=per_folder,
                    label=_stem(parts[0].name) if settings.one_to_one else "",
                ),
            )
            for index, parts in enumerate(runs)
        ]

    def _snapped(self, cuts: list[int]) -> Iterator[int]:
        """A cut through what could be copied or kept moves to the nearer end of that."""
        groups = self._ranges.groups if cuts else []
        units = list(runs_by_shard(groups)) if self.split.old_shards else [g.rows for g in groups]
        for cut in cuts:
            place = bisect_right(units, cut, key=lambda unit: unit.stop)
            unit = units[place] if place < len(units) and cut in units[place] else range(cut, cut)
            yield unit.start if cut - unit.start <= unit.stop - cut else unit.stop

    def _task_count(self, total: float) -> int:
        """Depends on the data and the options alone, never on the number of cores."""
        if cap := self.split.settings.max_shard_size:
            if self._export.detached:
                return max(1, int(total / (cap * _SHARDS_PER_CLUSTER_TASK)))
            # One task uses all cores too, unless its files must be inflated in order.
            return max(1, int(total / (cap * _SHARDS_PER_TASK))) if self.split.rows is None else 1
        small = min(_WANTED_SHARDS, int(total / _SMALLEST_DEFAULT_SHARD))
        return max(1, small, math.ceil(total / (DEFAULT_MAX_SHARD_SIZE * _HEADROOM)))


@dataclass(frozen=True)
class Plan:
    """The tasks of a split, and what they are expected to write."""

    tasks: list[Task]
    types: InferredTypes | None
    estimated_bytes: float
    footer_bytes: int
    estimated_rows: int | None

    @property
    def shard_bytes(self) -> tuple[int, ...]:
        """The estimated size of each shard."""
        total = sum(task.size for task in self.tasks)
        sizes = []
        for task in self.tasks if total else ():
            size = self.estimated_bytes * task.size / total
            count = len(task.cuts) or math.ceil(size / (task.max_shard_bytes or math.inf)) or 1
            sizes += [round(size / count) + self.footer_bytes] * count
        return tuple(sizes)


def in_fixed_shards(tasks: Sequence[Task], rows: int, count: int) -> list[Task]:
    """One task that cuts files which cannot be sliced into `count` shards of equal rows."""
    edges = _evenly(rows, min(count, rows))
    whole = replace(
        tasks[0],
        parts=[part for task in tasks for part in task.parts],
        size=sum(task.size for task in tasks),
        names=replace(tasks[0].names, task=None),
        cuts=[stop - start for start, stop in pairwise(edges)],
    )
    return [whole]


def _sampling(split: Split, thorough: bool) -> tuple[int, int]:
    """How many samples to take, and of how many bytes."""
    weight = sum(part.weight for part in split.parts)
    if split.rows is None:
        count, size = 2 + weight // (128 * _MIB), 8 * _MIB if thorough else _MIB
    elif thorough:  # In a small sample, a dictionary takes more than its share.
        count, size = 1 + 4 * weight // _MIB, min(max(_MIB, weight // 128), 8 * _MIB)
    else:
        # Each column of each sample costs time, as in a row group.
        stretch = max(_MIB, _SMALLEST_CHUNK * split.schema.width if split.schema else 0)
        count, size = max(min(8, 1 + weight // stretch), weight // (128 * _MIB)), _MIB // 8
    if split.rows is not None and split.schema and split.schema.has_media:
        count = _MOST_SAMPLES  # Media that is given by path does not show in the weight.
    return min(count, _MOST_SAMPLES), size


def _evenly(rows: int, count: int) -> list[int]:
    """The edges of `count` runs, as `Dataset.shard` cuts them."""
    size, longer = divmod(rows, max(1, count))
    return [index * size + min(index, longer) for index in range(count + 1)]


def _grouped(parts: Sequence[Part], sizes: Floats, count: int) -> list[list[Part]]:
    """About `count` runs of whole parts, of about one size."""
    middles = np.cumsum(sizes) - sizes / 2
    owners = np.minimum(middles * count // max(1, sizes.sum()), count - 1)
    pairs = groupby(zip(owners, parts, strict=True), key=lambda pair: pair[0])
    return [[part for _, part in run] for _, run in pairs]


def _read_by(parts: Sequence[Part], shards: Mapping[str, StoredFile]) -> dict[str, StoredFile]:
    """Those of the shards that the parts read, which are all that their task has to carry."""
    paths = {group.shard.file.name for part in parts for group in part.groups} if shards else set()
    return {path: shards[path] for path in paths if path in shards}


def _stem(name: str) -> str:
    stem = re.sub(rf"(?i)\.\w+({COMPRESSED})?$", "", posixpath.basename(name))
    return harmless_stem(stem)
