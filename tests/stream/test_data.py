"""What a stream can be made of, what it fetches, and what it outlasts."""

import pickle
import threading
from itertools import islice
from unittest import mock

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict, Value

import hfx
from hfx.stores.local import LocalStore
from tests.support.checks import numbered, png, shards, span, splits
from tests.support.hub_server import Fault
from tests.support.streams import ids, loader_worker

small_blocks = mock.patch.multiple("hfx.reader.stream", _BLOCK_BYTES=256_000, _BATCH_BYTES=256_000)


@pytest.fixture
def documents(out):
    """16 MB in 8,000 rows, in three appends."""
    noise = np.random.default_rng(0)
    for rows in np.array_split(np.arange(8000), 3):
        texts = [noise.bytes(1000).hex() for _ in rows]
        hfx.save(Dataset.from_dict({"id": rows, "text": texts}), out, append=True)
    return out


@pytest.fixture
def fetched():
    sizes, read = [], LocalStore.read_ranges

    def counted(store, name, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read(store, name, ranges)

    with mock.patch.object(LocalStore, "read_ranges", counted):
        yield sizes


def test_anything_that_opens_can_be_streamed(tmp_path, out, cache):
    rows = numbered(0, 40)
    hfx.save(rows, out, num_shards=3)
    rows.save_to_disk(tmp_path / "saved")
    pq.write_table(rows.data.table, tmp_path / "a.parquet")
    for data in (out, str(out), tmp_path / "saved", tmp_path / "a.parquet", rows, [out]):
        stream = hfx.stream(data)
        assert type(stream) is datasets.IterableDataset
        assert stream.features == rows.features
        assert sorted(stream, key=lambda row: row["id"]) == rows.to_list()
    assert list(cache.rglob("*")) == []
    assert ids(pickle.loads(pickle.dumps(hfx.stream(out)))) == ids(hfx.stream(out))
    assert ids(hfx.stream(out, split="train[:0]")) == []


@pytest.mark.parametrize("in_memory", [False, True])
def test_some_rows_of_an_open_dataset(out, cache, in_memory):
    hfx.save(numbered(0, 60), out, num_shards=2)
    opened = hfx.load_from_disk(out, in_memory)
    for part in (
        opened.select(range(10, 30)),
        opened.select([7, 3, 3]),
        opened.filter(lambda row: row["id"] % 2),
        opened.train_test_split(0.3, seed=0)["test"],
        opened.select(range(10, 30)).shuffle(seed=0).take(5),
        opened.map(lambda row: {"id": -row["id"]}),
        datasets.concatenate_datasets([opened, opened.take(3)]),
    ):
        assert sorted(ids(hfx.stream(part, num_shards=4))) == sorted(part["id"])


def test_splits_and_configs_are_named(out):
    hfx.save(splits(train=(0, 5), test=(5, 8)), out)
    hfx.save(numbered(10, 12), out, config_name="de")
    for data in (out, hfx.load_from_disk(out)):
        with pytest.raises(hfx.HfxError, match=r"split=.*train, test"):
            hfx.stream(data)
        assert sorted(ids(hfx.stream(data, split="test"))) == span(5, 8)
    assert sorted(ids(hfx.stream(out, name="de"))) == [10, 11]


@pytest.mark.parametrize("probabilities", [None, [0.5, 0.5]])
def test_features_widen(probabilities):
    one = Dataset.from_dict({"id": np.int32([0]), "x": [1], "meta": [{"a": 1}]})
    other = Dataset.from_dict({"id": [1], "x": [0.5], "meta": [{"b": "c"}], "more": ["d"]})
    stream = hfx.stream([one, other], probabilities=probabilities)
    assert (stream.features["id"], stream.features["x"]) == (Value("int64"), Value("float64"))
    assert {row["id"]: row for row in stream} == {
        0: {"id": 0, "x": 1.0, "meta": {"a": 1, "b": None}, "more": None},
        1: {"id": 1, "x": 0.5, "meta": {"a": None, "b": "c"}, "more": "d"},
    }
    assert list(next(iter(hfx.stream([one, other], columns=["more", "id"])))) == ["more", "id"]


def test_media_and_tensors_come_as_from_a_dataset(out):
    features = datasets.Features(
        id=Value("int64"),
        image=datasets.Image(),
        grid=datasets.Array2D((None, 2), "int16"),
        label=datasets.ClassLabel(names=["a", "b"]),
    )
    rows = [
        {
            "id": n,
            "image": {"bytes": png(n), "path": None},
            "grid": [[n, 1]] * (n + 1),
            "label": n % 2,
        }
        for n in range(5)
    ]
    hfx.save(Dataset.from_list(rows, features), out)
    stream, opened = hfx.stream(out, num_shards=2), hfx.load_from_disk(out)
    assert stream.features == features
    streams = [stream, stream.map(lambda row: row)]
    stock = datasets.load_dataset(str(out), split="train", streaming=True).filter(lambda row: True)
    if not isinstance(next(iter(stock))["image"], dict):  # 3.6 decodes no filtered stream.
        streams.append(stream.filter(lambda row: True))
    for each in streams:
        for row in each:
            assert isinstance(row["image"], PIL.Image.Image)
            assert row == opened[row["id"]]
    tensors = hfx.stream(out, columns=["id", "grid"])
    assert [row["grid"] for row in tensors] == [rows[n]["grid"] for n in ids(tensors)]
    (table,) = stream.with_format("arrow").iter(5)
    assert isinstance(table, pa.Table)
    assert table.schema.types == features.arrow_schema.types
    row = next(iter(hfx.stream(opened.with_format("numpy"))))
    assert row["grid"].shape == (row["id"] + 1, 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": []}, "empty"),
        ({"data": [{"id": 1}]}, "not dict"),
        ({"data": DatasetDict(a=numbered(0, 1)), "split": "b"}, "no split 'b'"),
        ({"data": [numbered(0, 1), Dataset.from_dict({"id": [[1]]})]}, "dataset 2"),
        ({"data": numbered(0, 1).with_transform(dict)}, "with_transform"),
        ({"data": [numbered(0, 1), numbered(0, 0)], "probabilities": [0.5, 0.5]}, "no rows"),
        ({"probabilities": [0.5]}, "add up to 1"),
        ({"probabilities": [0.5, 0.5]}, "each of the 1"),
        ({"probabilities": 1}, "a share for each"),
        ({"num_shards": 0}, "at least 1"),
        ({"start": -1}, "start=-1"),
        ({"seed": None}, "seed=None"),
        ({"columns": ["nothing"]}, "no column"),
        ({"drop_last": True}, "drop all 5 rows"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(hfx.HfxError, match=cause):
        hfx.stream(**{"data": numbered(0, 5)} | arguments)


@small_blocks
def test_each_block_is_fetched_by_one_worker(documents, fetched):
    found = []
    for worker in range(4):
        stream = hfx.stream(documents, num_shards=8)
        with loader_worker(worker, 4):
            found += ids(stream)
    assert sorted(found) == span(0, 8000)
    stored = sum(path.stat().st_size for path in shards(documents))
    assert stored < sum(fetched) < 1.3 * stored
    assert ids(hfx.stream(documents, num_shards=8, columns="id")) == ids(stream)


@small_blocks
def test_resuming_reads_only_the_blocks_in_use(documents, fetched):
    stream = hfx.stream(documents, num_shards=4)
    wanted = ids(stream)[4000:4004]
    assert len(ids(islice(stream, 4000))) == 4000
    (resumed := hfx.stream(documents, num_shards=4)).load_state_dict(stream.state_dict())
    for each in (resumed, hfx.stream(documents, num_shards=4, start=4000)):
        fetched.clear()
        assert ids(islice(each, 4)) == wanted
        assert 0 < sum(fetched) < sum(path.stat().st_size for path in shards(documents)) / 5
    assert [each for each in threading.enumerate() if "hfx-stream" in each.name] == []


@small_blocks
def test_it_outlasts_an_append_and_a_compaction(documents):
    whole = ids(stream := hfx.stream(documents, num_shards=4))
    seen, before = ids(islice(rows := iter(stream), 100)), shards(documents)
    state = stream.state_dict()
    hfx.compact(documents)
    assert not set(before) & set(shards(documents))
    (resumed := hfx.stream(documents, num_shards=4)).load_state_dict(state)
    assert seen + ids(resumed) == whole
    seen += ids(islice(rows, 100))
    hfx.save(Dataset.from_dict({"id": [-1], "text": ["new"]}), documents, append=True)
    hfx.compact(documents)
    assert seen + ids(rows) == whole
    (longer := hfx.stream(documents, num_shards=4)).load_state_dict(state)
    with pytest.raises(hfx.HfxError, match="other rows"):
        next(iter(longer))


@small_blocks
def test_it_outlasts_passing_failures_of_the_store(hub):
    hfx.save(numbered(0, 3000, 1000), hub.url)
    seen = ids(islice(rows := iter(hfx.stream(hub.url, num_shards=1)), 10))
    hub.server.faults.append(Fault("/_lfs/", 503, "GET", times=2))
    assert sorted(seen + ids(rows)) == span(0, 3000)
    assert not any(fault.times for fault in hub.server.faults)


def test_damage_and_a_replaced_export_are_errors(out):
    hfx.save(numbered(0, 2000), out)
    stream = hfx.stream(out)
    data = bytearray((shard := shards(out)[0]).read_bytes())
    data[len(data) // 3] ^= 1
    shard.write_bytes(data)
    with pytest.raises(hfx.HfxError, match="damaged"):
        ids(stream)
    hfx.save(numbered(1, 2001), out)
    with pytest.raises(hfx.HfxError, match="replaced"):
        ids(stream)


def test_saving_a_stream_over_its_own_export_loses_nothing(out):
    hfx.save(numbered(0, 20), out)
    for data in (out, [numbered(20, 21), out]):
        with pytest.raises(hfx.HfxError, match="overwrite"):
            hfx.save(hfx.stream(data).filter(lambda row: row["id"] < 5), out)
    assert len(hfx.load_from_disk(out)) == 20
