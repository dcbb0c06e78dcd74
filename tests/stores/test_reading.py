"""`hfx.load_from_disk` keeps its promises on every store."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetInfo, Features, Image, Value, concatenate_datasets
from datasets.table import table_cast

import hfx
from hfx.reader.shard import Shard
from tests.support.checks import FIXTURES, numbered, parquet_bytes, png, span, splits, values
from tests.support.features import list_of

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
    opened, sizes, read = hfx.load_from_disk(remote.url), [], Shard.read

    def counted(shard, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read(shard, ranges)

    monkeypatch.setattr(Shard, "read", counted)
    assert opened[2345]["id"] == 2345
    assert 0 < sum(sizes) < 200_000


def test_random_rows_fetch_no_page_twice(s3, monkeypatch):
    export = hfx.save(numbered(0, 400, 2000), s3.url)
    opened, sizes, read = hfx.load_from_disk(s3.url), [], Shard.read

    def counted(shard, ranges):
        sizes.extend(stop - start for start, stop in ranges)
        return read(shard, ranges)

    monkeypatch.setattr(Shard, "read", counted)
    monkeypatch.setattr("hfx.reader.stored._KEPT_BYTES", 0)
    for rows in np.array_split(np.random.default_rng(0).permutation(400), 20):
        assert opened[rows]["id"] == rows.tolist()
    assert sum(sizes) <= export.bytes


def test_a_mix_across_stores_is_saved_without_a_copy(s3, out, tmp_path, cache):
    hfx.save(numbered(0, 300, 1000), s3.url)
    hfx.save(numbered(300, 600, 1000), out)
    parts = [hfx.load_from_disk(s3.url), hfx.load_from_disk(out).shuffle(0), numbered(600, 601)]
    mix = concatenate_datasets(parts).add_column("n", span(0, 601))
    mix.cleanup_cache_files()
    sent = pickle.dumps(mix)
    assert len(sent) < 30_000  # Older releases pickle each table in memory twice.
    hfx.save(pickle.loads(sent), tmp_path / "mix", verify=True)
    saved = hfx.load_from_disk(tmp_path / "mix")[:]
    assert (saved["id"], saved["n"]) == ([n for part in parts for n in part["id"]], span(0, 601))
    assert sum(file.stat().st_size for file in cache.rglob("*.arrow")) < 20_000


def test_local_paths_may_be_added_to_remote_rows(s3, tmp_path):
    hfx.save(numbered(0, 1), s3.url)
    (picture := tmp_path / "a.png").write_bytes(png(1, 2))
    mix = hfx.load_from_disk(s3.url).add_column("image", [str(picture)])
    assert mix.cast_column("image", Image())[0]["image"].size == (2, 2)
    with pytest.raises(hfx.HfxError, match="may not name local files"):
        mix.cast_column("text", Image())[0]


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*widen")
def test_it_goes_on_after_appends_and_compactions(place):
    rows = [{"id": n, "turns": [{"role": f"r{n}"}], "meta": {"a": n}} for n in range(9)]
    hfx.save(rows[:6], place.url, num_shards=2)
    hfx.save(rows[6:], place.url, append=True)
    opened = hfx.load_from_disk(place.url)
    sent, shuffled = pickle.dumps(opened), pickle.dumps(opened.select([8, 0]))
    assert opened[0] == rows[0]
    hfx.compact(place.url)
    assert opened[7] == rows[7]
    wider = {"id": 0.5, "turns": [{"role": "r", "tool": 1}], "meta": {"a": 1, "b": 2}, "new": "x"}
    hfx.save([wider], place.url, append=True)
    hfx.compact(place.url, num_shards=2)
    assert repr(list(opened)) == repr(list(pickle.loads(sent))) == repr(rows)
    assert list(pickle.loads(shuffled)) == [rows[8], rows[0]]
    hfx.save(rows[::-1], place.url)
    hfx.compact(place.url, num_shards=3)
    assert_old_or_refused(place, pickle.loads(sent), span(0, 9))


def test_episodes_go_on_after_a_compaction(place):
    hfx.convert(FIXTURES / "minari/cartpole-v0", place.url, num_shards=2)
    opened, rows = hfx.episodes.open(place.url), hfx.load_from_disk(place.url, split="train")
    sent, expected = pickle.dumps(opened), repr(opened[len(opened) - 1])
    hfx.compact(place.url)
    assert repr(opened[len(opened) - 1]) == repr(pickle.loads(sent)[len(opened) - 1]) == expected
    hfx.save(rows, (copy := place.fresh()).url)
    assert repr(hfx.episodes.metadata(copy.url)) == repr(hfx.episodes.metadata(place.url))


@pytest.mark.parametrize("form", ["{}", "file://{}", "zip://a::{}", "file://{}::s3://bucket/a"])
def test_remote_rows_name_no_local_files(s3, tmp_path, form):
    (secret := tmp_path / "secret.png").write_bytes(png(1, 2))
    media = {"bytes": None, "path": form.format(secret)}
    table = pa.table({"path": [media["path"]], "images": [[{"image": media}]]})
    features = Features(path=Value("string"), images=list_of({"image": Image()}))
    pq.write_table(table_cast(table, features.arrow_schema), file := tmp_path / "a.parquet")
    s3.write({"train.parquet": file.read_bytes()})
    opened = hfx.load_from_disk(s3.url, split="train")
    assert opened.remove_columns("images")[0] == {"path": media["path"]}
    for read in (
        lambda: opened[0],
        lambda: opened.remove_columns("images").cast_column("path", Image())[0],
        lambda: list(opened.to_iterable_dataset()),
        lambda: opened.flatten()[0],
        lambda: concatenate_datasets([opened, opened])[0],
        lambda: hfx.load_from_disk(s3.url, keep_in_memory=True),
        lambda: hfx.save(opened, tmp_path / "copy"),
    ):
        with pytest.raises(hfx.HfxError, match="may not name local files"):
            read()


def test_nor_do_those_of_a_remote_saved_directory(s3, tmp_path):
    rows = Dataset.from_dict({"image": [{"bytes": None, "path": str(tmp_path / "a.png")}]})
    rows.save_to_disk(saved := tmp_path / "saved")
    DatasetInfo(features=Features(image=Image())).write_to_directory(saved)
    table = rows.cast_column("image", Image()).data.table
    with pa.ipc.new_stream(next(saved.glob("*.arrow")), table.schema) as writer:
        writer.write_table(table)
    s3.upload(saved)
    with pytest.raises(hfx.HfxError, match="may not name local files"):
        hfx.load_from_disk(s3.url)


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
