"""Reading an export with `hfx.load_from_disk`, beside Lance, `load_from_disk` and stock.

The readers take turns, each in a new process that has done its imports, with an empty cache and
its files in the page cache. Each opens the data and reads row 0, reads random batches of 32 rows
as Arrow, and then makes one pass in batches of 1,000. Random batches count the CPU time of all
threads, after some batches to warm up; the rest is wall time. Lance has its default settings.
Memory is the peak of anonymous memory over that before opening. The export of ten times the size
repeats the shards through hard links. S3 and the Hub are the test servers on loopback.
"""

import itertools
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import median
from unittest import mock

import datasets
import numpy as np
import psutil

import hfx
from hfx.format.manifest import Manifest
from hfx.reader.shard import Shard
from tests.benchmarks import workloads
from tests.benchmarks.measure import anonymous_bytes, megabytes, print_table, ratios, spread, warm
from tests.support import checks, places, servers

BATCH, BATCHES, WARMING, PASS_BATCH = 32, 100, 20, 1000
HFX, LANCE, SAVED = "hfx.load_from_disk", "Lance", "load_from_disk"
PLAIN, STREAMING = "load_dataset", "load_dataset, streaming"
# Streaming imports torch if it is there.
IMPORTS = "hfx.api.load_from_disk", "datasets.packaged_modules.parquet.parquet", "torch"
# By reader, the suffix of the folder that it reads.
FORMS = {HFX: "-export", LANCE: ".lance", SAVED: "", PLAIN: "-export", STREAMING: "-export"}


def run(arguments):
    scratch, found = arguments.data / "scratch", {}
    shutil.rmtree(scratch, ignore_errors=True)
    for name in ("text", "tokens"):
        workloads.ensure(arguments.data, name, arguments.mb)
        paths = {reader: scratch / f"{name}{suffix}" for reader, suffix in FORMS.items()}
        paths[SAVED] = arguments.data / name
        hfx.migrate(paths[SAVED], paths[HFX])
        apart(write_lance, paths[SAVED], paths[LANCE])
        turns = [
            {reader: _turn(reader, path, scratch / "cache") for reader, path in paths.items()}
            for _ in range(arguments.repeat)
        ]
        _print_readers(name, paths, turns)
        shutil.rmtree(paths[LANCE])
        larger = repeated(paths[HFX], 10)
        found[name] = [
            *_compared(turns),
            *_remote_rows(paths[HFX], scratch / f"{name}-servers"),
            *(megabytes(apart(_memory, path)) for path in (paths[HFX], larger)),
            _many_shards(paths[HFX], scratch / f"{name}-many"),
        ]
    print_table(["Measure of hfx", *found], zip(MEASURES, *found.values(), strict=True))
    shutil.rmtree(scratch)


MEASURES = [
    "Open and first row, times as fast as a cold `load_dataset`",
    "Open and first row, time over that of `load_from_disk`",
    "Bytes written to the cache by reading",
    "Random batches, CPU time over Lance's",
    "One pass in order, times as fast as stock streaming",
    "First row from S3 once open, kB (share of its shard)",
    "First row from the Hub once open, kB (share of its shard)",
    "Peak memory of random reads, MB",
    "The same at ten times the size, MB",
    "Opening 1,000 shards",
]


def _compared(turns):
    def over(key, one, other):
        return ratios([turn[one][key] for turn in turns], [turn[other][key] for turn in turns])

    yield spread(over("open", PLAIN, HFX), 0)
    yield spread(over("open", HFX, SAVED))
    yield max(turn[HFX]["cached"] for turn in turns)
    yield spread(over("random", HFX, LANCE))
    yield spread(over("pass", STREAMING, HFX))


def _print_readers(workload, paths, turns):
    rows = []
    for reader, path in paths.items():
        own = {key: [turn[reader][key] for turn in turns] for key in turns[0][reader]}
        random = spread(own["random"], 3) if "random" in own else ""
        sizes = megabytes(_size(path)), megabytes(median(own["cached"]))
        rows.append([reader, *sizes, spread(own["open"], 0), random, spread(own["pass"])])
    header = ["Files, MB", "Cache, MB", "Open and first row, ms", "Random, CPU ms a row", "Pass, s"]
    print_table([f"`{workload}`", *header], rows)


