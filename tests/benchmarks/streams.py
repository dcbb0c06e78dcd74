"""A shuffled epoch through `hfx.stream`, beside stock's streaming and LitData.

The readers take turns, each in a new process that has done its imports, with an empty cache. Each
opens the data and gives every row as a dict of Python values, to one thread. All have their default
settings, and LitData has its own format, in chunks of 64 MB without compression. It is left out if
it is not installed. Every workload gets a column `id`, in ascending order.

S3 is the MinIO that HFX_TEST_MINIO names, or else moto, on the same cores. A proxy adds the delay.
Bytes are those that the server sends to two ranks of two workers. Memory is the highest peak of
anonymous memory over that before opening. The 10 GB are a list of the same export, read once from
local disk in Arrow batches; with --mb below 200 they shrink fast.
"""

import gc
import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from statistics import median
from urllib.parse import urlsplit

import datasets
import numpy as np
import psutil

import hfx
from tests.benchmarks import proxy, workloads
from tests.benchmarks.contenders import dataset
from tests.benchmarks.measure import (
    anonymous_bytes,
    megabytes,
    print_table,
    ratios,
    size_of,
    spread,
)
from tests.support import servers

WORKLOADS = ("text", "tokens", "images")
HFX, STOCK, LITDATA = "hfx", "stock", "LitData"
MODULES = {
    HFX: "hfx.api.stream",
    STOCK: "datasets.packaged_modules.parquet.parquet",
    LITDATA: "litdata",
}
LOCAL, NEAR, FAR = "local disk", "S3", "S3 with 30 ms"
BATCH, DELAY, BUCKET, CHUNK_BYTES = 256, 0.03, "benchmark", 64 << 20


def run(arguments):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    peers = [name for name in (STOCK, LITDATA) if name in (arguments.only or MODULES)]
    readers = [HFX, *(name for name in peers if find_spec(MODULES[name]))]
    imports = [__name__, "s3fs", "hfx.stores.s3", *(MODULES[name] for name in readers)]
    multiprocessing.get_context("forkserver").set_forkserver_preload(imports)
    shutil.rmtree(scratch := arguments.data / "scratch", ignore_errors=True)
    scratch.mkdir(parents=True)
    port, found = urlsplit(os.environ["AWS_ENDPOINT_URL"]).port, {}
    with servers.s3(scratch) as client, proxy.delaying(port, DELAY) as (far, sent):
        client.create_bucket(Bucket=BUCKET)
        for name in arguments.workloads or WORKLOADS:
            workloads.ensure(arguments.data, name, arguments.mb)
            count = _store(client, name, readers, arguments.data, scratch / name)
            remote = f"s3://{BUCKET}/{name}"
            places = {LOCAL: (str(scratch / name), port), NEAR: (remote, port), FAR: (remote, far)}
            turns = {
                label: [_turn(readers, n, place, count, scratch) for n in range(arguments.repeat)]
                for label, place in places.items()
            }
            found[name] = dict(_compared(turns, readers, count))
            before, export = sent.value, scratch / name / HFX
            with ThreadPoolExecutor(4) as pool:
                shares = pool.map(lambda n, url=remote: _apart(_share, url, far, n), range(4))
                assert sum(shares) == count
            fetched = (sent.value - before) / size_of(export)
            found[name]["Bytes fetched by four workers, over those stored"] = f"{fetched:.2f}"
            size = 1e10 * min(1, arguments.mb / 200) ** 2
            peak = _apart(_memory, [export] * max(1, round(size / 1e6 / arguments.mb)))
            found[name][f"Peak MB at {size / 1e9:.2g} GB, hfx"] = megabytes(peak)
    measures = next(iter(found.values()))
    print_table(["Measure", *found], [[m, *(each[m] for each in found.values())] for m in measures])
    shutil.rmtree(scratch)


def _compared(turns, readers, count):
    def values(label, reader, key):
        return [turn[reader][key] for turn in turns[label]]

    for label in turns:
        ours = values(label, HFX, "epoch")
        yield f"Rows a second, {label}", spread([count / each for each in ours], 0)
        for peer in readers[1:]:
            yield (
                f"The same over {peer}'s, {label}",
                spread(ratios(values(label, peer, "epoch"), ours)),
            )
    for label in turns:
        fresh, resumed = values(label, HFX, "first"), values(label, "resumed", "first")
        yield f"First batch, s, {label}", spread(fresh)
        yield f"First batch at 90% over that, {label}", spread(ratios(resumed, fresh))
    for reader in readers:
        mixing = median(values(LOCAL, reader, "hundredths"))
        yield f"Hundredths in a batch of {BATCH}, {reader}", f"{mixing:.0f}"
    for reader in readers:
        peak = max(each for label in turns for each in values(label, reader, "peak"))
        yield f"Peak MB, {reader}", megabytes(peak)


