"""Shuffled and mixed open datasets, beside `load_from_disk` and Lance, in CPU time of all threads.

Each measure of a turn runs in a new process that has done its imports, for hfx and then for its
peer, with the files in the page cache. Two workloads are read at a time; saving runs alone.

A loop, a `map` and a column take the first 100,000 rows of a shuffled order, or 128 MB if that is
less. hfx pays for all its reading ahead within those, so over a whole epoch its ratio is lower.
Random rows come as Arrow, after some to warm up. Memory is the peak of anonymous memory over that
after opening and choosing the rows, once, in a walk over two windows and then random batches. The
export of ten times the size repeats the shards through hard links, and gets one window.

`--only` names measures. Saving takes longest, so by default only `text` is saved, and not at ten
times the size: `--only saving larger-saving` does both for all workloads. Rows in order would
be copied, which the suite `mapping` measures, so here they are made to be encoded.
"""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import datasets
import numpy as np
import psutil
import pyarrow as pa

import hfx
from hfx.pipeline.tasks import Task
from tests.benchmarks import workloads
from tests.benchmarks.measure import anonymous_bytes, megabytes, print_table, ratios, spread, warm
from tests.benchmarks.reading import apart, repeated, write_lance

# With the column that is read alone.
WORKLOADS = {"text": "url", "tokens": "attention_mask", "short": "label", "code": "path"}
WALK_ROWS, WALK_BYTES = 100_000, 128e6
BATCH, WARMING_BATCHES, RANDOM_ROWS = 32, 20, 1600
TITLES = {
    "loop": "A loop over shuffled rows, over `load_from_disk`'s",
    "map": "An unbatched `map` over shuffled rows, over `load_from_disk`'s",
    "column": "A column of a shuffled dataset as a list, over `load_from_disk`'s",
    "row": "One random row, over Lance's",
    "batches": "Random batches of 32, over Lance's",
    "saving": "Saving shuffled over encoding the rows in order",
    "larger-saving": "The same at ten times the size, once",
    "mixing": "Bytes in the cache after mixing, apart from row numbers",
    "memory": "Anonymous memory when reading, MB",
    "larger-memory": "The same at ten times the size, MB",
}


def run(arguments):
    names, scratch = arguments.workloads or list(WORKLOADS), arguments.data / "scratch"
    wanted = arguments.only or [each for each in TITLES if each != "larger-saving"]
    shutil.rmtree(scratch, ignore_errors=True)
    with ThreadPoolExecutor(2) as pool:
        prepare = partial(apart, _prepare, arguments.data, arguments.mb, wanted)
        places = dict(zip(names, pool.map(prepare, names), strict=True))
        os.sync()
        read = partial(_read, wanted, arguments.repeat)
        found = dict(zip(names, pool.map(read, places.values()), strict=True))
    for name in names if arguments.only else names[:1]:
        if "saving" in wanted:
            found[name]["saving"] = _saving(places[name], places[name].export, arguments.repeat)
        if "larger-saving" in wanted:
            found[name]["larger-saving"] = _saving(places[name], places[name].larger, 1)
    rows = [[TITLES[each], *(found[name].get(each, "") for name in names)] for each in wanted]
    print_table(["In CPU time", *(f"`{name}`" for name in names)], rows)
    shutil.rmtree(scratch)


class Places:
    """The folders of one workload."""

    def __init__(self, data, name):
        self.name, self.saved, own = name, data / name, data / "scratch" / name
        self.export, self.larger = own / "export", own / "export-larger"
        self.lance, self.cache, self.out = own / "rows.lance", own / "cache", own / "out"


def _prepare(data, size, wanted, name):
    places = Places(data, name)
    workloads.ensure(data, name, size)
    hfx.save(datasets.load_from_disk(places.saved), places.export)
    repeated(places.export, 10)
    if {"row", "batches"} & set(wanted):
        write_lance(places.saved, places.lance)
    return places


def _read(wanted, repeat, places):
    for folder in places.saved, places.export, places.lance:
        warm(folder)
    found = {}
    for measure in wanted:
        if measure in PAIRED:
            call = partial(_apart, PAIRED[measure], places)
            turns = [(call(is_hfx=True), call(is_hfx=False)) for _ in range(repeat)]
            found[measure] = spread(ratios(*zip(*turns, strict=True)))
        elif measure in ONCE:
            found[measure] = _apart(ONCE[measure], places)
    return found


def _saving(places, export, repeat):
    warm(export)
    call = partial(_apart, _save, places, export=export)
    turns = [(call(is_shuffled=True), call(is_shuffled=False)) for _ in range(repeat)]
    return spread(ratios(*zip(*turns, strict=True)))


