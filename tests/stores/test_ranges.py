import multiprocessing
import pickle
import random
import threading
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import fsspec
import pytest

import hfx
from hfx.common.errors import MissingError
from hfx.common.options import Access
from hfx.stores import open_store
from tests.support.checks import numbered, parquet_bytes
from tests.support.crashes import before_s3_calls
from tests.support.hub_server import Fault

NAME, DATA = "data/a #1?.parquet", random.Random(0).randbytes(100_000)
STARTS = range(0, 90_000, 3000)
STOPS = [start + 700 for start in STARTS]
PIECES = [DATA[start : start + 700] for start in STARTS]


def opened(place):
    place.write({NAME: DATA, "small.txt": b"0123456789"})
    store = open_store(place.url, Access())
    store.files()
    return store.pinned()


def test_a_range_of_s3_is_one_request(s3):
    store, seen = pickle.loads(pickle.dumps(opened(s3))), []
    with before_s3_calls(lambda operation, given: seen.append((operation, given.get("Range")))):
        assert store.read_range(NAME, 5, 50) == DATA[5:50]
    assert seen == [("GetObject", "bytes=5-49")]


@pytest.mark.parametrize("kind", ["local", "s3", "hub", "azure", "sftp"])
def test_many_ranges_come_in_the_order_given(request, kind):
    (place := request.getfixturevalue(kind)).write({"a.bin": DATA})
    store = open_store(place.url, Access())
    ranges = [(90_000, 90_100), (5, 50), (7, 7), (0, 20), (5, 50), (60, 61)]
    assert store.read_ranges("a.bin", ranges) == [DATA[start:stop] for start, stop in ranges]
    assert store.read_ranges("a.bin", []) == []
    with pytest.raises(MissingError):
        store.read_ranges("gone.parquet", ranges)
    with pytest.raises(hfx.HfxError, match="cut short"):
        store.read_ranges("a.bin", [(0, 5), (len(DATA) - 5, len(DATA) + 5)])


def test_close_ranges_share_a_request_and_the_others_are_sent_at_once(s3, monkeypatch):
    def meeting(name, start, stop):
        asked.append((start, stop))
        both.wait(60)
        return read_range(name, start, stop)

    store, asked, both = opened(s3), [], threading.Barrier(2)
    read_range = store.read_range
    monkeypatch.setattr(store, "read_range", meeting)
    assert store.read_ranges(NAME, [(90_000, 90_001), (0, 9), (900, 999)])[2] == DATA[900:999]
    assert sorted(asked) == [(0, 999), (90_000, 90_001)]


def test_the_hub_is_asked_once_for_a_file_and_its_cdn_once_for_a_range(hub):
    store = pickle.loads(pickle.dumps(opened(hub)))
    hub.server.requests.clear()
    assert list(map(partial(store.read_range, NAME), STARTS, STOPS)) == PIECES
    seen = [(method, status) for method, _, status in hub.server.requests]
    assert seen == [("HEAD", 302)] + [("GET", 206)] * len(PIECES)
    assert store.read_range("small.txt", 2, 5) == b"234"


def calls(place, part):
    return sum(part in path for _, path, _ in place.server.requests)


@pytest.mark.parametrize("kind", ["hub", "bucket"])
def test_threads_share_one_link_and_its_renewal(request, kind, monkeypatch):
    store = opened(place := request.getfixturevalue(kind))
    monkeypatch.setattr(place.server, "signs_ranges", True)  # As the real Hub does.
    for count, signature in enumerate(["first", "second"], 1):
        monkeypatch.setattr(place.server, "signature", signature)
        assert read_in_threads(store) == PIECES
        assert calls(place, "/resolve/") == count


def test_a_shard_costs_one_resolver_call(hub, monkeypatch, out):
    hfx.save(numbered(0, 40), hub.url, num_shards=4)
    monkeypatch.setattr(hub.server, "signs_ranges", True)
    data = hfx.load_from_disk(hub.url)
    hub.server.requests.clear()
    assert data[[0, 10, 20, 30]]["id"] == [0, 10, 20, 30]
    assert calls(hub, "/api/") == 0
    assert hfx.save(data, out).rows == 40
    assert calls(hub, "/resolve/") == 4


