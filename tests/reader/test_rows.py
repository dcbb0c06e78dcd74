"""Reading takes only the pages that it needs, and never gives wrong rows."""

import base64
import multiprocessing
import operator
import os
import pickle
import shutil
import tracemalloc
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
from hfx.data import batches
from hfx.parquet.pages import Leaf
from hfx.reader import ahead, stored
from hfx.reader import rows as shard_rows
from hfx.reader import shard as caches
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
    for size in (1, 1, 1, 3, 32, 500):
        rows = random.integers(0, len(table), size)
        assert arrow[rows].equals(table.take(rows).cast(arrow[0].schema))
    assert pa.concat_tables(arrow.iter(999)).equals(table.cast(arrow[0].schema))


@pytest.mark.parametrize("compression", ["zstd", "snappy", "lz4", "none"])
def test_any_rows_of_many_pages_groups_and_shards(out, compression, monkeypatch):
    monkeypatch.setattr(ahead, "RUN_BYTES", 100_000)
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
    monkeypatch.setattr("hfx.reader.rows._ROUND_BYTES", 200_000)
    table = mixed(9000)
    hfx.save(Dataset(table, fingerprint="x"), out, compression=compression, num_shards=2)
    assert_reads_as(hfx.load_from_disk(out), table)


def test_a_run_of_rows_that_is_decoded_in_several_rounds(out, monkeypatch):
    monkeypatch.setattr(shard_rows, "_PAGE_GUESS", 0)  # So that two parts of a group share a round.
    table = mixed(9000)
    hfx.save(Dataset(table, fingerprint="x"), out, num_shards=2)
    opened = hfx.load_from_disk(out).data
    for size in 100_000, 200_000, 400_000:
        monkeypatch.setattr(shard_rows, "_ROUND_BYTES", size)
        for start, stop in (0, 9000), (1234, 4400), (4000, 8000):
            assert opened.read(range(start, stop)).equals(table[start:stop].cast(opened.schema))


def test_a_few_rows_of_a_small_column_are_decoded_at_once(out, monkeypatch):
    monkeypatch.setattr(shard_rows, "_ROUND_BYTES", 100_000)
    hfx.save(numbered(0, 500, 2000), out)
    ids = hfx.load_from_disk(out).data.select(["id"]).read(range(500))["id"]
    assert (ids.to_pylist(), ids.num_chunks) == (span(0, 500), 1)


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
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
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


