import pickle

import pytest

import hfx
from hfx.common.options import Access
from hfx.stores import compat, open_store
from tests.support.checks import assert_no_leftovers, ids, jsonl, numbered, span, splits, stream
from tests.support.hub_server import Fault


def api_calls(bucket):
    return [path for _, path, _ in bucket.server.requests if path.startswith("/api/")]


def test_a_second_write_is_never_stale(bucket):
    for start in (0, 5):
        hfx.save(numbered(start, start + 3), bucket.url, verify=True)
        assert bucket.rows() == {"train": span(start, start + 3)}
        assert hfx.load(bucket.url, split="train")["id"] == span(start, start + 3)
        assert hfx.load_from_disk(bucket.url, split="train")[2]["id"] == start + 2
        assert_no_leftovers(bucket)


def test_the_same_rows_again_change_nothing(bucket):
    hfx.save(stream(lambda: iter(numbered(0, 3))), bucket.url)
    before = bucket.contents()
    hfx.save(stream(lambda: iter(numbered(0, 3))), bucket.url)
    assert bucket.contents() == before


def test_another_process_may_write_between_two_loads(bucket, out):
    for start in (0, 5):
        hfx.save(numbered(start, start + 3), out)
        bucket.upload(out)
        assert hfx.load(bucket.url, split="train")["id"] == span(start, start + 3)


def test_a_bucket_is_created_private_and_read_with_the_given_token(bucket, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert hfx.save(numbered(0, 3), bucket.url, token="hf_test", dry_run=True).rows == 3
    assert bucket.bucket not in bucket.server.buckets
    hfx.save(numbered(0, 3), bucket.url, private=True, token="hf_test")
    assert bucket.server.buckets[bucket.bucket]["private"]
    assert hfx.load(bucket.url, split="train", token="hf_test")["id"] == span(0, 3)
    assert hfx.verify(bucket.url, storage_options={"token": "hf_test"}).rows == 3
    with pytest.raises(hfx.HfxError, match="token is missing"):
        hfx.verify(bucket.url)
    with pytest.raises(hfx.HfxError, match="needs a token"):
        hfx.save(numbered(0, 3), bucket.url)


def test_a_shard_costs_two_calls_and_its_removal_none(bucket):
    counts = []
    for shards in (2, 12):
        place = bucket.fresh()
        hfx.save(numbered(0, 24), place.url, num_shards=shards)
        bucket.server.requests.clear()
        hfx.save(numbered(24, 48), place.url, num_shards=shards)
        counts.append(len(api_calls(bucket)))
    assert counts[1] - counts[0] <= 2 * 10


def test_a_folder_is_not_confused_with_one_of_a_longer_name(bucket, out):
    bucket.write({"raw/a.jsonl": jsonl([{"id": 1}]), "raw-old/a.jsonl": jsonl([{"id": 2}])})
    for path in ("raw", "raw/a.jsonl", "r?w/*.jsonl"):
        hfx.convert(f"{bucket.url}/{path}", out)
        assert ids(out) == {"train": [1]}
    store = pickle.loads(pickle.dumps(open_store(bucket.url, Access())))
    assert store.read_range("raw/a.jsonl", 2, 4) == b"id"


def test_migrating_in_place_moves_the_source_on_the_server(bucket, out):
    splits(train=(0, 3), test=(3, 5)).save_to_disk(out)
    bucket.upload(out)
    arrow = bucket.read("test/data-00000-of-00001.arrow")
    hfx.migrate(bucket.url, keep_source=True)
    assert bucket.rows() == {"train": span(0, 3), "test": span(3, 5)}
    assert "test/data-00000-of-00001.arrow" not in bucket.names()
    assert arrow in bucket.contents().values()


def test_shards_outlast_an_outage(bucket, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client retries as well.
    data = numbered(900, 906)
    bucket.server.faults.append(Fault("/tree", 503, "GET", skip=1, times=99))
    with pytest.raises(hfx.HfxError, match="Hub failed"):
        hfx.save(data, bucket.url, num_shards=3)
    bucket.server.faults.clear()
    bucket.server.requests.clear()
    hfx.save(data, bucket.url, num_shards=3)
    assert sum(path.endswith("/paths-info") for path in api_calls(bucket)) == 3  # To copy each.
    assert bucket.rows() == {"train": span(900, 906)}
    assert_no_leftovers(bucket)


def test_options_of_repositories_and_old_clients_are_refused(monkeypatch):
    with pytest.raises(hfx.HfxError, match="revision applies only"):
        hfx.save(numbered(0, 1), "hf://buckets/user/name", revision="v1")
    monkeypatch.setattr(compat, "HAS_BUCKETS", False)
    with pytest.raises(hfx.HfxError, match="pip install -U huggingface_hub"):
        hfx.verify("hf://buckets/user/name")
