"""Promise 9: without `overwrite`, a call loses no rows but those that it plainly replaces."""

import json
import os
import stat

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from datasets import Dataset, DatasetDict, Features, Value, concatenate_datasets, load_dataset

import hfx
from hfx.cli import main
from tests.support.checks import (
    PUSHED_CARD,
    assert_no_leftovers,
    contents,
    ids,
    jsonl,
    numbered,
    parquet_bytes,
    shards,
    span,
    splits,
)
from tests.support.inputs import skipped_lines, written


def lines(*numbers):
    return jsonl({"id": number} for number in numbers)


def refused(folder, call, *given, **named):
    """The message, once it is seen that nothing changed."""
    before = contents(folder)
    with pytest.raises(hfx.HfxError, match="overwrite=True") as caught:
        call(*given, **named)
    assert contents(folder) == before
    return str(caught.value)


# Files of other tools, and splits that the call does not name.


def test_files_of_another_tool_go_only_where_a_history_keeps_them(place, request):
    theirs = "data/train-00000-of-00001.parquet"
    place.write({"README.md": PUSHED_CARD, theirs: parquet_bytes(numbered(0, 3))})
    is_kept = request.node.callspec.params["place"] == "hub"
    if not is_kept:
        before = place.contents()
        with pytest.raises(hfx.HfxError, match=f"{theirs}, which hfx did not write.*append=True"):
            hfx.save(numbered(5, 6), place.url)
        assert place.contents() == before
    hfx.save(numbered(5, 6), place.url, overwrite=not is_kept)
    assert place.rows() == {"train": [5]}
    assert_no_leftovers(place)


def test_files_that_an_append_adopted_are_still_another_tools(out):
    numbered(0, 3).to_parquet(out / "train.parquet")
    hfx.save(numbered(3, 4), out, append=True)
    assert "train.parquet" in refused(out, hfx.save, numbered(9, 10), out)


CSV_CARD = b"---\nconfigs:\n- config_name: default\n  data_files: mine.csv\n---\n"
LOADED = {
    "train.csv": {"train.csv": b"id\n1\n"},
    "train.txt": {"train.txt": b"a\n"},
    "a.txt": {"a.txt": b"a\n", "b.txt": b"b\n"},
    "test.jsonl": {"test.jsonl": lines(1)},
    "mine.parquet": {"mine.parquet": parquet_bytes(numbered(1, 2))},
    "mine.csv": {"mine.csv": b"id\n1\n", "README.md": CSV_CARD},
}


@pytest.mark.parametrize("name", LOADED)
def test_files_that_stock_loads_are_not_hidden_from_it(out, name):
    written(out, LOADED[name])
    for dry_run in (False, True):
        assert f"reads from {name}" in refused(out, hfx.save, numbered(5, 6), out, dry_run=dry_run)
    assert name in str(hfx.save(numbered(5, 6), out, overwrite=True))
    assert (ids(out), contents(out)[name]) == ({"train": [5]}, LOADED[name][name])


def test_an_append_does_not_hide_them_either(out):
    written(out, LOADED["train.csv"])
    assert "train.csv" in refused(out, hfx.save, numbered(5, 6), out, append=True)


def test_a_repository_takes_a_named_split_in_place_of_its_csv(hub):
    hub.write({"train.csv": b"id\n1\n"})
    with pytest.raises(hfx.HfxError, match=r"train\.csv.*overwrite"):
        hfx.save(numbered(5, 6), hub.url, split="test")
    hfx.save(numbered(5, 6), hub.url, split="train")
    assert hub.rows() == {"train": [5]}


@pytest.mark.parametrize("name", ["train.csv", "mine.parquet"])
def test_a_folder_takes_the_conversion_of_its_own_files(out, name):
    written(out / "raw", LOADED[name] | {"stats.json": b"{}"})
    hfx.convert(out / "raw", out)
    assert ids(out) == {"train": [1]}


def test_converting_some_files_in_place_does_not_hide_the_others(out):
    written(out / "raw", {"a.jsonl": lines(1), "b.jsonl": lines(2)})
    assert "reads from raw/b.jsonl" in refused(out, hfx.convert, out / "raw/a.jsonl", out)