@pytest.mark.parametrize("compression", ["zstd", "snappy", None])
def test_single_values_of_every_flat_type_need_no_pyarrow(out, compression, monkeypatch):
    numbers = np.random.default_rng(0).integers(0, 120, 3000)
    types = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float32 float64 string timestamp[us]"
    columns = {name: pa.array(numbers).cast(name) for name in types.split()} | {
        "negative": pa.array(-numbers, pa.int8()),
        "unique": pa.array(np.arange(3000) - 2**62),
        "runs": np.arange(3000) // 100,
        "same": ["é"] * 3000,
        "day": pa.array(numbers, pa.int32()).cast(pa.date32()),
        "bytes": [bytes(n % 300) + bytes([n % 256, n // 256]) for n in range(3000)],
    }
    hfx.save(table := pa.table(columns), out, compression=compression)
    opened = hfx.load_from_disk(out).data
    monkeypatch.setattr(Leaf, "decode", None)
    for row in [0, 1, 7, 8, 99, 100, 503, 504, 1234, 2999]:
        assert opened.read(range(row, row + 1)).equals(table.slice(row, 1))


def test_random_batches_read_a_small_dataset_about_once(out, reads):
    export = hfx.save(numbered(0, 3000, 2000), out, num_shards=2)
    opened, order = hfx.load_from_disk(out), np.random.default_rng(0).permutation(3000)
    for rows in np.array_split(order, 150):
        assert opened[rows]["id"] == rows.tolist()
    assert sum(size for _, size in reads) < 1.3 * export.bytes


WALKS = {
    "loop": lambda d: [row["id"] for row in d],
    "iter": lambda d: [n for batch in d.iter(7) for n in batch["id"]],
    "column": lambda d: list(d["id"]),
    "loader": lambda d: [
        r["id"] for n in range(0, 1000, 4) for r in d.__getitems__(span(n, n + 4))
    ],
    "map": lambda d: list(d.map(lambda row: {"n": row["id"]}, keep_in_memory=True)["n"]),
    "filter": lambda d: d.filter(lambda row: row["id"] >= 0)[:]["id"],
    "iterable": lambda d: [row["id"] for row in d.to_iterable_dataset(2)],
    "added": lambda d: [row["id"] for row in d.add_column("n", [0] * len(d))],
}


@pytest.mark.parametrize("walk", WALKS)
def test_a_shuffled_walk_reads_ahead_in_its_own_order(out, reads, monkeypatch, walk):
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
    monkeypatch.setattr(ahead, "_WINDOW_BYTES", 600_000)
    monkeypatch.setattr(batches, "_PORTION_BYTES", 100_000)
    export = hfx.save(numbered(0, 1000, 2000), out, num_shards=2)
    order = np.random.default_rng(0).permutation(1000).tolist()
    assert WALKS[walk](hfx.load_from_disk(out).select(order)) == order
    assert sum(size for _, size in reads) < 8 * export.bytes  # Row by row, it is 16 times.


def test_orders_are_walked_side_by_side_and_from_threads(out, reads, monkeypatch):
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
    export = hfx.save(numbered(0, 1000, 2000), out)
    opened = hfx.load_from_disk(out)
    orders = [np.random.default_rng(seed).permutation(1000).tolist() for seed in range(3)]
    walks = [opened.select(order) for order in orders]
    rows = [tuple(row["id"] for row in rows) for rows in zip(*walks, strict=True)]
    assert rows == list(zip(*orders, strict=True))
    assert sum(size for _, size in reads) < 3 * 2 * export.bytes
    monkeypatch.setattr(caches.ROWS, "_most", 300_000)  # Windows push each other out.
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(WALKS["loop"], 2 * walks)) == 2 * orders


def test_a_request_that_another_overtakes_gets_its_own_rows(out, monkeypatch):
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
    hfx.save(numbered(0, 100), out)
    order = np.random.default_rng(0).permutation(100).tolist()
    shuffled, pop, overtaking = hfx.load_from_disk(out).select(order), caches.ROWS.pop, [2]

    def overtaken(key):
        if overtaking:
            assert shuffled[overtaking.pop()]["id"] == order[2]
        return pop(key)

    monkeypatch.setattr(caches.ROWS, "pop", overtaken)
    assert [shuffled[0]["id"], shuffled[1]["id"]] == order[:2]
    assert not overtaking


def test_a_window_stays_small_when_rows_keep_growing(out, monkeypatch):
    monkeypatch.setattr(ahead, "_WINDOW_BYTES", 200_000)
    monkeypatch.setattr(ahead, "RUN_BYTES", 10_000)
    sizes = np.random.default_rng(0).permutation([10] * 2900 + span(20_000, 20_100))
    hfx.save(pa.table({"text": [f"{n:0{size}}" for n, size in enumerate(sizes)]}), out)
    caches.ROWS.clear()
    monkeypatch.setattr(stored, "_KEPT_BYTES", 0)
    by_length, most = hfx.load_from_disk(out).select(np.argsort(sizes, kind="stable")), 0
    for _ in by_length.with_format("arrow"):
        most = max(most, caches.ROWS._bytes)
    assert 0 < most < 600_000


def test_a_whole_column_takes_about_its_own_size(out):
    hfx.save(pa.table({"n": np.arange(8_000_000).astype(np.int8)}), out)
    opened = hfx.load_from_disk(out)
    tracemalloc.start()
    try:
        assert len(opened.unique("n")) == 256
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("has_index", [False, True])
def test_views_of_strings(tmp_path, has_index):
    table = pa.table({"s": pa.array(list("abcdef"), pa.string_view())})
    pq.write_table(table, tmp_path / "a.parquet", 4, write_page_index=has_index)
    opened = hfx.load_from_disk(tmp_path / "a.parquet", split="train")
    assert (opened[1], opened[[5, 0, 2, 5]]["s"]) == ({"s": "b"}, list("facf"))
    assert opened[[4, 1] * 50]["s"] == list("eb" * 50)


def test_integers_beside_a_null_struct_stay_exact(out):
    large = 2**60 + 1
    rows = {"s": [{"a": large, "t": {"b": large}}, None], "l": [[{"a": large}, None], None]}
    hfx.save(Dataset.from_dict(rows), out)
    opened = hfx.load_from_disk(out)
    assert opened[:] == rows
    for columns in opened.to_pandas(), opened.with_format("numpy")[:]:
        found = columns["s"][0]["a"], columns["s"][0]["t"]["b"], columns["l"][0][0]["a"]
        assert list(map(int, found)) == [large] * 3


@pytest.mark.parametrize("is_footer_plain", [False, True])
def test_an_encrypted_file_is_refused(tmp_path, out, is_footer_plain):
    encryption = pytest.importorskip("pyarrow.parquet.encryption")

    class Keys(encryption.KmsClient):
        def wrap_key(self, key, name):
            return base64.b64encode(key)

    settings = encryption.EncryptionConfiguration(
        "f", column_keys={"k": ["s"]}, plaintext_footer=is_footer_plain
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    keys = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    (folder := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"s": ["x"]}), folder / "a.parquet", encryption_properties=keys)
    features = "dataset_info:\n  features:\n  - name: s\n    dtype: string"
    for card in "", f"---\nconfigs:\n- data_files: a.parquet\n{features}\n---":
        (folder / "README.md").write_text(card)
        for read in hfx.load_from_disk, lambda path: hfx.convert(path, out):
            with pytest.raises(hfx.HfxError, match=r"a\.parquet is encrypted"):
                read(folder)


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