def _apart(function, places, **options):
    try:
        return apart(_with_cache, partial(function, places, **options), places.cache)
    finally:
        for folder in places.cache, places.out:
            shutil.rmtree(folder, ignore_errors=True)


def _with_cache(call, cache):
    datasets.config.HF_DATASETS_CACHE = cache
    return call()


def _cpu_seconds(call):
    began = time.process_time()
    call()
    return time.process_time() - began


def _shuffled(data, most_rows, most_bytes, row_bytes):
    """What `shuffle().take()` gives, without the time for the rest of the order."""
    count = min(len(data), most_rows, int(most_bytes / row_bytes))
    order = np.random.default_rng(0).choice(len(data), count, replace=False)
    return data.select(order, keep_in_memory=True)


def _walk(walk, places, is_hfx):
    opened = hfx.load_from_disk(places.export)
    data = opened if is_hfx else datasets.load_from_disk(places.saved)
    data = _shuffled(data, WALK_ROWS, WALK_BYTES, opened.data.row_bytes)
    return _cpu_seconds(lambda: walk(data, places))


def _loop(data, places):
    assert sum(1 for _ in data) == len(data)


def _map(data, places):
    places.out.mkdir()
    mapped = data.map(lambda row: {"one": 1}, cache_file_name=str(places.out / "mapped.arrow"))
    assert len(mapped) == len(data)


def _column(data, places):
    assert len(list(data[WORKLOADS[places.name]])) == len(data)


def _random(size, places, is_hfx):
    if is_hfx:
        data = hfx.load_from_disk(places.export).with_format("arrow")
        count, take = len(data), lambda rows: data[rows if len(rows) > 1 else rows[0]]
    else:
        import lance

        data = lance.dataset(places.lance)
        count, take = data.count_rows(), data.take
    random = np.random.default_rng(0)
    for rows in random.integers(0, count, (WARMING_BATCHES, BATCH)).tolist():
        assert len(take(rows)) == BATCH
    wanted = random.integers(0, count, (RANDOM_ROWS // size // (4 if size == 1 else 1), size))
    return _cpu_seconds(lambda: [len(take(rows)) for rows in wanted.tolist()])


def _save(places, export, is_shuffled):
    data = hfx.load_from_disk(export)
    data = data.shuffle(0) if is_shuffled else data
    with mock.patch.object(Task, "may_copy", False):
        return _cpu_seconds(lambda: hfx.save(data, places.out))


def _mixing(places):
    data = hfx.load_from_disk(places.export)
    some = data.take(min(len(data), WALK_ROWS)).shuffle(0)
    renamed = some.rename_columns({name: f"other_{name}" for name in some.column_names})
    for mix in (
        datasets.concatenate_datasets([data, data]),
        datasets.concatenate_datasets([some, renamed.shuffle(1)], axis=1),
        datasets.interleave_datasets([some, some.shuffle(1)]),
        data.add_column("weight", np.zeros(len(data))),
        some.add_column("weight", np.zeros(len(some))),
        data.add_item(data[0]).repeat(3).flatten(),
        hfx.load_from_disk(places.export, split="train+train[:10%]"),
    ):
        assert mix[len(mix) - 1]
    return sum(
        file.stat().st_size
        for file in places.cache.rglob("*.arrow")
        if pa.ipc.open_stream(pa.memory_map(str(file))).schema.names != ["indices"]
    )


def _memory(is_larger, places):
    data = hfx.load_from_disk(places.larger if is_larger else places.export).with_format("arrow")
    windows = 1 if is_larger else 2
    walk = _shuffled(data, windows << 19, windows * WALK_BYTES, data.data.row_bytes)
    process, done = psutil.Process(), threading.Event()
    sizes = [anonymous_bytes(process)]

    def watch():
        while not done.wait(0.01):
            sizes.append(anonymous_bytes(process))

    (watcher := threading.Thread(target=watch)).start()
    try:
        assert sum(map(len, walk.iter(100))) == len(walk)
        for rows in np.random.default_rng(1).integers(0, len(data), (50, BATCH)).tolist():
            assert len(data[rows]) == BATCH
    finally:
        done.set()
        watcher.join()
    return megabytes(max(sizes) - sizes[0])


PAIRED = {
    "loop": partial(_walk, _loop),
    "map": partial(_walk, _map),
    "column": partial(_walk, _column),
    "row": partial(_random, 1),
    "batches": partial(_random, BATCH),
}
ONCE = {
    "mixing": _mixing,
    "memory": partial(_memory, False),
    "larger-memory": partial(_memory, True),
}
