"""Promises 5 and 6: the sizes of shards and row groups, and bounded memory."""

import random
import threading

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Image, load_dataset

import hfx
from hfx.common.options import Options
from hfx.data.batches import Buffers
from hfx.format.names import ShardNames
from hfx.parquet import thrift
from hfx.parquet.encode import Encoder
from hfx.pipeline import plan
from tests.benchmarks import workloads
from tests.support.checks import ids, numbered, shards, span, splits, stream


def noise(n, size):
    return random.Random(n).randbytes(size)


ROWS = {
    "even": lambda n: noise(n, 500),
    "growing": lambda n: noise(n, n // 4),
    "compressible, then not": lambda n: bytes(2000) if n < 2500 else noise(n, 1500),
    "not compressible, then very": lambda n: noise(n, 1500) if n < 1500 else bytes(20_000),
    "in stripes": lambda n: noise(n, 2000) if n // 100 % 2 else b"a" * 2000,
    "with spikes": lambda n: noise(n, 20_000 if n % 97 == 0 else 200),
}


def page_index(file):
    """The page locations of each column, for each row group."""
    footer = thrift.load(file[-8 - int.from_bytes(file[-8:-4], "little") : -8])
    return [
        [thrift.load(file[chunk[4][1] :][: chunk[5][1]])[1][1][1] for chunk in group[1][1][1]]
        for group in footer[4][1][1]
    ]


@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("rows", ROWS)
def test_no_shard_is_over_the_size_and_they_are_well_filled(out, rows, as_stream):
    data = Dataset.from_dict({"id": span(0, 4000), "blob": [ROWS[rows](n) for n in range(4000)]})
    hfx.save(data.to_iterable_dataset() if as_stream else data, out, max_shard_size="100kB")
    sizes = [file.stat().st_size for file in shards(out)]
    assert len(sizes) >= 10
    assert max(sizes) <= 100_000
    assert np.mean(sizes) >= 75_000
    assert load_dataset(str(out), split="train")["id"] == span(0, 4000)


def test_only_a_row_that_is_too_large_passes_the_size_and_alone(out):
    blobs = [noise(n, 50_000 if n == 20 else 500) for n in range(40)]
    hfx.save(Dataset.from_dict({"blob": blobs}), out, max_shard_size=10_000)
    assert [pq.read_metadata(f).num_rows for f in shards(out) if f.stat().st_size > 10_000] == [1]
    assert load_dataset(str(out), split="train")["blob"] == blobs


def test_media_by_path_counts_with_its_bytes(out, tmp_path):
    paths = [tmp_path / f"{n}.jpg" for n in range(100)]
    for n, path in enumerate(paths):
        path.write_bytes(noise(n, 20_000))
    data = Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", Image())
    estimate = hfx.save(data, out, dry_run=True).bytes
    export = hfx.save(data, out, max_shard_size="200kB")
    assert max(export.splits["train"].shard_bytes) <= 200_000
    assert estimate == pytest.approx(export.bytes, rel=0.1)


@pytest.mark.parametrize("order", [None, "sorted by size"])
def test_row_groups_are_cut_by_bytes(out, order):
    sizes = [5_000_000 if n % 1000 == 0 else 1 for n in range(30_000)]
    data = Dataset(pa.table({"blob": [bytes(size) for size in sizes]}), fingerprint="fixed")
    hfx.save(data.select(np.argsort(sizes)) if order else data, out)
    files = [pq.ParquetFile(file) for file in shards(out)]
    groups = [file.read_row_group(n).nbytes for file in files for n in range(file.num_row_groups)]
    assert sum(groups) > 150e6
    assert max(groups) < 50e6


def test_a_stream_is_held_only_a_few_row_groups_at_a_time(out):
    def allocated():
        return pa.total_allocated_bytes() + pa.system_memory_pool().bytes_allocated()

    start, held = allocated(), []

    def rows():
        for n in range(600):
            held.append(allocated() - start)
            yield {"id": n, "blob": bytes(1_000_000)}

    assert hfx.save(stream(rows), out, num_proc=2).rows == 600
    assert max(held) < 250e6


def test_a_buffer_is_lent_again_only_when_no_slice_of_it_is_left():
    buffers, size = Buffers(), 8 << 20
    first = buffers.lend(size)
    address, piece = first.address, memoryview(first.slice(5, 10))
    del first
    other = buffers.lend(size)
    assert other.address != address
    del piece
    larger = buffers.lend(size + 1)
    assert (larger.address, larger.size) == (address, size + 1)
    del larger
    assert buffers.lend(2 * size).size == 2 * size


def test_default_cuts_depend_on_the_data_and_not_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "_SMALLEST_DEFAULT_SHARD", 200_000)
    data = numbered(0, 4000, 1000).shuffle(seed=0)
    exports = [hfx.save(data, tmp_path / str(cores), num_proc=cores) for cores in (1, 7)]
    one, many = ([file.read_bytes() for file in shards(export.path)] for export in exports)
    assert one == many
    assert len(one) >= 8
    assert min(map(len, one)) > 180_000


def test_no_more_threads_encode_than_there_are_cores(out, monkeypatch):
    threads, encode = set(), Encoder.encode

    def noted(*arguments):
        threads.add(threading.current_thread())
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "encode", noted)
    assert hfx.save(numbered(0, 16_000, 1000), out, num_shards=16, num_proc=2).shards == 16
    assert 1 <= len(threads) <= 2