def _turn(readers, number, place, count, scratch):
    found = {}
    for reader in readers[:: -1 if number % 2 else 1]:  # Nobody always runs first.
        found[reader] = _apart(_epoch, reader, *place, count, scratch / "cache")
        shutil.rmtree(scratch / "cache", ignore_errors=True)
    return found | {"resumed": _apart(_resumed, *place, count * 9 // 10)}


def _apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


# Writing each reader's form


def _store(client, name, readers, data, folder):
    count = _apart(_write, name, readers, data, folder)
    for path in filter(os.path.isfile, folder.rglob("*")):
        with path.open("rb") as file:
            client.put_object(Bucket=BUCKET, Key=str(path.relative_to(folder.parent)), Body=file)
    os.sync()
    return count


def _write(name, readers, data, folder):
    rows = dataset(name, data)
    if name == "images":  # They are noise, which no library could decode.
        rows = rows.cast_column("image", datasets.Image(decode=False))
    hfx.save(rows.add_column("id", np.arange(len(rows))), folder / HFX)
    if LITDATA in readers:
        from litdata.streaming.cache import Cache

        cache = Cache(str(folder / LITDATA), chunk_bytes=CHUNK_BYTES)
        for number, row in enumerate(_plain_rows(folder / HFX)):
            cache[number] = row
        cache.done()
        cache.merge()
    return len(rows)


def _plain_rows(export):
    """With lists as numpy arrays, and an image as its bytes."""
    opened = hfx.load_from_disk(export)
    lists = {name: f.feature.dtype for name, f in opened.features.items() if hasattr(f, "feature")}
    for row in opened:
        row |= {name: np.array(row[name], dtype) for name, dtype in lists.items()}
        yield row | {"image": row["image"]["bytes"]} if "image" in row else row


# Reading, in a process of its own


def _epoch(reader, root, port, count, cache):
    _prepare(port)
    datasets.config.HF_DATASETS_CACHE = cache
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    peak, began = _watch_memory(), time.perf_counter()
    rows = (row for row in _open(reader, root, cache))  # LitData's iterator can start over.
    seen = [row["id"] for row in islice(rows, BATCH)]
    first = time.perf_counter() - began
    seen += [row["id"] for row in rows]
    measured = {"first": first, "epoch": time.perf_counter() - began, "peak": peak()}
    assert sorted(seen) == list(range(count)), (
        f"{reader} gave {len(seen)} rows of {count} in {root}"
    )
    batches = [seen[start : start + BATCH] for start in range(0, max(1, count - BATCH), BATCH)]
    return measured | {"hundredths": np.mean([len({100 * n // count for n in b}) for b in batches])}


def _open(reader, root, cache):
    if reader == HFX:
        return hfx.stream(f"{root}/{HFX}")
    if reader == STOCK:
        files = f"{root}/{HFX}/data/*.parquet"
        return datasets.load_dataset(
            "parquet", data_files=files, split="train", streaming=True
        ).shuffle(0)
    import litdata

    # Its fastest client has no public setting for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    own_cache = str(cache) if "://" in root else None
    rows = litdata.StreamingDataset(f"{root}/{LITDATA}", own_cache, shuffle=True)
    return map(_with_lists, rows) if root.endswith("tokens") else rows


def _with_lists(row):
    return {key: each.tolist() if hasattr(each, "tolist") else each for key, each in row.items()}


def _resumed(root, port, start):
    _prepare(port)
    began = time.perf_counter()
    rows = iter(hfx.stream(f"{root}/{HFX}", start=start))
    assert list(islice(rows, BATCH))
    return {"first": time.perf_counter() - began}


def _share(root, port, number):
    _prepare(port)
    rows = hfx.stream(f"{root}/{HFX}").shard(2, number % 2).shard(2, number // 2)
    return sum(map(len, rows.with_format("arrow").iter(BATCH)))


def _memory(exports):
    peak = _watch_memory()
    assert sum(map(len, hfx.stream(exports).with_format("arrow").iter(BATCH)))
    return peak()


def _prepare(port):
    gc.freeze()  # No reader pays for the collector's walk over all that was imported.
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"


def _watch_memory():
    """Gives a function that tells the peak since."""
    held = [anonymous_bytes(process := psutil.Process())]

    def watch():
        while True:
            time.sleep(0.05)
            held.append(anonymous_bytes(process))

    threading.Thread(target=watch, daemon=True).start()
    return lambda: max(held) - held[0]
