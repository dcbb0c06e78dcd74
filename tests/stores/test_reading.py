"""`hfx.load_from_disk` keeps its promises on every store."""

import pickle

import pytest

import hfx
from hfx.reader.shard import Shard
from tests.support.checks import numbered, parquet_bytes, span, splits, values

pytestmark = pytest.mark.usefixtures("cache")


def test_any_rows_are_read_and_nothing_is_cached(place, cache):
    data = splits(train=(0, 300, 1000), test=(300, 302))
    hfx.save(data, place.url, num_shards={"train": 3, "test": 1})
    opened = pickle.loads(pickle.dumps(hfx.load_from_disk(place.url)))
    assert opened["train"][[299, 0, 150]] == data["train"][[299, 0, 150]]
    assert {name: list(split) for name, split in opened.items()} == {
        name: list(split) for name, split in data.items()
    }
    assert hfx.load_from_disk(f"{place.url}/test")[0]["id"] == 300
    assert sorted(hfx.files(place.url)) == [f"{place.url}/{name}" for name in place.shards()]
    assert list(cache.rglob("*.*")) == []


def test_one_row_is_a_small_part_of_its_shard(remote, monkeypatch):
    hfx.save(numbered(0, 4000, 2000), remote.url)
    opened, sizes, read = hfx.load_from_disk(remote.url), [], Shard.read_unchecked

    def counted(shard, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read(shard, ranges)

    monkeypatch.setattr(Shard, "read_unchecked", counted)
    assert opened[2345]["id"] == 2345
    assert 0 < sum(sizes) < 200_000


def assert_old_or_refused(place, opened, old):
    """Only the Hub keeps what was replaced."""
    if place.url.startswith("hf://"):
        assert list(opened["id"]) == old
    else:
        with pytest.raises(hfx.HfxError, match="replaced or removed since this dataset was opened"):
            list(opened["id"])


def test_a_replaced_export_gives_the_old_rows_or_says_so(place):
    hfx.save(numbered(0, 20), place.url, num_shards=2)
    opened = hfx.load_from_disk(place.url)
    assert opened[0]["id"] == 0
    hfx.save(numbered(20, 22), place.url, append=True)
    assert (len(opened), opened[-1]["id"]) == (20, 19)
    hfx.save(numbered(50, 70), place.url, num_shards=2)
    assert_old_or_refused(place, opened, span(0, 20))
    assert list(hfx.load_from_disk(place.url)["id"]) == span(50, 70)


@pytest.mark.parametrize("count", [2, 9, 90])
def test_a_file_of_another_tool_that_is_written_anew_is_not_mixed_in(place, count):
    place.write({"train.parquet": parquet_bytes(numbered(0, 9))})
    opened = hfx.load_from_disk(place.url, split="train")
    place.write({"train.parquet": parquet_bytes(numbered(1, 1 + count))})
    assert_old_or_refused(place, opened, span(0, 9))
    again = hfx.load_from_disk(f"{place.url}/train.parquet", split="train")
    assert list(again["id"]) == span(1, 1 + count)


def test_a_saved_directory_opens_before_it_is_migrated(place, tmp_path):
    splits(train=(0, 5), test=(5, 7)).save_to_disk(tmp_path / "saved")
    place.upload(tmp_path / "saved")
    assert list(hfx.load_from_disk(place.url)["test"]["id"]) == [5, 6]


def test_revisions_of_the_hub_and_pushing_there(hub):
    hfx.save(numbered(0, 2), hub.url)
    hfx.save(numbered(2, 5), hub.url, revision="next")
    opened, other = hfx.load_from_disk(hub.url, revision="next"), hub.fresh()
    assert (len(hfx.load_from_disk(hub.url)), len(opened)) == (2, 3)
    opened.push_to_hub(other.repo)
    assert values(hfx.load_from_disk(other.url)["train"]) == values(opened)
