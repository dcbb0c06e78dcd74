"""Appending files, compacting, and what a summary says about the result."""

import os
import shutil

import pytest
import yaml
from click.testing import CliRunner
from datasets import Dataset, Features, Value

import hfx
from hfx.cli import main
from tests.support.checks import (
    FIXTURES,
    card,
    contents,
    ids,
    jsonl,
    manifest,
    numbered,
    shards,
    span,
    splits,
)


@pytest.fixture
def raw(tmp_path):
    def add(**files):
        for name, number in files.items():
            (path := tmp_path / "raw" / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jsonl([{"id": number}]))
        return tmp_path / "raw"

    return add


def test_touched_and_moved_files_are_still_known(raw, out, tmp_path):
    hfx.convert(folder := raw(a=0, b=1), out)
    os.utime(folder / "a.jsonl", (0, 0))
    hfx.convert(raw(c=2), out, append=True)
    moved = shutil.move(raw(d=3), tmp_path / "moved")
    hfx.convert(moved, out, append=True)
    assert ids(out) == {"train": span(0, 4)}
    (moved / "a.jsonl").write_bytes(jsonl([{"id": 9}]))
    with pytest.raises(hfx.HfxError, match=r"a\.jsonl has changed"):
        hfx.convert(moved, out, append=True)


def test_files_of_one_name_in_other_folders_are_told_apart(raw, out):
    folder = raw(**{"day1/log": 0, "day2/log": 1, "day3/log": 0})
    hfx.convert(folder / "day1", out)
    hfx.convert(folder / "day2", out, append=True)
    hfx.convert(folder, out, append=True)
    assert ids(out) == {"train": [0, 1, 0]}


def test_an_export_that_knows_only_the_names_of_its_files_is_converted_once_more(raw, out):
    shutil.copytree(FIXTURES / "format-1" / "corpus", out)
    (known,) = manifest(out)["splits"][0]["shards"][0]["sources"]
    before = hfx.load(out, split="train").to_list()
    (folder := raw()).mkdir()
    (folder / known).write_bytes(jsonl(before))
    for append in (True, False):
        with pytest.raises(hfx.HfxError, match="overwrite"):
            hfx.convert(folder, out, append=append)
    hfx.convert(folder, out, overwrite=True)
    (folder / "new.jsonl").write_bytes(jsonl(before[:1]))
    hfx.convert(folder, out, append=True)
    assert hfx.load(out, split="train").to_list() == before + before[:1]


def test_two_exports_are_merged_by_an_append_once(tmp_path, out):
    hfx.save(splits(train=(0, 2), test=(7, 8)), tmp_path / "a")
    hfx.save(splits(train=(2, 4)), tmp_path / "b")
    for name in "abab":
        hfx.convert(tmp_path / name, out, append=True)
    assert ids(out) == {"train": span(0, 4), "test": [7]}