def test_batches_from_a_bucket_cost_no_api_call_and_never_mix(bucket, monkeypatch):
    shards = {f"train-{n}.parquet": parquet_bytes(numbered(10 * n, 10 * n + 10)) for n in range(4)}
    bucket.write(shards)
    data = hfx.load_from_disk(bucket.url)["train"]
    bucket.server.requests.clear()
    assert data[[39, 0, 10]]["id"] == [39, 0, 10]
    assert calls(bucket, "/_lfs/") >= 3
    assert calls(bucket, "/api/") == 0
    bucket.write({"train-2.parquet": parquet_bytes(numbered(50, 60))})
    monkeypatch.setattr(bucket.server, "signature", "new")
    with pytest.raises(hfx.HfxError, match="was replaced"):
        data[25]


def test_passing_failures_of_the_hub_are_retried(hub):
    store = opened(hub)
    hub.server.faults += [Fault("/resolve/", 429, "HEAD"), Fault("/_lfs/", 503, "GET", times=2)]
    assert store.read_range(NAME, 5, 50) == DATA[5:50]


def test_passing_failures_of_s3_are_retried(s3):
    store, failures = opened(s3), [ConnectionResetError(), ConnectionResetError()]

    def fail(*_):
        if failures:
            raise failures.pop()

    with before_s3_calls(fail):
        assert store.read_range(NAME, 5, 50) == DATA[5:50]


def test_a_missing_or_short_file(remote):
    store = opened(remote)
    assert store.read_range(NAME, 7, 7) == b""
    with pytest.raises(MissingError, match=r"gone\.parquet does not exist"):
        store.read_range("gone.parquet", 0, 10)
    for start in (len(DATA) - 5, len(DATA) + 5):
        with pytest.raises(hfx.HfxError, match="cut short"):
            store.read_range(NAME, start, start + 10)


def test_a_pinned_repository_stays_as_it_was_listed(hub):
    hub.write({NAME: DATA, **{f"{number}.txt": b"x" for number in range(300)}})
    store = open_store(hub.url, Access())
    before = store.files()
    hub.write({NAME: b"replaced", "new.txt": b"new"})
    pinned = store.pinned()
    assert pinned.read_range(NAME, 0, 8) == DATA[:8]
    assert (pinned.files(), pinned.info(NAME)) == (before, before[NAME])
    assert (pinned.info("new.txt"), pinned.read("new.txt")) == (None, None)
    assert len(pickle.dumps(pinned)) < 1000
    assert (store.info(NAME).size, store.read(NAME)) == (8, b"replaced")


def read_in_threads(store):
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(partial(store.read_range, NAME), STARTS, STOPS))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_workers_and_their_parent_read_side_by_side(s3, hub, method):
    stores = [opened(s3), opened(hub)]
    assert list(map(read_in_threads, stores)) == [PIECES] * 2
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        theirs = workers.map(read_in_threads, stores, timeout=100)
        assert list(map(read_in_threads, stores)) == [PIECES] * 2
        assert list(theirs) == [PIECES] * 2
    assert list(map(read_in_threads, stores)) == [PIECES] * 2


def test_a_range_of_any_other_file_system():
    fsspec.filesystem("memory").pipe_file("/ranges/a", DATA)
    store = open_store("memory://ranges", Access())
    assert store.read_range("a", 5, 50) == DATA[5:50]
    with pytest.raises(MissingError):
        store.read_range("b", 5, 50)


def test_a_source_inside_an_archive(tmp_path, out):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("raw/a.jsonl", '{"id": 1}')
    options = {"fo": str(tmp_path / "all.zip")}
    assert hfx.convert("zip://raw", out, storage_options=options).rows == 1
