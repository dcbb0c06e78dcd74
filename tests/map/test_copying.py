"""What did not change is kept or copied, and not encoded again."""

from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, Image, Value, concatenate_datasets

import hfx
from hfx.api import map as mapping
from hfx.parquet import encode
from hfx.pipeline import plan
from hfx.sources import mapped
from tests.support.arrays import write_hdf5
from tests.support.checks import (
    assert_no_leftovers,
    assert_same,
    contents,
    ids,
    jsonl,
    numbered,
    png,
    shards,
    span,
    values,
)
from tests.support.crashes import fused, stores_a_shard
from tests.support.reads import mixed

ROWS = 12_000


@pytest.fixture
def encoded():
    """The values of each column that went through pyarrow's writer, but for samples."""
    counts, as_file = {}, encode._as_file

    def counting(table, settings, allocate):
        for name in table.column_names if allocate is not pa.allocate_buffer else ():
            counts[name] = counts.get(name, 0) + len(table) - table[name].null_count
        return as_file(table, settings, allocate)

    with mock.patch.object(encode, "_as_file", counting):
        yield counts


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Nine megabytes, in two shards of several row groups."""
    data = Dataset(mixed(ROWS).append_column("long", numbered(0, ROWS, 600).data["text"]))
    folder = tmp_path_factory.mktemp("stored")
    with mock.patch.object(plan, "_SMALLEST_GROUP", 1):
        hfx.save(data.select(range(ROWS // 2)), folder, max_shard_size="5MB")
        hfx.save(data.select(range(ROWS // 2, ROWS)), folder, max_shard_size="5MB", append=True)
    assert all(pq.read_metadata(shard).num_row_groups > 2 for shard in shards(folder))
    return data, folder


@pytest.mark.slow
def test_saving_and_merging_open_exports_copies_their_row_groups(stored, out, encoded):
    data, folder = stored
    mix = lambda each: concatenate_datasets([each, each]).rename_column("nested", "n")  # noqa: E731
    with mock.patch.object(plan, "_SMALLEST_DEFAULT_SHARD", 1_500_000):
        assert hfx.save(mix(hfx.load_from_disk(folder)), out, verify=True).shards > 2
    assert encoded["long"] < 2 * ROWS / 4  # The small last groups are joined.
    assert_same(out, mix(data))
    assert values(hfx.load_from_disk(out).shuffle(0)) == values(mix(data).shuffle(0))
    hfx.verify(out)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.add_column("new", span(0, ROWS)),
        lambda data: data.select([n for n in range(ROWS) if n != 5000]),
        lambda data: data.select(range(100, ROWS)).select_columns(["long", "id"]),
    ],
)
def test_so_do_changes_that_leave_most(stored, remote, encoded, change):
    data, folder = stored
    hfx.save(change(hfx.load_from_disk(folder)), remote.url)
    assert encoded["long"] < ROWS / 3 or remote.url.startswith("hf:")  # It cuts pages by content.
    assert values(remote.load(split="train")) == values(change(data))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"compression": "snappy"}, {"compression_level": 5}, {"max_shard_size": "300kB"}]
)
def test_other_settings_encode_anew(stored, out, encoded, options):
    data, folder = stored
    export = hfx.save(hfx.load_from_disk(folder), out, **options)
    assert encoded["long"] >= ROWS
    assert max(export.splits["train"].shard_bytes) <= 300_000 or "max_shard_size" not in options
    assert values(hfx.load_from_disk(out)) == values(data)


def test_a_column_of_another_type_is_encoded_anew(stored, out, encoded):
    data, folder = stored
    features = data.features.copy() | {"id": Value("float64")}
    hfx.map(folder, None, out, features=type(data.features)(features))
    assert (encoded["id"], encoded["long"] < ROWS / 4) == (ROWS, True)
    assert values(hfx.load_from_disk(out)) == values(data.cast_column("id", Value("float64")))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("most_held", [1 << 30, 1000])
def test_a_new_column_leaves_the_others_undecoded(stored, out, encoded, batched, most_held):
    data, folder = stored
    options = {"input_columns": "id", "batched": batched, "batch_size": 700}
    function = lambda n: {"half": np.array(n) / 2}  # noqa: E731
    with (
        mock.patch.object(mapping, "_PART_BYTES", 4 << 20),
        mock.patch.object(mapped, "_MOST_HELD", most_held),
    ):
        hfx.map(folder, function, out, **options)
    assert encoded["long"] < ROWS / 4 if most_held > 1000 else encoded["long"] == ROWS
    assert values(hfx.load_from_disk(out)) == values(data.map(function, **options))


def test_damage_is_not_copied(stored, tmp_path, out):
    files = contents(stored[1])
    name = next(name for name in sorted(files) if name.endswith(".parquet"))
    chunk = pq.read_metadata(stored[1] / name).row_group(0).column(7)
    assert chunk.path_in_schema == "long"
    for place in (chunk.data_page_offset + 3, chunk.data_page_offset + 100_000):
        for each, data in files.items():
            flipped = (
                data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]
                if each == name
                else data
            )
            (tmp_path / "in" / each).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "in" / each).write_bytes(flipped)
        with pytest.raises(hfx.HfxError, match="checksum"):
            hfx.map(tmp_path / "in", lambda n: {"new": n}, out, input_columns="id")
        assert not contents(out)


def test_the_media_of_a_remote_shard_is_checked_and_not_copied(s3, out):
    cells = [{"bytes": png(n, 400), "path": None} for n in range(4)]
    hfx.save(Dataset.from_dict({"image": cells}).cast_column("image", Image()), s3.url)
    check = mock.patch("hfx.reader.table.require_no_local_paths", side_effect=hfx.HfxError("seen"))
    with check, pytest.raises(hfx.HfxError, match="seen"):
        hfx.map(s3.url, None, out)


EDITS = {
    "filter": (None, {"filter": lambda row: row["id"] not in (21, 22, 75)}, 2),
    "batches": (None, {"filter": lambda b: [n != 45 for n in b["id"]], "batched": True}, 1),
    "label": (lambda row: {"text": "new" if row["id"] == 45 else row["text"]}, {}, 1),
    "by id": (lambda n: {"text": "new"} if n == 45 else {}, {"input_columns": "id"}, 1),
    "batched label": (
        lambda b: {
            "text": ["new" if n == 45 else t for n, t in zip(b["id"], b["text"], strict=True)]
        },
        {"batched": True, "batch_size": 16},
        1,
    ),
    "nothing": (lambda row: {**row}, {}, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_writes_only_the_shards_that_change(place, edit):
    function, options, changed = EDITS[edit]
    expected = numbered(0, 100, 50)
    before = hfx.save(expected, place.url, num_shards=10)
    with fused(place, stores_a_shard) as fuse:
        after = hfx.map(place.url, function, place.url, overwrite=True, **options)
    assert len([each for each in fuse.operations if "probe" not in each]) == changed
    assert (after.shards, after.version == before.version) == (10, not changed)
    if function is None:
        expected = expected.filter(options["filter"], batched="batched" in options)
    assert values(place.load(split="train")) == values(
        expected.map(function, **options) if function else expected
    )
    assert_no_leftovers(place)
    hfx.verify(place.url)


def test_so_does_saving_a_filtered_dataset_over_itself(local):
    hfx.save(numbered(0, 400, 200), local.url, max_shard_size="10kB")
    kept = hfx.load_from_disk(local.url).filter(lambda row: row["id"] != 200)
    with fused(local, stores_a_shard) as fuse:
        assert hfx.save(kept, local.url, overwrite=True).shards > 3
    assert len(fuse.operations) == 1
    assert local.rows() == {"train": [n for n in range(400) if n != 200]}


def test_an_edit_may_leave_fewer_rows_than_the_split_had_shards(out):
    hfx.save(numbered(0, 8), out, num_shards=4)
    export = hfx.map(out, None, out, filter=lambda row: row["id"] < 2, overwrite=True)
    assert (export.rows, export.warnings) == (2, [])


@pytest.mark.parametrize("edit", ["map", "save"])
def test_an_edit_gets_the_count_that_it_asks_for_even_if_the_split_had_it(out, edit):
    def first(count):
        how = {"num_shards": 4, "overwrite": True}
        if edit == "save":
            return hfx.save(hfx.load_from_disk(out).select(range(count)), out, **how)
        return hfx.map(out, None, out, filter=lambda row: row["id"] < count, **how)

    hfx.save(numbered(0, 8), out, num_shards=4)
    assert (first(6).shards, ids(out)) == (4, {"train": [0, 1, 2, 3, 4, 5]})
    with pytest.warns(match="too few rows for num_shards, and got 2 shards"):
        assert first(2).shards == 2


def test_an_edit_keeps_the_shards_of_a_split_that_has_no_count_of_its_own(out):
    hfx.save({"train": numbered(0, 8), "test": numbered(0, 8)}, out, num_shards=4)
    export = hfx.map(out, lambda row: {"text": "new"}, out, num_shards={"train": 2})
    assert {name: split.shards for name, split in export.splits.items()} == {"train": 2, "test": 4}


def test_an_edit_keeps_shards_under_the_size_that_they_had(local):
    hfx.save(numbered(0, 400, 200), local.url, max_shard_size="10kB")
    how = {"filter": lambda row: row["id"] != 200, "max_shard_size": "10kB", "overwrite": True}
    with fused(local, stores_a_shard) as fuse:
        assert hfx.map(local.url, None, local.url, **how).shards > 3
    assert len(fuse.operations) == 1


def test_deleted_rows_do_not_return_with_an_append(tmp_path, out):
    (logs := tmp_path / "logs").mkdir()
    (logs / "a.jsonl").write_bytes(jsonl(numbered(0, 5)))
    hfx.convert(logs, out)
    hfx.map(out, None, out, filter=lambda row: row["id"] != 2, overwrite=True)
    (logs / "b.jsonl").write_bytes(jsonl(numbered(5, 7)))
    hfx.convert(logs, out, append=True)
    assert ids(out) == {"train": [0, 1, 3, 4, 5, 6]}


@pytest.mark.parametrize("rows", ["episode", "step"])
def test_episodes_keep_their_lengths_and_metadata(tmp_path, out, rows):
    import h5py

    (folder := tmp_path / "episodes").mkdir()
    for n, length in enumerate([3, 5, 4]):
        write_hdf5(folder / f"episode_{n}.hdf5", {"action": np.full((length, 2), n, np.float32)})
        with h5py.File(folder / f"episode_{n}.hdf5", "a") as file:
            file.attrs["task"] = f"task {n}"
    hfx.convert(folder, out, rows=rows)

    def described():
        episodes = hfx.episodes.open(out)
        text = b"".join(data for name, data in contents(out).items() if "metadata.json" in name)
        return list(episodes.lengths), [n for n in range(3) if f"task {n}".encode() in text]

    hfx.map(out, lambda row: {"is_checked": True}, out)
    assert described() == ([3, 5, 4], [0, 1, 2])
    hfx.map(out, None, out, filter=lambda row: np.max(row["action"]) != 1, overwrite=True)
    assert described() == ([3, 4], [0, 2])
