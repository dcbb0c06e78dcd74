"""The jobs that are timed. Each runs in a process of its own, and prepares before the clock starts.

A contender takes the workload's name, the data folder and an output folder, and returns the
function to time. All write zstd level 1, except the recipe and `save_to_disk`, which are timed
as people use them.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import datasets
import pyarrow as pa

CORES = len(os.sched_getaffinity(0))
CORPORA = ("c4", "oscar")
TABLES = ("text", "shuffled", "skewed", "tokens")
CONTENDERS = {}


def contender(name, *workloads):
    def register(function):
        CONTENDERS[name] = (function, workloads)
        return function

    return register


def dataset(workload, data):
    if workload == "images":
        paths = sorted(map(str, (data / "images").iterdir()))
        return datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    if workload == "shuffled":
        return dataset("text", data).shuffle(seed=0, keep_in_memory=True)
    return datasets.load_from_disk(data / workload)


def corpus_files(workload, data):
    return sorted(map(str, (data / workload).rglob("*.json*")))


def import_all_of_hfx(checkout=None):
    sys.path[:0] = [checkout] if checkout else []
    import hfx

    assert hfx.__file__.startswith(checkout or "")
    for module in pkgutil.walk_packages(hfx.__path__, "hfx."):
        if not re.search("__main__|cli|arrays|episodes|hub|s3", module.name):
            importlib.import_module(module.name)
    return hfx


@contender("hfx", *TABLES, "images", *CORPORA)
def hfx_default(workload, data, out, checkout=None):
    hfx = import_all_of_hfx(checkout)
    if workload in TABLES or workload == "images":
        rows = dataset(workload, data)
        return lambda: hfx.save(rows, out)
    return lambda: hfx.convert(data / workload, out)


@contender("hfx migrate", "text")
def hfx_migrate(workload, data, out, checkout=None):
    """With the read-back comparison that migrating in place makes."""
    hfx = import_all_of_hfx(checkout)
    return lambda: hfx.migrate(data / workload, out, verify=True)


if baseline := os.environ.get("HFX_BASELINE"):
    for name, (function, able) in list(CONTENDERS.items()):
        contender(name.replace("hfx", "baseline"), *able)(partial(function, checkout=baseline))


@contender("recipe", *TABLES, "images", *CORPORA)
def recipe(workload, data, out):
    prepared = None if workload in CORPORA else dataset(workload, data)

    def run():
        rows = prepared
        if workload in CORPORA:
            files, cache = corpus_files(workload, data), out.with_name("cache")
            rows = datasets.load_dataset("json", data_files=files, split="train", cache_dir=cache)
        count = 3  # Shards of at most 500 MB, as `save_to_disk` cuts 1 GB.
        for index in range(count):
            shard = rows.shard(count, index, contiguous=True)
            if workload == "images":
                shard = shard.with_format("arrow").map(
                    datasets.table.embed_table_storage, batched=True, keep_in_memory=True
                )
            shard.to_parquet(out / f"train-{index:05d}.parquet")

    out.mkdir()
    return run


@contender("save_to_disk", *TABLES, "images")
def save_to_disk(workload, data, out):
    rows = dataset(workload, data)
    return lambda: rows.save_to_disk(out)


@contender("Polars", "text", "tokens", *CORPORA)
def polars(workload, data, out):
    import polars as pl

    def run():
        if workload in CORPORA:
            frame = pl.scan_ndjson(corpus_files(workload, data))
        else:
            frame = pl.from_arrow(table, rechunk=False).lazy()
        frame.sink_parquet(out / "train.parquet", compression="zstd", compression_level=1)

    table = None if workload in CORPORA else dataset(workload, data).data.table
    out.mkdir()
    return run


@contender("DuckDB", "text", "tokens", *CORPORA)
def duckdb(workload, data, out):
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    if workload in CORPORA:
        rows = f"read_json({corpus_files(workload, data)!r}, format='newline_delimited')"
    else:
        connection.register(rows := "source", dataset(workload, data).data.table)
    options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1"
    out.mkdir()
    return lambda: connection.execute(f"COPY (FROM {rows}) TO '{out}/train.parquet' ({options})")


@contender("hfx from CSV")
def hfx_from_csv(folder, data, out):
    hfx = import_all_of_hfx()
    return lambda: hfx.convert(data / folder, out)


@contender("Polars from CSV")
def polars_from_csv(folder, data, out):
    import polars as pl

    out.mkdir()
    return lambda: pl.scan_csv(data / folder / "train.csv").sink_parquet(
        out / "train.parquet", compression="zstd", compression_level=1
    )


@contender("DuckDB from CSV")
def duckdb_from_csv(folder, data, out):
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    rows = f"read_csv('{data}/{folder}/train.csv')"
    options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1"
    out.mkdir()
    return lambda: connection.execute(f"COPY (FROM {rows}) TO '{out}/train.parquet' ({options})")


@contender("datatrove", *CORPORA)
def datatrove(workload, data, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import ParquetWriter

    reader = JsonlReader(str(data / workload), text_key="text" if workload == "c4" else "content")
    pipeline = [reader, ParquetWriter(str(out), compression="zstd")]
    logs = str(out.with_name("cache"))
    return LocalPipelineExecutor(pipeline, CORES, CORES, logs, start_method="fork").run


@contender("codec alone", "text", "tokens", *CORPORA)
def codec_alone(workload, data, out):
    """Only compress the same bytes, in pages of 1 MB on all cores; for corpora, inflate first."""
    from isal import igzip
    from zstandard import ZstdDecompressor

    def compress(pages):
        codec = pa.Codec("zstd", 1)
        return sum(len(codec.compress(page)) for page in pages)

    def inflated(path):
        with open(path, "rb") as file:
            gzipped = path.endswith(".gz")
            stream = igzip.open(file) if gzipped else ZstdDecompressor().stream_reader(file)
            yield from iter(lambda: stream.read(1 << 20), b"")

    def pages(batch):
        for buffer in filter(None, (each for column in batch for each in column.buffers())):
            yield from (
                buffer[start : start + (1 << 20)] for start in range(0, len(buffer), 1 << 20)
            )

    if workload in CORPORA:
        jobs = map(inflated, corpus_files(workload, data))
    else:
        jobs = map(pages, dataset(workload, data).data.table.to_batches())
    return lambda: sum(ThreadPoolExecutor(CORES).map(compress, jobs))


@contender("stock load")
def stock_load(workload, data, out):
    """A plain load of what a contender wrote, into an empty cache."""
    if (out / "state.json").exists():
        return lambda: datasets.load_from_disk(out)
    cache = out.with_name("cache") / "load"
    if (out / "README.md").exists():
        configs = datasets.get_dataset_config_names(str(out))
        return lambda: [datasets.load_dataset(str(out), name, cache_dir=cache) for name in configs]
    return lambda: datasets.load_dataset("parquet", data_dir=str(out), cache_dir=cache)


if __name__ == "__main__":
    name, workload, data, out = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        job = CONTENDERS[name][0](workload, Path(data), Path(out))
        began = time.perf_counter()
        job()
    print(json.dumps(time.perf_counter() - began))
