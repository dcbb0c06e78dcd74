"""Zip files are read in place, and give what their unpacked files give."""

import io
import pickle
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pytest
from datasets import Features, Image

import hfx
from hfx.common.options import Access
from hfx.sources.base import ReadContext
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from tests.support.checks import ids, jsonl, png
from tests.support.inputs import archive, converted, ipc_file, loaded, parquet_file, written, zipped

MAC = {"__MACOSX/._a.csv": b"\0\5\26\7", ".DS_Store": b"", "folder/": b""}
SPLITS = "train", "test"
PETS = {"cat/1.png": png(1), "dog/1.png": png(2)}
TABLE = pa.table({"id": range(5000)})


def hdf5():
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file["id"] = np.arange(5000)
    return buffer.getvalue()


TABLES = {
    "a.csv": "\n".join(["id", *map(str, range(5000))]).encode(),
    "a.jsonl": jsonl(TABLE.to_pylist()),
    "a.parquet": parquet_file(TABLE),
    "a.arrow": ipc_file(TABLE),
    "a.h5": hdf5(),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_zipped_table(tmp_path, out, name):
    file = written(tmp_path, {"data.zip": zipped({name: TABLES[name]} | MAC)}) / "data.zip"
    hfx.convert(file, out, verify=True, num_shards=2)
    assert loaded(out)["id"].to_pylist() == list(range(5000))
    assert hfx.inspect(file).splits[0].features == {"id": "int64"}


def test_a_download_from_kaggle(tmp_path, out):
    members = {
        "train.csv.zip": zipped({"train.csv": b"id\n1\n"}, zipfile.ZIP_BZIP2),
        "test.csv": b"id\n2\n",
        "sample_submission.csv": b"id\n3\n",
    }
    file = written(tmp_path, {"all.zip": zipped(members, zipfile.ZIP_STORED)}) / "all.zip"
    assert "Skipped 1 file: all.zip/sample_submission.csv." in hfx.convert(file, out).notes
    assert ids(out) == {"train": [1], "test": [2]}
    assert ids(hfx.convert(file / "test.csv", tmp_path / "one").path) == {"test": [2]}
    assert ids(hfx.convert(file / "s*.csv", tmp_path / "glob").path) == {"train": [3]}


def test_the_name_of_a_zip_file_tells_the_split(tmp_path, out):
    files = {f"{name}_set.zip": zipped({"a.csv": f"id\n{n}"}) for n, name in enumerate(SPLITS)}
    hfx.convert(written(tmp_path / "in", files), out)
    assert ids(out) == {"train": [0], "test": [1]}


def within(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


@pytest.mark.parametrize(
    "files",
    [
        {"a.zip": zipped(PETS | MAC)},
        {"a.zip": zipped(within("pets/train", PETS))},
        {"train.zip": zipped(within("train", PETS)), "test.zip": zipped({"test/3.png": png(3)})},
        {"cat.zip": zipped({"1.png": png(1)}), "dog.zip": zipped({"dog/1.png": png(2)})},
        {"a.zip": zipped(PETS)} | PETS,
        {"a.zip": zipped(PETS)} | within("a", PETS),
    ],
    ids=range(6),
)
def test_a_zipped_media_folder(tmp_path, files):
    assert converted(tmp_path, files).to_pylist() == [
        {"image": {"bytes": png(n + 1), "path": "1.png"}, "label": n} for n in range(2)
    ]


def metadata(folder=""):
    return {"metadata.csv": f"file_name,n\n{folder}dog/1.png,2\n{folder}cat/1.png,1\n".encode()}


@pytest.mark.parametrize(
    "files",
    [
        {"images.zip": zipped(PETS)} | metadata(),
        {"images.zip": zipped(PETS)} | metadata("images/"),
        {"images.zip": zipped(within("images", PETS))} | metadata("images/"),
        {"all.zip": zipped(within("train", PETS | metadata()))},
    ],
    ids=range(4),
)
@pytest.mark.parametrize("where", ["local", "s3"])
def test_zipped_media_with_its_metadata(request, tmp_path, files, where):
    (place := request.getfixturevalue(where)).write(files)
    hfx.convert(place.url, tmp_path / "new")
    rows = loaded(tmp_path / "new").to_pylist()
    assert [(row["image"]["bytes"], row["n"]) for row in rows] == [(png(2), 2), (png(1), 1)]


def test_a_zipped_table_names_the_media_beside_it_and_no_other(tmp_path):
    features = Features(image=Image())
    files = {"a.zip": zipped(PETS | {"a.csv": b"image\ndog/1.png\n"})}
    assert converted(tmp_path, files, features=features)["image"][0]["bytes"].as_py() == png(2)
    written(tmp_path, {"private.png": png(0)})
    files = {"a.zip": zipped({"a.csv": b"image\n../../private.png\n"})}
    with pytest.raises(hfx.HfxError, match="lies outside"):
        converted(tmp_path, files, features=features)


@pytest.mark.parametrize("suffix", ["csv", "png"])
def test_an_append_knows_the_members(tmp_path, suffix):
    first, more = ({f"{n}.{suffix}": f"id\n{n}\n".encode()} for n in range(2))
    converted(tmp_path, {"a.zip": zipped(first)})
    assert len(converted(tmp_path, {"a.zip": zipped(more | first)}, append=True)) == 2
    (tmp_path / "in/a.zip").unlink()
    assert len(converted(tmp_path, first | more, append=True)) == 2


def test_a_part_can_be_sent_to_a_worker(tmp_path):
    source = written(tmp_path, {"a.zip": zipped({"a.parquet": TABLES["a.parquet"]})})
    (split,) = files_source(source, Request(), Access(), None).splits
    batches = pickle.loads(pickle.dumps(split.parts[0])).batches(ReadContext(split.schema))
    assert sum(len(batch.table) for batch in batches) == 5000


def test_names_that_are_utf8_without_saying_so(tmp_path, out):
    data = zipped({"caXX/1.png": png(1), "tea/1.png": png(2)}).replace(b"XX", "é".encode())
    converted(tmp_path, {"a.zip": data})
    assert hfx.load(out)["train"].features["label"].names == ["caé", "tea"]


WHOLE = zipped({"a.csv": b"id\n123\n"}, zipfile.ZIP_STORED)
FLAGS = WHOLE.index(b"PK\1\2") + 8


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.zip": WHOLE[:-30]}, r"a\.zip is cut short"),
        ({"a.zip": WHOLE.replace(b"123", b"124")}, r"a\.zip/a\.csv is cut short or damaged.*CRC"),
        ({"a.zip": WHOLE[:FLAGS] + b"\1" + WHOLE[FLAGS + 1 :]}, "needs a password"),
        ({"a.zip": WHOLE[: FLAGS + 2] + b"\x09" + WHOLE[FLAGS + 3 :]}, "not supported. Unpack it"),
        ({"a.zip": WHOLE, "a.csv": b"id\n1\n"}, "unpacked, but differs"),
        ({"a.zip": zipped({"a.csv": b"id\n1", "b.tar": archive({})})}, "several formats"),
        ({"a.xlsx": WHOLE}, "None of these is a file of"),
        ({"a.zip": zipped(PETS), "b.zip": zipped(PETS)} | metadata(), "may mean any of"),
    ],
    ids=range(8),
)
def test_what_is_refused(tmp_path, files, message):
    with pytest.raises(hfx.HfxError, match=message):
        converted(tmp_path, files)


def test_a_spreadsheet_is_no_archive(tmp_path, out):
    with pytest.raises(hfx.HfxError, match="does not tell a format"):
        hfx.convert(written(tmp_path, {"a.xlsx": WHOLE}) / "a.xlsx", out)