@pytest.mark.parametrize("write", [hfx.save, Dataset.save_to_disk])
def test_a_dataset_in_a_subfolder_is_not_hidden(out, write):
    write(numbered(0, 2), out / "sample")
    hfx.save(numbered(5, 6), out)
    assert (ids(out), len(hfx.load_from_disk(out / "sample"))) == ({"train": [5]}, 2)


def test_a_split_that_the_call_does_not_name_stays(place):
    hfx.save(splits(train=(0, 2), test=(2, 3)), place.url)
    before = place.contents()
    with pytest.raises(hfx.HfxError, match=r"split 'test' \(1 row\), which the call does not name"):
        hfx.save(splits(train=(5, 6)), place.url)
    assert place.contents() == before


def test_a_dry_run_says_the_same(out):
    for name in ("train", "test"):
        numbered(0, 3).to_parquet(out / f"{name}.parquet")
    new = splits(train=(5, 6))
    assert refused(out, hfx.save, new, out) == refused(out, hfx.save, new, out, dry_run=True)
    for dry_run, verb in [(True, "Would remove"), (False, "Removed")]:
        said = str(hfx.save(new, out, dry_run=dry_run, overwrite=True))
        assert f"{verb} the split 'test' (3 rows)" in said
        assert f"{verb} train.parquet" in said
        assert (out / "train.parquet").exists() == dry_run


@pytest.mark.parametrize("nothing", [numbered(0, 0), iter(())], ids=["dataset", "stream"])
def test_rows_are_not_replaced_with_none(out, nothing):
    hfx.save(numbered(0, 3), out)
    assert "the new data has no rows" in refused(out, hfx.save, nothing, out)


@pytest.mark.parametrize("write", [hfx.save, Dataset.save_to_disk])
def test_one_dataset_over_another_gives_one_dataset(out, write):
    write(Dataset.from_dict({"id": [1]}, split="test"), out)
    assert "'test'" in refused(out, hfx.save, numbered(2, 3), out)
    hfx.save(numbered(2, 3), out, overwrite=True)
    assert hfx.load_from_disk(out)[:]["id"] == [2]


@pytest.mark.parametrize("write", [hfx.save, DatasetDict.save_to_disk])
def test_replacing_a_split_of_a_dict_leaves_a_dict(out, write):
    write(splits(train=(0, 2)), out)
    hfx.save(numbered(2, 3), out, overwrite=write is not hfx.save)
    assert hfx.load_from_disk(out)["train"][:]["id"] == [2]


def test_the_folder_of_a_split_is_no_destination(place):
    hfx.save(splits(train=(0, 1), test=(1, 2)), place.url)
    before = place.contents()
    with pytest.raises(hfx.HfxError, match=r"stands for a split.*--split|top of a repository"):
        hfx.save(numbered(5, 6), f"{place.url}/test", overwrite=True)
    assert place.contents() == before


# Converting.


def test_other_files_of_the_same_name_do_not_drop_the_first(tmp_path, out):
    written(tmp_path, {"jan/part-0.jsonl": lines(1), "feb/part-0.jsonl": lines(2)})
    hfx.convert(tmp_path / "jan", out)
    for dry_run in (False, True):
        said = refused(out, hfx.convert, tmp_path / "feb", out, dry_run=dry_run)
        assert "came from part-0.jsonl" in said
        assert "append=True" in said
    command = ["convert", str(tmp_path / "feb"), str(out)]
    assert CliRunner().invoke(main, command).exit_code == 1
    assert CliRunner().invoke(main, [*command, "--overwrite"]).exit_code == 0
    assert ids(out) == {"train": [2]}


def test_the_same_files_again_need_no_flag_unless_one_is_gone(tmp_path, out):
    hfx.convert(folder := written(tmp_path / "in", {"a.jsonl": lines(0), "b.jsonl": lines(1)}), out)
    hfx.convert(written(folder, {"c.jsonl": lines(2)}), out, append=True)
    hfx.compact(out)
    hfx.convert(written(folder, {"a.jsonl": lines(7), "d.jsonl": lines(3)}), out)
    hfx.convert(folder := folder.rename(tmp_path / "moved"), out)
    assert ids(out) == {"train": [7, 1, 2, 3]}
    (folder / "b.jsonl").unlink()
    assert "came from b.jsonl" in refused(out, hfx.convert, folder, out)


