"""`hfx migrate --recursive` among links."""

from pathlib import Path

from click.testing import CliRunner
from datasets import load_from_disk

from hfx.cli import main
from tests.support.checks import contents, ids, numbered, span, splits


def migrate(*words):
    return CliRunner().invoke(main, ["migrate", *map(str, words)])


def linked_copy(original, copy):
    copy.mkdir()
    for file in original.iterdir():
        (copy / file.name).symlink_to(Path("..", original.name, file.name))


def test_links_to_folders_are_not_followed(tmp_path, caplog):
    numbered(0, 3).save_to_disk(theirs := tmp_path / "theirs" / "data")
    numbered(0, 3).save_to_disk(mine := tmp_path / "mine" / "data")
    (mine.parent / "out").symlink_to(theirs.parent)
    (mine.parent / "alias").symlink_to(mine)
    before = contents(theirs)
    result = migrate("-r", mine.parent)
    assert (result.exit_code, contents(theirs)) == (0, before)
    assert "1 dataset migrated" in result.output
    assert "out/data, which is reached through a link" in caplog.text
    assert ids(mine.parent / "alias") == {"train": span(0, 3)}


def test_copies_made_of_links_are_migrated_before_what_they_link_to(tmp_path):
    numbered(0, 3).save_to_disk(tmp_path / "a")
    linked_copy(tmp_path / "a", tmp_path / "b")
    linked_copy(tmp_path / "b", tmp_path / "c")
    assert migrate("-r", tmp_path).exit_code == 0
    assert [ids(tmp_path / name) for name in "abc"] == [{"train": span(0, 3)}] * 3


def test_a_directory_stays_while_another_needs_its_files(tmp_path):
    splits(train=(0, 3)).save_to_disk(tmp_path / "a")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "dataset_dict.json").write_text('{"splits": ["train"]}')
    (tmp_path / "b" / "train").symlink_to(tmp_path / "a" / "train")
    result = migrate("-r", tmp_path)
    assert result.exit_code == 1
    assert "is made of links into" in result.output
    assert [len(load_from_disk(tmp_path / name)["train"]) for name in "ab"] == [3, 3]
