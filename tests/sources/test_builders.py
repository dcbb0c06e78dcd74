"""Image and audio folders and WebDataset give the rows that stock's builders give."""

import gzip
import io
import json
import wave
from itertools import count
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from datasets import Audio, ClassLabel, Image, Value, load_dataset

import hfx
from tests.support.checks import jsonl, png
from tests.support.inputs import archive, converted, inspected, loaded, parquet_file, written


def pictures(*names):
    return {name: png(name) for name in names}


def picture(name):
    return {"bytes": png(name), "path": name.rpartition("/")[2]}


def features(path):
    return datasets.load_dataset_builder(str(path)).info.features


def cached():
    return set(Path(datasets.config.HF_DATASETS_CACHE).rglob("*.arrow"))


def test_folders_give_splits_and_labels_as_in_stock(tmp_path, out):
    names = ["train/cat/10.png", "train/cat/9.png", "train/dog/test.png", "test/dog/[1].PNG"]
    source, before = written(tmp_path / "in", pictures(*names) | {"README.txt": b"Pets"}), cached()
    export = hfx.convert(source, out, verify=True)
    assert (cached(), export.notes) == (before, ["Skipped 1 file: README.txt."])
    assert features(out) == {"image": Image(), "label": ClassLabel(names=["cat", "dog"])}
    assert loaded(out, split="test").to_pylist() == [{"image": picture(names[3]), "label": 1}]
    ours = load_dataset(str(out), split="train")
    theirs = load_dataset("imagefolder", data_files=f"{source}/train/**", split="train")
    assert [(row["image"].tobytes(), row["label"]) for row in ours] == [
        (row["image"].tobytes(), row["label"]) for row in theirs
    ]
    report = inspected(source)
    assert (report["kind"], report["next_command"]) == (
        "image folder",
        f"hfx convert {source} DEST",
    )
    assert [(each["rows"], each["files"]) for each in report["splits"]] == [(3, 3), (1, 1)]


def test_a_class_named_train_and_a_test_set_without_labels(tmp_path, out):
    names = "train/bus/1.png", "train/train/2.png", "val/train/3.png", "test/4.png"
    assert converted(tmp_path, pictures(*names))["label"].to_pylist() == [0, 1]
    assert loaded(out, split="validation")["label"].to_pylist() == [1]
    assert loaded(out, split="test").to_pylist() == [{"image": picture(names[3]), "label": None}]


def test_a_class_named_train_beside_other_classes(tmp_path, out):
    files = pictures("bus/1.png", "ship/1.png", "train/1.png")
    with pytest.raises(hfx.HfxError, match=r"belong to: bus/1\.png, ship/1\.png\..*--split train"):
        converted(tmp_path, files)
    assert converted(tmp_path, files, split="train")["label"].to_pylist() == [0, 1, 2]
    assert features(out)["label"].names == ["bus", "ship", "train"]


@pytest.mark.parametrize(
    ("folders", "splits", "labels"),
    [
        (["train2017", "val2017"], ["train", "validation"], None),
        (["train/train", "test/test"], ["train", "test"], None),
        (["seg_train/seg_train/a", "seg_test/seg_test/b"], ["train", "test"], ["a", "b"]),
        (["a/train", "a/test", "b/train"], ["train", "test"], ["a", "b"]),
        (["bullet_train", "freight_train"], ["train"], ["bullet_train", "freight_train"]),
        (["bus", "test_tube"], ["train"], ["bus", "test_tube"]),
    ],
)
def test_which_folders_are_splits_and_which_classes(tmp_path, out, folders, splits, labels):
    source = written(tmp_path / "in", pictures(*(f"{folder}/1.png" for folder in folders)))
    assert list(hfx.convert(source, out).splits) == splits
    assert getattr(features(out).get("label"), "names", None) == labels


def test_the_folders_that_a_pattern_takes_are_no_classes(tmp_path):
    files = pictures("train/1.png", "eval/2.png")
    assert converted(tmp_path, files, pattern="{split}/*").column_names == ["image"]


