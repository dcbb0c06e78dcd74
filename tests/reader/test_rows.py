"""Reading takes only the pages that it needs, and never gives wrong rows."""

import multiprocessing
import operator
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress

import duckdb
import numpy as np
import polars
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset

import hfx
from hfx.reader import rows as shard_rows
from hfx.reader import shard as caches
from hfx.reader import stored
from hfx.reader.shard import Shard
from tests.support.checks import numbered, span
from tests.support.reads import mixed

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture
def reads(monkeypatch):
    """The name and size of each piece that is read from a shard."""
    found, read = [], Shard.read

    def counted(shard, ranges):
        found.extend((shard.file.name, stop - start) for start, stop in ranges)
        return read(shard, ranges)

    monkeypatch.setattr(Shard, "read", counted)
    return found


def assert_reads_as(dataset, table):
    arrow, random = dataset.with_format("arrow"), np.random.default_rng(0)
    for size in (1, 32, 500):
        rows = random.integers(0, len(table), size)
        assert arrow[rows].equals(table.take(rows).cast(arrow[0].schema))
    assert pa.concat_tables(arrow.iter(999)).equals(table.cast(arrow[0].schema))


@pytest.mark.parametrize("compression", ["zstd", "snappy", "lz4", "none"])
def test_any_rows_of_many_pages_groups_and_shards(out, compression, monkeypatch):
    monkeypatch.setattr(stored, "_RUN_BYTES", 100_000)
    monkeypatch.setattr("hfx.reader.rows._ROUND_BYTES", 200_000)
    table = mixed(9000)
    hfx.save(Dataset(table, fingerprint="x"), out, compression=compression, num_shards=2)
    assert_reads_as(hfx.load_from_disk(out), table)


WRITERS = {
    "no page index": lambda table, path: pq.write_table(table, path, 2000),
    "pages of version 2": lambda table, path: pq.write_table(
        table, path, 2000, write_page_index=True, data_page_size=999, data_page_version="2.0"
    ),
    "a dictionary that overflows": lambda table, path: pq.write_table(
        table, path, write_page_index=True, data_page_size=999, dictionary_pagesize_limit=999
    ),
    "polars": lambda table, path: polars.from_arrow(table).write_parquet(path, data_page_size=999),
    "duckdb": lambda table, path: duckdb.from_arrow(table).write_parquet(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_parquet_of_other_writers(tmp_path, writer, monkeypatch):
    monkeypatch.setattr(shard_rows, "_PIECE_BYTES", 10_000)
    monkeypatch.setattr(caches.ROWS, "_most", 100_000)
    WRITERS[writer](table := mixed(5000), path := tmp_path / "a.parquet")
    assert_reads_as(hfx.load_from_disk(path)["train"], table)


def test_maps_dictionaries_and_empty_groups_of_other_writers(tmp_path):
    pairs = pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"map": pairs, "kind": pa.array(["x", "y"]).dictionary_encode()})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, write_page_index=True) as writer:
        for part in (table[:0], table, table[:0], table):
            writer.write_table(part)
    opened = hfx.load_from_disk(tmp_path / "a.parquet", split="train")
    assert opened[[3, 0]] == {"map": [None, [{"key": "a", "value": 1}]], "kind": ["y", "x"]}


def test_a_row_costs_a_few_pages_of_one_shard(out, reads):
    hfx.save(numbered(0, 4000, 2000), out, num_shards=4)
    opened = hfx.load_from_disk(out).shuffle(0).select_columns(["text"])
    assert reads == []
    opened[0]
    assert len({name for name, _ in reads}) == 1
    assert sum(size for _, size in reads) < 50_000


def test_a_loop_over_row_numbers_reads_ahead(out, reads):
    hfx.save(numbered(0, 2000, 1000), out)
    opened = hfx.load_from_disk(out).select(range(0, 2000, 3))
    assert [row["id"] for row in opened] == list(range(0, 2000, 3))
    assert len(reads) < 40