SINCE = {
    "saved": lambda out: hfx.save([{"id": 5}], out),
    "appended": lambda out: hfx.save([{"id": 5}], out, append=True),
    "edited": lambda out: hfx.save(hfx.load_from_disk(out).map(lambda row: {"id": 5}), out),
}


@pytest.mark.parametrize("since", SINCE)
def test_converting_again_does_not_drop_what_came_since(tmp_path, out, since):
    hfx.convert(folder := written(tmp_path / "in", {"a.jsonl": lines(1)}), out)
    SINCE[since](out)
    hfx.compact(out, compression="gzip")
    assert "saved, appended or edited" in refused(out, hfx.convert, folder, out)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("since", SINCE)
def test_migrating_again_does_not_drop_what_came_since(tmp_path, out, since, in_place):
    paths = [out] if in_place else [tmp_path / "saved", out]
    for number in (1, 2):
        Dataset.from_dict({"id": [number]}).save_to_disk(paths[0])
        hfx.migrate(*paths)
        hfx.compact(out, compression="gzip")
    SINCE[since](out)
    hfx.compact(out, compression="snappy")
    Dataset.from_dict({"id": [3]}).save_to_disk(paths[0])
    assert "saved, appended or edited" in refused(out, hfx.migrate, *paths)
    hfx.migrate(*paths, overwrite=True)
    assert ids(out) == {"train": [3]}


def test_rejected_lines_stay_on_this_machine_and_follow_no_call(place, tmp_path):
    source = written(tmp_path / "in", {"a.jsonl": lines(1) + b'{"id": "SECRET",}\n'})
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 1 bad line"):
            export = hfx.convert(source, place.url, on_error="skip")
        assert [each["line"] for each in skipped_lines(export)] == [2]
    assert "SECRET" in json.dumps(skipped_lines(export))
    assert not any(b"SECRET" in data for data in place.contents().values())
    assert_no_leftovers(place)


# Saving over the export that the data is read from.

OPENED = {
    "opened": hfx.load_from_disk,
    "in memory": lambda out: hfx.load_from_disk(out, keep_in_memory=True),
    "mapped": lambda out: hfx.load_from_disk(out).map(lambda row: row),
    "as a stream": lambda out: hfx.load_from_disk(out).to_iterable_dataset(),
    "loaded by stock": lambda out: load_dataset(str(out), split="train"),
    "streamed by stock": lambda out: load_dataset(str(out), split="train", streaming=True),
    "streamed as files": lambda out: load_dataset(
        "parquet", data_files=f"{out}/data/*", split="train", streaming=True
    ),
}


@pytest.mark.parametrize("how", OPENED)
def test_data_does_not_destroy_its_own_source(out, how):
    hfx.save(numbered(0, 6), out)
    data = OPENED[how](out)
    fewer = data.filter(lambda row: row["id"] > 3)
    assert "4 of the 6 rows of split 'train'" in refused(out, hfx.save, fewer, out)
    assert "the column 'text'" in refused(out, hfx.save, data.remove_columns("text"), out)
    hfx.save(fewer, out, overwrite=True)
    assert ids(out) == {"train": [4, 5]}


@pytest.mark.parametrize("how", OPENED)
def test_adding_a_column_in_place_needs_no_flag(out, how):
    hfx.save(numbered(0, 3), out)
    hfx.save(OPENED[how](out).map(lambda row: {"double": 2 * row["id"]}), out)
    assert hfx.load_from_disk(out)[:]["double"] == [0, 2, 4]


def test_a_generator_does_not_destroy_the_source_that_it_reads(out):
    hfx.save(numbered(0, 6), out)

    def rows():
        yield from (row for row in hfx.load_from_disk(out) if row["id"] > 3)

    assert "4 of the 6 rows" in refused(out, hfx.save, rows(), out)
    hfx.save(iter([{"id": 9}]), out)