def test_the_commands_append_and_compact(raw, out):
    def run(*words):
        result = CliRunner().invoke(main, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    hfx.convert(raw(**{f"n{n}": n for n in range(30)}), out, one_to_one=True)
    assert "hfx compact" not in run("convert", raw(x=30), out, "--append")
    assert "32 shards are under" in run("convert", raw(y=31), out, "--append")
    before = contents(out)
    assert "dry run" in run("compact", out, "--dry-run")
    assert contents(out) == before
    assert "32 rows in 1 shard" in run("compact", out, "--split", "train")
    assert ids(out) == {"train": span(0, 32)}
    sources = manifest(out)["splits"][0]["shards"][0]["sources"]
    assert sources == [*(f"n{n}.jsonl" for n in range(30)), "x.jsonl", "y.jsonl"]


@pytest.mark.filterwarnings("ignore:Split")
@pytest.mark.parametrize("kind", ["saved", "migrated", "corpus", "episodes"])
def test_compact_keeps_all_of_an_export_of_format_1(out, kind):
    def described():
        loaded = {name: split.to_list() for name, split in hfx.load(out).items()}
        keys = "config", "name", "card_config", "card_name", "features"
        listed = manifest(out)["splits"]
        attached = [[file["xxh3"] for file in split["attachments"]] for split in listed]
        return loaded, [[split[key] for key in keys] for split in listed], attached

    shutil.copytree(FIXTURES / "format-1" / kind, out)
    before, old = described(), shards(out)
    hfx.compact(out)
    assert described() == before
    assert not set(old) & set(shards(out))


def test_what_a_failed_spark_job_left_is_skipped(tmp_path, out):
    for name in ("part-0.parquet", "_temporary/0/part-0.parquet"):
        numbered(0, 1).to_parquet(tmp_path / "in" / name)
    assert "Skipped 1 file: _temporary/0" in str(hfx.convert(tmp_path / "in", out))
    assert ids(out)["train"] == hfx.load_from_disk(tmp_path / "in", split="train")[:]["id"] == [0]


def test_compact_takes_one_config_or_split(out):
    hfx.save(splits(train=(0, 4), test=(4, 8)), out, num_shards=2)
    hfx.save(splits(train=(0, 4)), out, config_name="other", num_shards=2)
    assert list(hfx.compact(out, "default", split="test").splits) == ["test"]
    assert [split.shards for split in hfx.verify(out).splits.values()] == [2, 1, 2]
    with pytest.raises(hfx.HfxError, match="no 'de', only train, test, other/train"):
        hfx.compact(out, "de")
    with pytest.raises(hfx.HfxError, match="holds no hfx export"):
        hfx.compact(out / "data")


def test_compact_does_not_give_damage_a_new_checksum(out):
    hfx.save(numbered(0, 4), out)
    (shard,) = shards(out)
    shard.write_bytes(shard.read_bytes().replace(b"parquet-cpp", b"parquet-xyz"))
    before = contents(out)
    with pytest.raises(hfx.HfxError, match="wrong checksum"):
        hfx.compact(out, compression="gzip")
    assert contents(out) == before


def test_resharding_keeps_the_licence_and_prose(tmp_path, out):
    hfx.save(numbered(0, 3), source := tmp_path / "a")
    hfx.convert(source, out)
    text = (
        (source / "README.md").read_text().replace("---\n", "---\nlicense: other\ntags: [x]\n", 1)
    )
    (source / "README.md").write_text(text + "Collected in 2024.\n")
    hfx.convert(source, out)
    _, header, prose = (out / "README.md").read_text().split("---\n")
    assert (yaml.safe_load(header)["license"], yaml.safe_load(header)["tags"]) == ("other", ["x"])
    assert (prose, ids(out)) == ("Collected in 2024.\n", {"train": span(0, 3)})


def test_migrating_elsewhere_keeps_the_licence_and_prose(tmp_path, out):
    numbered(0, 3).save_to_disk(saved := tmp_path / "a")
    (saved / "README.md").write_text("---\nlicense: other\n---\nHello")
    hfx.migrate(saved, out)
    assert card(out)["license"] == "other"
    assert (out / "README.md").read_text().endswith("---\nHello")


def test_skipping_every_line_does_not_empty_a_split(raw, out):
    hfx.convert(raw(a=0), out)
    before = contents(out)
    with pytest.raises(hfx.HfxError, match="the new data has no rows"):
        hfx.convert(raw(), out, features=Features(id=Value("bool")), on_error="skip")
    assert contents(out) == before


def test_a_guessed_split_is_refused_by_migrate_and_by_an_append(out):
    hfx.save(splits(train=(0, 2), test=(2, 3)), out)
    with pytest.raises(hfx.HfxError, match="the split 'train' or for 'test'"):
        hfx.save(numbered(3, 4), out, append=True)
    hfx.save(numbered(3, 4), out, append=True, split="train")
    numbered(5, 6).save_to_disk(out)
    with pytest.raises(hfx.HfxError, match="--split"):
        hfx.migrate(out)
    hfx.migrate(out, split="extra")
    assert ids(out) == {"train": [0, 1, 3], "test": [2], "extra": [5]}


@pytest.mark.parametrize("name", ["x.parquet", "x.hdf5", "x.jsonl.gz"])
def test_a_destination_named_like_a_file_is_warned_of_once(tmp_path, name):
    with pytest.warns(UserWarning, match="always a folder"):
        hfx.save(numbered(0, 1), tmp_path / name)
    assert hfx.save(numbered(0, 2), tmp_path / name).warnings == []


def test_names_that_any_yaml_parser_would_read_as_numbers_are_quoted(out):
    names = ["08", "1e3", "0o7", "-.5E+3"]
    hfx.save(Dataset.from_dict({name: [1] for name in names}), out)
    assert [f"name: '{name}'\n" in (out / "README.md").read_text() for name in names] == [True] * 4