def test_older_shards_take_the_wider_features_of_their_split(out):
    hfx.save(Dataset.from_dict({"n": [1], "s": [{"a": 1}], "late": [None]}), out)
    with pytest.warns(UserWarning, match="features widen"):
        hfx.save([{"n": 0.5, "s": {"a": 0.5, "b": "x"}, "late": "y", "new": "z"}], out, append=True)
    expected = {"n": 1.0, "s": {"a": 1.0, "b": None}, "late": None, "new": None}
    opened = hfx.load_from_disk(out)
    assert (repr(opened[0]), opened[[1, 0]]["new"]) == (repr(expected), ["z", None])


def test_a_cached_map_follows_the_content(out):
    def mapped(path):
        dataset = hfx.load_from_disk(path).map(lambda row: {"twice": 2 * row["id"]})
        return list(dataset["twice"]), os.stat(dataset.cache_files[0]["filename"]).st_ino

    hfx.save(numbered(0, 2), out)
    hfx.save(numbered(2, 3), out, append=True)
    assert mapped(out) == mapped(out)
    before = mapped(out)
    hfx.compact(out)
    assert mapped(out) == before
    hfx.save(numbered(1, 3), out)
    assert mapped(out)[0] == [2, 4]


def test_cleaning_the_cache_takes_what_earlier_versions_left(out, cache):
    def secrets():
        return [file for file in cache.rglob("*.arrow") if b"secret" in file.read_bytes()]

    rows = Dataset.from_dict({"text": ["secret", "fine"]})
    hfx.save({"train": rows, "test": rows, "gone": rows}, out)
    hfx.load_from_disk(out).map(lambda row: {"n": 1})
    assert len(hfx.load_from_disk(out)["train"].data.table) == 2
    assert len(secrets()) == 4
    shutil.rmtree(out)
    hfx.save({"train": rows.skip(1), "test": rows.skip(1)}, out)
    mapped = hfx.load_from_disk(out).map(lambda row: {"n": 2})
    assert sum(mapped.cleanup_cache_files().values()) == 4
    assert not secrets()
    assert pickle.loads(pickle.dumps(mapped))["test"][:] == {"text": ["fine"], "n": [2]}


def test_it_pickles_small_and_holds_no_file(out):
    hfx.save(numbered(0, 200), out, num_shards=100)
    opened = hfx.load_from_disk(out)
    unread = pickle.dumps(opened)
    assert list(opened["id"]) == span(0, 200)
    assert pickle.dumps(opened) == unread
    assert len(unread) < 4000
    process = psutil.Process()
    assert not [each for each in process.open_files() if str(out) in each.path]
    with suppress(AttributeError):  # macOS does not tell.
        assert not [each for each in process.memory_maps() if str(out) in each.path]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_threads_and_processes_share_it(out):
    hfx.save(numbered(0, 600, 500), out, num_shards=3)
    opened = hfx.load_from_disk(out)
    keys = [*range(100), *np.random.default_rng(0).integers(0, 600, (30, 8)).tolist()]
    with ThreadPoolExecutor(4) as pool:
        assert [each["id"] for each in pool.map(opened.__getitem__, keys)] == keys
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            assert pool.submit(operator.getitem, opened, [599, 0]).result()["id"] == [599, 0]
    odd = opened.filter(lambda row: row["id"] % 2, num_proc=2)
    assert list(odd["id"]) == list(range(1, 600, 2))


def test_long_runs_of_tokens_are_the_same_while_another_thread_decodes(out):
    tokens = [[(row * n) % 5000 for n in range(1000 + row)] for row in range(300)]
    hfx.save(Dataset.from_dict({"ids": tokens}), out)
    opened = hfx.load_from_disk(out)
    assert opened[7]["ids"] == tokens[7]  # Its decoder is kept, and its dictionary is not.
    with shard_rows._NUMPY:
        assert opened[20:]["ids"] == tokens[20:]
