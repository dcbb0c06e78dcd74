"""Which files of a folder are its data, and which of their columns are kept."""

import datetime
import io
import shlex
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from datasets import Dataset, Features, Image, Value

import hfx
from hfx.cli import main
from tests.support.checks import contents, ids, jsonl, numbered, parquet_bytes, png
from tests.support.inputs import archive, converted, ipc_file, loaded, written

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


@pytest.mark.parametrize("other", [*BESIDE, "test.xlsx", "labels.json", "rows.jsonl.part"])
@pytest.mark.parametrize("name", ["rows.parquet", "rows.npz"])
def test_other_data_in_a_folder_is_not_skipped(tmp_path, out, name, other):
    source = written(tmp_path / "in", {name: CORPORA[name], other: BESIDE.get(other, b"{}")})
    with pytest.raises(hfx.HfxError, match=f"several formats, such as .*{other}.*--format"):
        hfx.convert(source, out)
    export = hfx.convert(source, out, format=name.removeprefix("rows."))
    assert (ids(out), f"Skipped 1 file: {other}." in export.notes) == ({"train": [1]}, True)


COMPANIONS = {
    **dict.fromkeys(["README.txt", "LICENSE", "LICENSE-MIT.txt", "md5sums.txt"], b"words"),
    **dict.fromkeys(["_SUCCESS", ".DS_Store", "make.py", "docs/card.md", "a.sha256"], b""),
    **dict.fromkeys(["dataset_info.json", "stats.json", "index.json"], b'{"rows": 1}'),
    **dict.fromkeys(["~$rows.csv", "rows.csv~"], b"x"),
    "summary.tsv": b"rows\n1\n",
}


@pytest.mark.parametrize("name", CORPORA)
def test_plain_companions_are_skipped_and_named(tmp_path, out, name):
    export = hfx.convert(written(tmp_path / "in", COMPANIONS | {name: CORPORA[name]}), out)
    (note,) = (note for note in export.notes if note.startswith("Skipped"))
    assert (ids(out), all(each in note for each in COMPANIONS)) == ({"train": [1]}, True)