def test_folders_that_give_no_labels(tmp_path):
    assert converted(tmp_path / "flat", pictures("test.png", "b.png")).shape == (2, 1)
    with pytest.raises(hfx.HfxError, match=r"a, b/c give no labels.*--columns image"):
        converted(tmp_path / "uneven", pictures("a/1.png", "b/c/2.png"))
    assert converted(tmp_path / "uneven", {}, columns=["image"]).shape == (2, 1)


def test_a_file_that_was_left_out_is_appended_once_the_metadata_names_it(tmp_path):
    table = b"file_name,n\na.png,1\n"
    for files in (pictures("a.png", "b.png") | {"metadata.csv": table}, pictures("c.png")):
        with pytest.warns(UserWarning, match="Left out"):
            assert converted(tmp_path, files, append=True)["n"].to_pylist() == [1]
    files = {"metadata.csv": table + b"b.png,2\nc.png,3\n"}
    assert converted(tmp_path, files, append=True)["n"].to_pylist() == [1, 2, 3]


def test_metadata_is_read_exactly(tmp_path, out):
    table = b"id;file_name;caption\n007;train/b.png;NA\n8;test/c.png;\n9;train/a.png;x\n"
    files = pictures("train/a.png", "train/b.png", "train/stray.png", "test/c.png", "val/d.png")
    with pytest.warns(UserWarning, match="Left out 1 file.*train/stray.png"):
        rows = converted(tmp_path, files | {"metadata.csv": table}).to_pylist()
    assert rows == [
        {"id": "007", "image": picture("train/b.png"), "caption": "NA"},
        {"id": "9", "image": picture("train/a.png"), "caption": "x"},
    ]
    assert loaded(out, split="test")["id"].to_pylist() == ["8"]
    assert loaded(out, split="validation")["image"].to_pylist() == [picture("val/d.png")]


def test_metadata_files_on_s3_share_their_types(s3, out):
    first = jsonl([{"a_file_name": "1.png", "b_file_name": "2.png", "x": 1}])
    second = jsonl([{"a_file_name": "3.png", "b_file_name": "3.png", "x": 0.5}])
    metadata = {"p/metadata.jsonl": first, "q/metadata.jsonl": second}
    s3.write(pictures("p/1.png", "p/2.png", "q/3.png") | metadata)
    hfx.convert(s3.url, out)
    assert loaded(out).to_pylist() == [
        {"a": picture("p/1.png"), "b": picture("p/2.png"), "x": 1.0},
        {"a": picture("q/3.png"), "b": picture("q/3.png"), "x": 0.5},
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"file_name\na.png\ngone.png\n", ", row 2 names gone.png"),
        (b"file_name,x\na.png,1\n,2\n", "(, row 2| has a row that) names no file"),
        (b"file_name,x\na.png\n", ", line 2: it has 1 cell"),
        (b"file_name,image\na.png,1\n", " has a column 'image'"),
        (b"name\na.png\n", " has no column file_name.*--format csv"),
    ],
)
def test_bad_metadata_is_named(tmp_path, table, message):
    with pytest.raises(hfx.HfxError, match=rf"metadata\.csv{message}"):
        converted(tmp_path, pictures("a.png") | {"metadata.csv": table})


def test_appended_files_keep_the_labels_and_metadata_of_their_folder(tmp_path):
    converted(tmp_path / "a", pictures("cat/1.png", "dog/2.png"))
    table = converted(tmp_path / "a", pictures("dog/3.png"), append=True)
    assert table["label"].to_pylist() == [0, 1, 1]
    rows = b"file_name,n\n1.png,1\n"
    converted(tmp_path / "b", pictures("1.png") | {"metadata.csv": rows})
    more = pictures("2.png") | {"metadata.csv": rows + b"2.png,2\n"}
    assert converted(tmp_path / "b", more, append=True)["n"].to_pylist() == [1, 2]


def sound(level):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes([level]) * 16)
    return buffer.getvalue()


def test_audio_is_embedded_as_it_is(tmp_path, out):
    table = converted(tmp_path, {"no/1.wav": sound(1), "yes/2.wav": sound(2)})
    assert features(out) == {"audio": Audio(), "label": ClassLabel(names=["no", "yes"])}
    assert table.to_pylist()[1] == {"audio": {"bytes": sound(2), "path": "2.wav"}, "label": 1}


