"""`hfx.map` and copying on `text`, beside stock's `map`, datatrove and `cp`.

Each contender of a turn runs in a new process that has done its imports, with its input in the
page cache. The tokeniser hashes words, and so is far cheaper than a real one, which would hide
the rest. Stock and hfx call it in batches of 1,000 on two processes, and datatrove for each
document of the export's shards. Disk is the most that output and cache take at any time. Memory is
the peak of anonymous memory of all processes while a cheaper function runs on two of them. The
export of ten times the size repeats the shards through hard links.
"""

import multiprocessing
import os
import resource
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from functools import partial
from zlib import crc32

import datasets
import psutil

import hfx
from tests.benchmarks import workloads
from tests.benchmarks.measure import (
    anonymous_bytes,
    megabytes,
    print_table,
    ratios,
    size_of,
    spread,
    touch_free_memory,
    warm,
)
from tests.benchmarks.reading import apart, repeated

PROCESSES, COLUMNS = 2, ["text", "timestamp", "url"]


def run(arguments):
    shutil.rmtree(scratch := arguments.data / "scratch", ignore_errors=True)
    workloads.ensure(arguments.data, "text", arguments.mb)
    saved, export, out = arguments.data / "text", scratch / "export", scratch / "out"
    apart(_prepare, saved, export, arguments.mb)
    jobs = {
        "tokenising": {
            "hfx": partial(_tokenise, export),
            "stock": partial(_tokenise_as_stock, saved),
            "datatrove": partial(_tokenise_with_datatrove, export),
        },
        "column": {"hfx": partial(_add_column, export), "save": partial(_save, saved)},
        "copying": {"hfx": partial(_copy, export), "cp": partial(_cp, export)},
        "memory": {
            "larger": partial(_count_words, scratch / "export-larger"),
            "hfx": partial(_count_words, export),
        },
    }
    found = {
        job: [
            {name: _turn(call, saved, export, out) for name, call in contenders.items()}
            for _ in range(1 if job == "memory" else arguments.repeat)
        ]
        for job, contenders in jobs.items()
        if job in (arguments.only or jobs)
    }
    rows = []
    for title, job, key, above, below in (
        ("Tokenising, speed over stock's", "tokenising", "seconds", "stock", "hfx"),
        ("The same over datatrove's", "tokenising", "seconds", "datatrove", "hfx"),
        ("The most disk in use, over stock's", "tokenising", "disk", "hfx", "stock"),
        ("Adding a column made from `url`, CPU time over a save's", "column", "cpu", "hfx", "save"),
        ("Copying an open export, time over `cp` and `sync`", "copying", "seconds", "hfx", "cp"),
        (
            "Memory at ten times the size over this, once",
            "memory",
            "peak",
            "larger",
            "hfx",
        ),
    ):
        if job in found:
            own, one, other = ([t[n][key] for t in found[job]] for n in ("hfx", above, below))
            is_time = key in ("seconds", "cpu")
            shown = f"{spread(own)} s" if is_time else f"{megabytes(max(own))} MB"
            rows.append([title, spread(ratios(one, other)), shown])
    rows.append(["Shards written to delete three neighbouring rows", apart(_delete, export), ""])
    print_table(["Measure", "Result", "hfx takes"], rows)
    shutil.rmtree(scratch)


def _prepare(saved, export, size):
    hfx.save(datasets.load_from_disk(saved), export, num_shards=None if size > 300 else 4)
    repeated(export, 10)


def _turn(call, saved, export, out):
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()
    warm(saved), warm(export), touch_free_memory(export)
    return apart(_watched, call, out)


def _watched(call, out):
    import datatrove.pipeline.writers  # noqa: F401

    hfx.map, hfx.save  # noqa: B018 (They are imported on first use.)
    datasets.disable_progress_bars()
    multiprocessing.set_start_method("fork", force=True)  # As in a plain script.
    most, process, done = {"disk": 0, "peak": 0}, psutil.Process(), threading.Event()

    def look():
        with suppress(psutil.Error, OSError, TypeError):
            most["disk"] = max(most["disk"], size_of(out))
            family = [process, *process.children(recursive=True)]
            most["peak"] = max(most["peak"], sum(map(anonymous_bytes, family)))

    def watch():
        while not done.wait(0.25):
            look()

    (watcher := threading.Thread(target=watch)).start()
    began, used = time.perf_counter(), _cpu_seconds()
    try:
        call(out)
        times = {"seconds": time.perf_counter() - began, "cpu": _cpu_seconds() - used}
    finally:
        done.set()
        watcher.join()
    look()
    return times | most


def _cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _ids(text):
    return [crc32(word) & 0xFFFF for word in text.encode().split()]


def _tokens(batch):
    ids = list(map(_ids, batch["text"]))
    return {"input_ids": ids, "attention_mask": [[1] * len(each) for each in ids]}


_TOKENISING = {"batched": True, "remove_columns": COLUMNS, "num_proc": PROCESSES}


def _tokenise(export, out):
    hfx.map(export, _tokens, out / "tokens", **_TOKENISING)


def _tokenise_as_stock(saved, out):
    data = datasets.load_from_disk(saved)
    mapped = data.map(_tokens, cache_file_name=str(out / "cache.arrow"), **_TOKENISING)
    mapped.save_to_disk(out / "tokens")


def _tokenise_with_datatrove(export, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.writers import ParquetWriter

    def tokenised(writer, document):
        ids = _ids(document.text)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    pipeline = [
        ParquetReader(str(export / "data"), read_metadata=False),
        ParquetWriter(str(out / "tokens"), compression="zstd", adapter=tokenised),
    ]
    logs = str(out / "logs")
    LocalPipelineExecutor(pipeline, PROCESSES, PROCESSES, logs, start_method="fork").run()


def _add_column(export, out):
    hfx.map(export, lambda url: {"site": url.split("/")[2]}, out / "wider", input_columns="url")


def _save(saved, out):
    hfx.save(datasets.load_from_disk(saved), out / "export")


def _copy(export, out):
    hfx.save(hfx.load_from_disk(export), out / "copy")


def _cp(export, out):
    subprocess.run(["cp", "-r", "--reflink=never", export, out / "copy"], check=True)
    os.sync()


def _count_words(export, out):
    def counted(batch):
        return {"words": [text.count(" ") for text in batch["text"]]}

    hfx.map(export, counted, out / "counts", **_TOKENISING)


def _delete(export):
    def files():
        return {path.stat().st_ino for path in export.rglob("*.parquet")}

    before, gone = files(), range(middle := len(hfx.load_from_disk(export)) // 3, middle + 3)
    options = {"with_indices": True, "input_columns": "url", "overwrite": True}
    hfx.map(export, None, export, filter=lambda url, number: number not in gone, **options)
    return f"{len(files() - before)} of {len(before)}"