def apart(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *IMPORTS])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _turn(reader, path, cache):
    os.sync()
    warm(path)
    measured = apart(_read, reader, path, cache) | {"cached": _size(cache)}
    shutil.rmtree(cache, ignore_errors=True)
    return measured


def _read(reader, path, cache):
    datasets.config.HF_DATASETS_CACHE = cache
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    if reader == LANCE:
        import lance
    began = time.perf_counter()
    if reader == LANCE:
        data = lance.dataset(path)
        take, batches = data.take, lambda size: data.to_batches(batch_size=size)
    else:
        data = _open(reader, str(path)).with_format("arrow")
        take, batches = None if reader == STREAMING else data.__getitem__, data.iter
    assert len(take([0]) if take else next(batches(1))) == 1
    measured = {"open": 1000 * (time.perf_counter() - began)}
    if take:
        count = data.count_rows() if reader == LANCE else len(data)
        wanted = np.random.default_rng(0).integers(0, count, (WARMING + BATCHES, BATCH)).tolist()
        for number, rows in enumerate(wanted):
            began = time.process_time() if number == WARMING else began
            assert len(take(rows)) == BATCH
        measured["random"] = 1000 * (time.process_time() - began) / BATCHES / BATCH
    began = time.perf_counter()
    assert sum(map(len, batches(PASS_BATCH))) > 0
    return measured | {"pass": time.perf_counter() - began}


def _open(reader, path):
    if reader in (PLAIN, STREAMING):
        return datasets.load_dataset(path, split="train", streaming=reader == STREAMING)
    return (hfx.load_from_disk if reader == HFX else datasets.load_from_disk)(path)


def write_lance(saved, path):
    import lance

    table = datasets.load_from_disk(saved).data.table
    lance.write_dataset(table.replace_schema_metadata(None), path)


def _memory(path):
    process = psutil.Process()
    before = peak = anonymous_bytes(process)
    data = hfx.load_from_disk(path).with_format("arrow")
    for rows in np.random.default_rng(0).integers(0, len(data), (4 * BATCHES, BATCH)).tolist():
        assert len(data[rows]) == BATCH
        peak = max(peak, anonymous_bytes(process))
    return peak - before


def repeated(export, times):
    """An export that has the same shards several times, through hard links."""
    larger = export.with_name(f"{export.name}-larger")
    shutil.copytree(export, larger, copy_function=os.link)
    path = larger / checks.card(larger)["hfx"]["manifest"]
    manifest = Manifest.parse(path.read_bytes(), str(path))
    (split,), shards = manifest.splits, []
    for turn, shard in itertools.product(range(times), split.shards):
        shards.append(replace(shard, path=f"{shard.path}.{turn}.parquet"))
        os.link(larger / shard.path, larger / shards[-1].path)
    path.unlink()
    path.write_bytes(replace(manifest, splits=[replace(split, shards=shards)]).dump())
    return larger


def _bytes_asked_for(call):
    read = Shard.read
    with mock.patch.object(Shard, "read", autospec=True, side_effect=read) as spy:
        call()
    return sum(stop - start for each in spy.call_args_list for start, stop in each.args[1])


def _remote_rows(export, root):
    """Of one shard of about 64 MB. The row pays for the footer and the page index too."""
    data = hfx.load_from_disk(export)
    data = data.take(min(len(data), int(len(data) * 64e6 / _size(export))))
    root.mkdir()
    with servers.s3(root) as client, servers.hub(root / "hub") as server:
        for place in places.S3(client, root), places.Hub(server):
            size = hfx.save(data, place.url, num_shards=1).bytes
            opened = hfx.load_from_disk(place.url)
            count = _bytes_asked_for(lambda opened=opened: opened[len(opened) // 3])
            yield f"{count / 1000:.0f} ({count / size:.2%})"


def _many_shards(export, folder):
    hfx.save(hfx.load_from_disk(export).take(1000), folder, num_shards=1000)
    began = time.perf_counter()
    count = _bytes_asked_for(lambda: hfx.load_from_disk(folder))
    return f"{1000 * (time.perf_counter() - began):.0f} ms, {count} bytes of shards read"


def _size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