def test_rows_count_once_and_not_by_their_number(out, tmp_path):
    hfx.save(numbered(0, 3), out)
    hfx.save(numbered(7, 8), tmp_path / "other")
    opened, other = hfx.load_from_disk(out), hfx.load_from_disk(tmp_path / "other")
    assert "2 of the 3 rows" in refused(out, hfx.save, opened.select([0, 0, 0]), out)
    mixed = concatenate_datasets([other, opened.select([0])]).map(lambda row: row)
    assert "rows of split 'train'" in refused(out, hfx.save, mixed, out)


def test_a_field_of_a_struct_is_a_column_too(out):
    hfx.save([{"meta": [{"a": 1, "b": 2}]}], out)
    features = Features(meta=[{"a": Value("int64")}])
    fewer = hfx.load_from_disk(out).map(lambda row: {"meta": [{"a": 1}]}, features=features)
    assert "'meta[].b'" in refused(out, hfx.save, fewer, out)


def test_rows_that_were_appended_since_it_was_opened_stay(out):
    hfx.save(numbered(0, 3), out)
    doubled = hfx.load_from_disk(out).select([0, 1, 2] * 2).map(lambda row: row)
    hfx.save(numbered(3, 5), out, append=True)
    assert "2 of the 5 rows" in refused(out, hfx.save, doubled, out)


def test_shuffling_and_splitting_in_place_lose_nothing(out):
    hfx.save(splits(train=(0, 10)), out)
    hfx.save(hfx.load_from_disk(out).shuffle(0), out)
    hfx.save(hfx.load_from_disk(out)["train"].train_test_split(3, seed=0), out)
    assert sorted(ids(out)["train"] + ids(out)["test"]) == span(0, 10)


def test_a_copy_is_other_data(out, tmp_path):
    for folder in (out, tmp_path / "copy"):
        hfx.save(numbered(0, 3), folder)
    hfx.save(hfx.load_from_disk(tmp_path / "copy").select([1]), out)
    assert ids(out) == {"train": [1]}


def test_an_edit_keeps_the_shard_size_and_the_source_files(tmp_path, out):
    source = written(tmp_path / "in", {"a.jsonl": jsonl(numbered(0, 200, 1000))})
    hfx.convert(source, out, max_shard_size="30kB")
    hfx.save(hfx.load_from_disk(out).filter(lambda row: row["id"] != 7), out, overwrite=True)
    assert max(shard.stat().st_size for shard in shards(out)) <= 30_000
    hfx.convert(written(source, {"b.jsonl": jsonl(numbered(200, 201))}), out, append=True)
    assert ids(out) == {"train": [each for each in span(0, 201) if each != 7]}


def test_an_edit_keeps_the_metadata_of_episodes(tmp_path, out):
    for number in range(2):
        with h5py.File(tmp_path / f"episode_{number}.hdf5", "w") as file:
            file["action"], file.attrs["operator"] = np.ones((3, 2)), f"number {number}"
    hfx.convert(f"{tmp_path}/*.hdf5", out)
    before = [each["attributes"] for each in hfx.episodes.metadata(out)]
    hfx.save(hfx.load_from_disk(out).map(lambda row: {"extra": 1}), out)
    assert [each["attributes"] for each in hfx.episodes.metadata(out)] == before
    assert len(before) == 2


@pytest.mark.parametrize("how", ["opened", "in memory", "mapped", "as a stream"])
def test_a_copy_of_a_private_export_is_private(out, tmp_path, how):
    hfx.save(numbered(0, 3), out)
    os.chmod(shards(out)[0], 0o600)
    hfx.save(OPENED[how](out), tmp_path / "copy")
    assert [stat.S_IMODE(each.stat().st_mode) for each in shards(tmp_path / "copy")] == [0o600]


def test_the_mark_of_an_open_dataset_is_saved_nowhere(out, tmp_path):
    hfx.save(numbered(0, 3), out)
    hfx.load_from_disk(out).map(lambda row: row).save_to_disk(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/dataset_info.json").read_bytes())["homepage"] == ""