@pytest.mark.parametrize(
    "files",
    [
        {"index.csv": b"id\n1\n", "part.csv": b"id\n2\n"},
        {"a_stats.json": b'{"id": 1}', "b.json": b'{"id": 2}'},
        {"stats.jsonl": b'{"id": 1}\n{"id": 2}'},
        {"license-plates.csv": b"id\n1\n", "z.csv": b"id\n2\n"},
        {"a.jsonl": b'{"id": 1}', "a.jsonl.1": b'{"id": 2}'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_data_that_is_named_like_a_companion_is_read(tmp_path, files):
    assert converted(tmp_path, files)["id"].to_pylist() == [1, 2]


def test_a_pattern_chooses_among_formats(tmp_path):
    files = BESIDE | {"x.xlsx": b""}
    assert converted(tmp_path, files, pattern="*.csv").to_pydict() == {"id": [9]}


def test_the_format_chooses_among_them(tmp_path, out):
    source = written(tmp_path / "in", BESIDE | {"rows.jsonl": jsonl(ROWS)})
    hfx.convert(source, out, format="csv")
    assert ids(out) == {"train": [9]}
    with pytest.raises(hfx.HfxError, match="several formats"):
        hfx.convert([source / "rows.jsonl", source / "a.csv"], out)


@pytest.mark.parametrize("name", ["1.txt", "1.json", "index.csv"])
def test_captions_beside_pictures_are_not_dropped(tmp_path, name):
    with pytest.raises(hfx.HfxError, match=r"several formats.*--format imagefolder"):
        converted(tmp_path, {"1.png": png(0), name: b'{"a": 1}'})


def tables(*rows):
    """The same rows as a file of each format."""
    table = pa.Table.from_pylist(rows)
    lines = [rows[0], *(map(str, row.values()) for row in rows)]
    return {
        "jsonl": jsonl(rows),
        "csv": "\n".join(map(",".join, lines)).encode(),
        "parquet": parquet_bytes(Dataset(table)),
        "arrow": ipc_file(table),
    }


FORMATS = {
    **tables({"id": 1}),
    "txt": b"one",
    "npz": npz(),
    "png": png(0),
    "tar": archive({"a.cls": b"1"}),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_partition_folders_become_columns_of_every_format(tmp_path, suffix):
    files = {f"lang={lang}/n=7/a.{suffix}": FORMATS[suffix] for lang in ("de", "fr")}
    table = converted(tmp_path / "all", files)
    assert table.column_names[-2:] == ["lang", "n"]
    assert "label" not in table.column_names
    assert (table["lang"].to_pylist(), table["n"].to_pylist()) == (["de", "fr"], [7, 7])
    assert converted(tmp_path / "one", files, columns=["n"]).to_pydict() == {"n": [7, 7]}
    more = {f"lang=it/n=7/a.{suffix}": FORMATS[suffix]}
    assert converted(tmp_path / "all", more, append=True)["lang"].to_pylist() == ["de", "fr", "it"]


def test_the_value_of_a_row_goes_before_that_of_its_folder(tmp_path):
    files = {
        "lang=de/a.jsonl": jsonl([{"id": 1, "lang": "de-AT"}, {"id": 2}]),
        "lang=fr/a.jsonl": jsonl([{"id": 3}]),
    }
    assert converted(tmp_path, files)["lang"].to_pylist() == ["de-AT", "de", "fr"]


def test_partition_columns_take_the_given_features(tmp_path):
    files, features = {"n=7/a.jsonl": FORMATS["jsonl"]}, Features(id=Value("int8"))
    with pytest.raises(hfx.HfxError, match="'n', which the features lack"):
        converted(tmp_path, files, features=features)
    table = converted(tmp_path, files, features=Features(features | {"n": Value("int8")}))
    assert (table.to_pylist(), table["n"].type) == ([{"id": 1, "n": 7}], pa.int8())


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "arrow"])
def test_files_that_share_no_column_are_not_joined(tmp_path, out, suffix):
    files = {f"x=1/{name}s.{suffix}": tables({name: 1})[suffix] for name in ("order", "user")}
    source = written(tmp_path / "in", files)
    for options in ({}, {"dry_run": True}, {"one_to_one": True}):
        with pytest.raises(hfx.HfxError, match=r"users\.\w+ shares no column with .*orders"):
            hfx.convert(source, out, **options)
    assert list(hfx.convert(source, out, pattern="{config}.*").splits) == [
        "orders/train",
        "users/train",
    ]
    with pytest.raises(hfx.HfxError, match="shares no column with split 'train'"):
        hfx.convert(source / f"x=1/users.{suffix}", out, config_name="orders", append=True)


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_key_is_a_shared_column_too(tmp_path, late):
    rows = [[{"a": 1}] * 20_000, [{"b": 1}] * 20_000]
    rows[late] = [*rows[late], {"a": 2, "b": 2}]
    files = {"0.jsonl": b"", "1.jsonl": jsonl(rows[0]), "2.jsonl": jsonl(rows[1])}
    assert converted(tmp_path, files).shape == (40_001, 2)


LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00001-5f2c.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}
INSIDE = "", "/t", "/t/data", "/t/data/x=1", "/*/*/*/*.parquet"


@pytest.mark.parametrize(
    ("kind", "inside", "where"),
    [*product(LOGS, INSIDE, ["local"]), *product(["Delta"], INSIDE, ["s3"])],
)
def test_a_table_with_a_log_is_refused(request, tmp_path, kind, inside, where):
    place = request.getfixturevalue(where)
    place.write({f"t/{LOGS[kind]}": b"{}", "t/data/x=1/a.parquet": CORPORA["rows.parquet"]})
    for call in (lambda path: hfx.convert(path, tmp_path / "o"), hfx.load_from_disk, hfx.inspect):
        with pytest.raises(hfx.HfxError, match=rf"/t is an? {kind} table.*hfx\.save"):
            call(place.url + inside)


def test_text_files_can_be_taken_for_another_format(tmp_path):
    files = {"1.txt": b"a\tb\n1\t2\n", "README.txt": b"About"}
    assert converted(tmp_path, files, format="tsv").to_pydict() == {"a": [1], "b": [2]}
    assert converted(tmp_path, files).to_pydict() == {"text": ["a\tb", "1\t2"]}


@pytest.mark.parametrize(
    "files",
    [
        *({name: data} for name, data in CORPORA.items()),
        {"a.csv": b"id,odd,x\n1,2,3\n"},
        {"a.arrow": ipc_file(pa.Table.from_pylist(ROWS))},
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


def test_a_column_that_is_left_out_of_an_export_is_written_nowhere(tmp_path, out):
    Path(tmp_path, "a.jsonl").write_bytes(jsonl([{"id": 1, "hidden": 2**70}]))
    with pytest.warns(UserWarning, match="hidden"):
        hfx.convert(tmp_path / "a.jsonl", tmp_path / "a")
    data = Dataset.from_dict({"id": [1], "hidden": [2]}).with_format("numpy", columns=["hidden"])
    hfx.save(data, tmp_path / "a", config_name="formatted")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data/demo_0/hidden"], file["data/demo_0/actions"] = np.ones(3), np.ones(3)
    hfx.convert(tmp_path / "a.h5", tmp_path / "a", config_name="episodes")
    hfx.convert(tmp_path / "a", out, columns=["id"])
    assert [name for name, data in contents(out).items() if b"hidden" in data] == []


def test_the_hint_for_a_folder_of_exports_merges_them(tmp_path, out):
    hfx.save({"train": numbered(0, 2), "extra": numbered(2, 3)}, tmp_path / "all/a")
    hfx.save(numbered(3, 4), tmp_path / "all/a", config_name="de")
    hfx.save(numbered(4, 6), tmp_path / "all/b c")
    with pytest.raises(hfx.HfxError, match="only 2 hfx exports") as refusal:
        hfx.convert(tmp_path / "all", out)
    command = str(refusal.value).partition("each: hfx ")[2].partition(" DEST")[0]
    result = CliRunner().invoke(main, [*shlex.split(command), str(out)])
    assert result.exit_code == 0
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