def sample(key, **facts):
    return {f"{key}.png": png(f"{key}.png"), f"{key}.json": json.dumps(facts).encode()}


def test_webdataset_gives_the_rows_of_stock(tmp_path, out):
    data = archive(
        sample("a", n=1) | {"._a.png": b"", "a.cls": b"3"} | sample("b", n=2) | {"b.cls": b"4"}
    )
    ours = converted(tmp_path, {"0.tar": data})
    theirs = load_dataset(str(tmp_path / "in"), split="train")
    assert features(out) == theirs.features
    assert ours.drop("__url__").to_pylist() == theirs.data.table.drop("__url__").to_pylist()
    assert ours["__url__"].to_pylist() == ["0.tar"] * 2
    assert inspected(tmp_path / "in")["splits"][0]["features"]["cls"] == "int64"


def test_webdataset_features_come_from_all_samples(tmp_path, out):
    files = {f"{n}.tar": archive(sample(f"s{n}", n=n)) for n in range(4)}
    files["1b.tar.gz"] = gzip.compress(archive(sample("x", n=0.5, late="a") | {"x.wav": sound(1)}))
    table = converted(tmp_path, files, one_to_one=True)
    assert table["json"].to_pylist()[1:3] == [{"n": 1.0, "late": None}, {"n": 0.5, "late": "a"}]
    assert (features(out)["wav"], features(out)["json"]["n"]) == (Audio(), Value("float64"))
    assert table["wav"][2].as_py() == {"bytes": sound(1), "path": "x.wav"}


def test_archives_as_img2dataset_leaves_them(tmp_path):
    files = {
        "00000.tar": archive(sample("a", n=1)),
        "00000.parquet": parquet_file(pa.table({"key": ["a"]})),
        "00000_stats.json": b'{"count": 1}',
    }
    assert converted(tmp_path / "tar", files)["__key__"].to_pylist() == ["a"]
    assert converted(tmp_path / "index", files, format="parquet").to_pylist() == [{"key": "a"}]


def members(names):
    return archive(dict.fromkeys(names.split(), b"1"))


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("a.left.txt a.right.txt", 1),
        ("a.0.txt a.1.txt b.0.txt b.1.txt", 2),
        ("a.txt b.txt b.note.txt c.cls", 3),
        ("v1.0/a.txt v1.0/a.cls v1.1/a.txt", 2),
    ],
)
def test_dots_that_are_no_part_of_a_stem(tmp_path, names, rows):
    assert len(converted(tmp_path, {"0.tar": members(names)})) == rows


WHOLE = archive(sample("a", n=1) | sample("b", n=2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE[:2048], r", at a\.json: .*cut short"),  # Between two samples.
        (WHOLE[:2048] + b"x" + WHOLE[2049:], r", at a\.json: .*damaged"),
        (WHOLE[:600], r", at a\.png: .*cut short"),
        (b"id\n1\n", ": it is no tar archive"),
        (archive({"a.json": b"{"}), r", at a\.json: Expecting"),
        (archive(sample("a", n=1) | sample("b", n="\ud800")), ": In row 1, .*'json.n'"),
        (members("1.cls 2.cls 1.txt 2.txt"), ": .*'1' lie apart.*--sort=name"),
        (members("a.v1.cls a.v1.txt a.v2.cls a.v2.txt"), ": a stem ends at its first dot"),
        (members("a.cls a.txt a.v2.cls a.v2.txt b.cls"), ": a stem ends at its first dot"),
        (members("a.txt j.doe.txt"), ": a stem ends at its first dot"),
        (members("data/train.csv"), ": it holds tables"),
        (members("1.5.txt 1.6.txt"), ": a stem ends at its first dot"),
    ],
    ids=count(),
)
def test_a_bad_archive_is_named(tmp_path, data, message):
    with pytest.raises(hfx.HfxError, match=rf"0\.tar{message}"):
        converted(tmp_path, {"0.tar": data})
