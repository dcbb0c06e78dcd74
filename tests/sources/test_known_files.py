"""A source file is known by its content, so that no call reads its rows twice."""

import gzip
import lzma
from dataclasses import replace

import pytest

import hfx
from hfx.common.options import Access
from hfx.format.inputs import InputFiles, known_among, not_among
from hfx.format.snapshot import Snapshot
from hfx.sources import files
from hfx.sources.formats import Request
from hfx.stores import open_store
from tests.support.checks import contents, ids, jsonl, png
from tests.support.inputs import archive, converted, written

PACKERS = {"gz": gzip.compress, "xz": lzma.compress}


def packed(name, *numbers):
    return PACKERS.get(name.rpartition(".")[2], bytes)(jsonl({"id": n} for n in numbers))


@pytest.fixture
def logs(tmp_path):
    """Makes the folder hold just these files, each with the rows of these ids."""

    def write(content, folder="logs"):
        for file in tmp_path.glob(f"{folder}/*.*"):
            file.unlink()
        return written(tmp_path / folder, {n: packed(n, *each) for n, each in content.items()})

    return write


@pytest.mark.parametrize("old", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("new", ["b.jsonl", "a.jsonl.xz", "a.jsonl.2.gz", "a.jsonl-20240131"])
def test_a_renamed_or_compressed_file_is_skipped(logs, out, old, new):
    hfx.convert(logs({old: [1]}), out)
    hfx.convert(logs({new: [1], "c.jsonl": [2]}), out, append=True)
    assert ids(out) == {"train": [1, 2]}


def test_an_archive_that_was_unpacked_and_renamed_is_skipped(tmp_path):
    converted(tmp_path, {"a.tar.gz": gzip.compress(data := archive({"a.cls": b"1"}))})
    (tmp_path / "in/a.tar.gz").unlink()
    assert len(converted(tmp_path, {"b.tar": data}, append=True)) == 1


def test_a_remote_file_is_known_by_its_content_too(s3, out):
    s3.write({"jan/a.jsonl": packed("a", 1), "feb/b.jsonl.gz": packed("b.gz", 1)})
    for month in ("jan", "feb"):
        hfx.convert(f"{s3.url}/{month}", out, append=True)
    assert ids(out) == {"train": [1]}


def test_a_new_file_may_take_the_name_of_a_rotated_one(logs, out):
    names = "a.jsonl", "a.jsonl.1", "a.jsonl.2.gz"
    for day in range(5):
        kept = {name: [day - age] for age, name in enumerate(names) if age <= day}
        hfx.convert(logs(kept), out, append=True)
    assert ids(out) == {"train": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize(
    "now",
    [
        {"a.jsonl": [1, 2]},
        {"a.jsonl.gz": [1, 2]},
        {"a.jsonl": [1, 2], "backup.jsonl": [1]},
        {"a.jsonl": [3], "a.jsonl.1": [1, 2]},
    ],
    ids=str,
)
def test_a_file_that_has_grown_is_refused(logs, out, now):
    hfx.convert(logs({"a.jsonl": [1]}), out)
    with pytest.raises(hfx.HfxError, match="has changed"):
        hfx.convert(logs(now), out, append=True)


def test_a_file_beside_its_compressed_copy_is_read_once(logs, out):
    source = logs({"a.jsonl": [1], "a.jsonl.gz": [1], "b.jsonl": [2], "b.jsonl.gz": [3]})
    assert "Skipped as copies of other files: a.jsonl.gz." in hfx.convert(source, out).notes
    written(source, {"c.jsonl": packed("c", 4), "c.jsonl.xz": packed("c.xz", 4)})
    hfx.convert(source, out, append=True)
    assert ids(out) == {"train": [1, 2, 3, 4]}


@pytest.mark.parametrize("then", ["", "tue.jsonl"], ids=["the folder", "the file"])
def test_two_files_with_the_same_bytes_are_two_files_in_an_append_too(logs, out, then):
    hfx.convert(source := logs({"mon.jsonl": [1]}), out)
    written(source, {"tue.jsonl": packed("tue", 1)})
    for _ in range(2):
        hfx.convert(source / then, out, append=True)
    assert ids(out) == {"train": [1, 1]}
    hfx.convert(logs({"a.jsonl": [1], "b.jsonl": [1], "c.jsonl": [1]}), out, append=True)
    assert ids(out) == {"train": [1, 1, 1]}


def test_a_file_that_is_gone_is_not_taken_for_its_twin(logs, out):
    hfx.convert(logs({"mon.jsonl": [1], "tue.jsonl": [1]}), out)
    with pytest.raises(hfx.HfxError, match=r"came from tue\.jsonl"):
        hfx.convert(logs({"mon.jsonl": [1]}), out)


def test_files_whose_rows_were_saved_over_are_not_appended_again(logs, out):
    hfx.convert(source := logs({"secret.jsonl": [1, 2]}), out)
    for column in ("a", "b"):
        hfx.save(hfx.load_from_disk(out, split="train").to_pandas().assign(**{column: 0}), out)
    assert not any(b"secret" in data for data in contents(out).values())
    written(source, {"new.jsonl": packed("new", 3)})
    with pytest.raises(hfx.HfxError, match=r"saved over after the rows of secret\.jsonl"):
        hfx.convert(source, out, append=True)
    with pytest.warns(UserWarning, match="now null"):
        hfx.convert(source / "new.jsonl", out, append=True)
    assert ids(out) == {"train": [1, 2, 3]}
    hfx.convert(source, out, overwrite=True)
    hfx.convert(source, out, append=True)
    assert ids(out) == {"train": [3, 1, 2]}


@pytest.mark.parametrize("pattern", [None, "*.jsonl", "{config}/*"])
def test_an_append_of_files_does_not_guess_its_split(logs, out, pattern):
    hfx.convert(logs({"train.jsonl": [1], "test.jsonl": [2]}), out)
    logs({"more.jsonl": [3]}, "new/default")
    source = logs({"more.jsonl": [4]}, "new/a").parent
    with pytest.raises(hfx.HfxError, match=r"could be meant for.*--split"):
        hfx.convert(source, out, pattern=pattern, append=True)
    hfx.convert(source / "default", out, pattern=pattern, append=True, split="test")
    assert ids(out) == {"train": [1], "test": [2, 3]}


def test_a_file_is_inflated_only_where_it_is_in_doubt(logs, out, monkeypatch):
    hfx.convert(logs({"a.jsonl.gz": range(1000), "b.jsonl": range(1000, 2000)}), out)
    limits, content_of = [], files.content_of
    monkeypatch.setattr(files, "content_of", lambda *at: limits.append(at[1]) or content_of(*at))
    hfx.convert(logs({"c.jsonl.gz": range(2000, 3000), "d.jsonl": [-1]}), out, append=True)
    assert (set(limits), len(ids(out)["train"])) == ({4096}, 3001)


def test_a_picture_is_known_when_renamed_but_its_copy_is_another_row(tmp_path):
    converted(tmp_path, {"cat/1.png": png(1), "dog/2.png": png(2)})
    (tmp_path / "in/cat/1.png").rename(tmp_path / "in/cat/one.png")
    table = converted(tmp_path, {"cat/3.png": png(2)}, append=True)
    assert table["label"].to_pylist() == [0, 1, 0]


def inputs_at(source):
    return files.files_source(source, Request(), Access(), None).splits[0].inputs


def split_at(path):
    return Snapshot.read(open_store(path, Access())).splits[0]


@pytest.mark.parametrize(
    ("old", "new"), [("a.jsonl", "b.jsonl"), ("a.jsonl", "b.jsonl.gz"), ("a.json.gz", "b.json.gz")]
)
def test_records_of_only_the_stored_bytes_still_count(logs, out, old, new):
    hfx.convert(source := logs({old: [1]}), out)
    records = [InputFiles(e.name, e.address, e.files).record() for e in inputs_at(source)]
    split = replace(split := split_at(out), details=replace(split.details, inputs=records))
    (source / old).rename(source / new)
    if not old.endswith(".gz"):
        logs({new: [1]})
    assert known_among(inputs_at(source), split) == {new}


def test_which_inputs_a_call_does_not_convert_again(logs, out):
    hfx.convert(logs({"a.jsonl": [1], "b.jsonl": [2], "c.jsonl": [3]}), out)
    again = inputs_at(logs({"a.jsonl.gz": [1, 9], "renamed.jsonl": [2]}))
    assert [each.name for each in not_among(again, split_at(out))] == ["c.jsonl"]
    others = inputs_at(logs({"a.jsonl": [7], "b.jsonl": [2]}, "february"))
    assert [each.name for each in not_among(others, split_at(out))] == ["a.jsonl", "c.jsonl"]
