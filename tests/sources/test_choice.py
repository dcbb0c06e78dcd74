"""Which files of a folder are its data, and which of their columns are kept."""

import datetime
import io
import shlex

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from datasets import Dataset, Features, Image, Value

import hfx
from hfx.cli import main
from tests.sources.test_arrow import ipc
from tests.sources.test_builders import archive
from tests.support.checks import ids, jsonl, numbered, parquet_bytes, png
from tests.support.inputs import converted, loaded, written

ROWS = [{"id": 1, "odd": 2, "x": 3}]
BESIDE = {"a.csv": b"id\n9\n", "b.txt": b"9", "c.arrow": b"", "d.png": png(0), "e.tar": b""}


def npz():
    np.savez(buffer := io.BytesIO(), id=[1], odd=[2], x=[3])
    return buffer.getvalue()


CORPORA = {
    "rows.jsonl": jsonl(ROWS),
    "rows.json": jsonl(ROWS),
    "rows.parquet": parquet_bytes(Dataset.from_list(ROWS)),
    "rows.npz": npz(),
}


@pytest.mark.parametrize("name", CORPORA)
def test_tables_and_media_beside_a_corpus_are_skipped_and_named(tmp_path, out, name):
    export = hfx.convert(written(tmp_path / "in", BESIDE | {name: CORPORA[name]}), out)
    assert "Skipped 5 files: a.csv, b.txt, c.arrow, d.png, e.tar." in export.notes
    assert ids(out) == {"train": [1]}


def test_the_format_chooses_among_them(tmp_path, out):
    source = written(tmp_path / "in", BESIDE | {"rows.jsonl": jsonl(ROWS)})
    hfx.convert(source, out, format="csv")
    assert ids(out) == {"train": [9]}
    with pytest.raises(hfx.HfxError, match="several formats"):
        hfx.convert([source / "rows.jsonl", source / "a.csv"], out)


def test_notes_and_figures_beside_a_table_are_skipped(tmp_path):
    files = {name: BESIDE[name] for name in ("a.csv", "b.txt", "d.png")}
    assert converted(tmp_path, files).to_pydict() == {"id": [9]}


def test_text_files_can_be_taken_for_another_format(tmp_path):
    files = {"1.txt": b"a\tb\n1\t2\n", "README.txt": b"About"}
    assert converted(tmp_path, files, format="tsv").to_pydict() == {"a": [1], "b": [2]}
    assert converted(tmp_path, files).to_pydict() == {"text": ["a\tb", "1\t2"]}


@pytest.mark.parametrize(
    "files",
    [
        *({name: data} for name, data in CORPORA.items()),
        {"a.csv": b"id,odd,x\n1,2,3\n"},
        {"a.arrow": ipc(pa.Table.from_pylist(ROWS))},
        {"a.png": png(0), "metadata.csv": b"file_name,id,x\na.png,1,3\n"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_columns_keeps_some_of_any_source(tmp_path, out, files):
    table = converted(tmp_path, files, columns=["x", "id"])
    assert list(table.to_pydict().items()) == [("x", [3]), ("id", [1])]
    with pytest.raises(hfx.HfxError, match=r"no column 'y'\. It has .*'id'"):
        hfx.convert(tmp_path / "in", out, columns=["id", "y"])


def test_columns_of_an_archive_and_a_late_key(tmp_path, out):
    source = written(tmp_path / "tar", {"0.tar": archive({"a.cls": b"1", "a.png": png(0)})})
    arguments = ["convert", str(source), str(out), "--columns", "cls", "--columns", "__key__"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert loaded(out).to_pylist() == [{"cls": 1, "__key__": "a"}]
    files = {"1.jsonl": jsonl(ROWS), "2.jsonl": jsonl([{"late": "a", "odd": "b"}])}
    assert converted(tmp_path / "json", files, columns="late").to_pydict() == {"late": [None, "a"]}


def test_the_other_columns_of_parquet_need_not_agree(tmp_path):
    tables = {"x=1/a": {"id": [1], "odd": [2]}, "x=2/b": {"odd": ["a"]}}
    files = {f"{n}.parquet": parquet_bytes(Dataset.from_dict(each)) for n, each in tables.items()}
    assert converted(tmp_path, files, columns=["id"]).to_pydict() == {"id": [1, None]}
    assert converted(tmp_path, {}, columns=["x"]).to_pydict() == {"x": [1, 2]}


@pytest.mark.parametrize("columns", [["image"], ["id"]])
def test_columns_of_an_export_with_media(tmp_path, out, columns):
    row = {"id": 1, "image": {"bytes": png(0), "path": "a.png"}}
    hfx.save(Dataset.from_list([row], Features(id=Value("int64"), image=Image())), tmp_path / "a")
    hfx.convert(tmp_path / "a", out, columns=columns)
    assert loaded(out).to_pylist() == [{name: row[name] for name in columns}]


def test_the_hint_for_a_folder_of_exports_merges_them(tmp_path, out):
    hfx.save({"train": numbered(0, 2), "extra": numbered(2, 3)}, tmp_path / "all/a")
    hfx.save(numbered(3, 4), tmp_path / "all/a", config_name="de")
    hfx.save(numbered(4, 6), tmp_path / "all/b c")
    with pytest.raises(hfx.HfxError, match="only 2 hfx exports") as refusal:
        hfx.convert(tmp_path / "all", out)
    command = str(refusal.value).partition("each: hfx ")[2].partition(" DEST")[0]
    result = CliRunner().invoke(main, [*shlex.split(command), str(out)])
    assert "one at a time with --config-name" in " ".join(result.stdout.split())
    assert (ids(out), ids(out, "de")) == ({"train": [0, 1, 4, 5], "extra": [2]}, {"train": [3]})


def test_merged_exports_keep_the_types_that_parquet_lacks(tmp_path, out):
    table = pa.table({"day": pa.array([datetime.date(2024, 1, 2)], pa.date64())})
    paths = [hfx.save(table, tmp_path / name).path for name in "ab"]
    hfx.convert(paths, out)
    assert loaded(out).to_pylist() == table.to_pylist() * 2


@pytest.mark.parametrize("pairs", [("a=1", "a.b=2"), ("a.b=2", "a=1"), ("x.a=1", "x.a.b.c=2")])
def test_clashing_storage_options_are_refused(pairs):
    flags = [word for pair in pairs for word in ("--storage-option", pair)]
    result = CliRunner().invoke(main, ["verify", "memory://x", *flags], catch_exceptions=False)
    assert (result.exit_code, "'a' is given a value, and also keys" in result.output) == (2, True)