def page_sizes(out, columns, **options):
    """The stored sizes of each column's pages in the first row group."""
    (shard,) = shards(hfx.save(Dataset(pa.table(columns), fingerprint="x"), out, **options).path)
    return [[page[2][1] for page in pages] for pages in page_index(shard.read_bytes())[0]]


def test_pages_are_small_whatever_the_type(out):
    lengths = np.random.default_rng(0).integers(1, 4000, 1000).tolist()
    blobs = list(map(noise, range(1000), lengths))
    columns = {
        "blob": blobs,
        "floats": [np.frombuffer(blob[: len(blob) // 4 * 4], "f4") for blob in blobs],
        "inside": [{"blobs": [blob[:99], blob], "n": len(blob)} for blob in blobs],
    }
    blob, floats, inside, _ = page_sizes(out, columns, compression="none")
    for sizes in (blob, floats, inside):
        assert 24_000 < np.median(sizes) < 40_000
        assert max(sizes) < 56_000


def test_pages_grow_only_where_small_ones_would_cost_size(out):
    phrases = [noise(n, 200) for n in range(400)]
    chosen = np.random.default_rng(0).integers(0, 400, (4000, 10))
    (repeated,) = page_sizes(out, {"text": [b"".join(phrases[n] for n in row) for row in chosen]})
    (unique,) = page_sizes(out, {"text": [noise(n, 2000) for n in range(4000)]})
    assert len(repeated) < 8e6 / 128e3
    assert len(unique) > 8e6 / 40e3


def test_documents_get_the_smallest_pages_in_every_row_group(out):
    """Larger ones would save them 2% in size, and make a random row a quarter slower."""
    table = pa.concat_tables(workloads.documents(64))
    dataset = Dataset(table, fingerprint="x")
    groups = [
        group
        for shard in shards(hfx.save(dataset, out, num_shards=8).path)
        for group in page_index(shard.read_bytes())
    ]
    assert len(groups) >= 8
    assert all(np.median([page[2][1] for page in text]) < 24_000 for text, *_ in groups)


def test_rows_that_grow_when_they_are_encoded(out):
    values = np.random.default_rng(0).integers(0, 2, 1_000_000).astype("int8")
    data = Dataset(pa.table({"mask": values}), fingerprint="fixed")
    assert hfx.save(data, out, compression="none", verify=True).bytes > 3 * values.nbytes


def test_small_data_is_one_shard(out):
    assert hfx.save(numbered(0, 4000, 1000), out).shards == 1


def test_num_shards_for_all_splits_or_for_each(out):
    data = splits(train=(0, 10), test=(10, 13))
    hfx.save(data, out, num_shards={"train": 4})
    assert [pq.read_metadata(file).num_rows for file in shards(out)] == [3, 3, 3, 2, 2]
    with pytest.warns(UserWarning, match="'test' has too few rows"):
        assert hfx.save(data, out, num_shards=5).shards == 8
    assert ids(out) == {"train": span(0, 10), "test": span(10, 13)}


def test_shard_names_sort_at_any_count():
    places = [(task, index) for task in (0, 9, 99_999, 100_000, 10**6) for index in (0, 1, 100_000)]
    names = [
        ShardNames("data", "train", "0" * 12, task, 10**9).shard(index) for task, index in places
    ]
    assert names == sorted(names)


@pytest.mark.parametrize("codec", ["zstd", "snappy", "gzip", "brotli", "lz4", "none"])
def test_other_readers_read_joined_row_groups(out, codec):
    rows = [
        {
            "id": n,
            "text": noise(n, 100).hex(),
            "tags": [n % 3] * (n % 4),
            "head": {"a": n % 2 or None},
        }
        for n in range(20_000)
    ]
    hfx.save(Dataset.from_list(rows), out, compression=codec, max_shard_size="6MB")
    (file,) = map(str, shards(out))
    assert pq.read_metadata(file).num_row_groups > 2
    assert pq.read_table(file).to_pylist() == pl.read_parquet(file).to_dicts() == rows
    assert pd.read_parquet(file)["text"].tolist() == [row["text"] for row in rows]
    assert duckdb.read_parquet(file).fetchall() == [tuple(row.values()) for row in rows]
    assert duckdb.read_parquet(file).filter("id = 19000").fetchall() == [
        tuple(rows[19_000].values())
    ]


def test_the_page_index_points_at_the_pages_of_each_joined_group(out):
    data = numbered(0, 20_000, 200).add_column("tokens", [[1] * 300] * 20_000)
    hfx.save(data, out, max_shard_size="4MB")
    file = shards(out)[0].read_bytes()
    metadata = pq.read_metadata(shards(out)[0])
    assert metadata.num_row_groups > 3
    for number, group in enumerate(page_index(file)):
        for column, pages in enumerate(group):
            stated = metadata.row_group(number).column(column)
            position, values = stated.data_page_offset, 0
            for page in pages:
                assert page[1][1] == position
                header = thrift.load(file[position : position + 100])
                assert page[2][1] == len(thrift.dump(header)) + header[3][1]
                assert page[3][1] == values // (300 if column == 2 else 1)
                position, values = position + page[2][1], values + header[5][1][1][1]
            start = stated.dictionary_page_offset or stated.data_page_offset
            assert (position - start, values) == (stated.total_compressed_size, stated.num_values)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "9900000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_container_uses_the_cores_of_its_quota(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("hfx.common.options._CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert Options().cores == cores
