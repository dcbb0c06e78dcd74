"""Where rows may name media, where it is found, and how much is held at once."""

import gzip
import zipfile

import fsspec
import pyarrow as pa
import pytest
from datasets import Dataset, Features, Image, Value, load_dataset

import hfx
from hfx.common.options import Access
from hfx.sources.base import ReadContext
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from tests.support.checks import jsonl, png
from tests.support.inputs import ipc_file, loaded, parquet_file, written

FEATURES = Features(image=Image(decode=False))


def naming(path):
    """A file of each format, with one row that names this picture."""
    table = pa.table({"image": [{"bytes": None, "path": path}]}, FEATURES.arrow_schema)
    return {
        "a.jsonl": jsonl([{"image": path}]),
        "a.csv": f"image\n{path}\n".encode(),
        "a.parquet": parquet_file(table),
        "a.arrow": ipc_file(table),
    }


def picture(out):
    return loaded(out)["image"][0]["bytes"].as_py()


@pytest.fixture
def home(tmp_path):
    """Holds a picture, by itself and in a zip file. Links in the folder `in` lead to it."""
    home = written(tmp_path / "in-private", {"a.png": png(0)})
    with zipfile.ZipFile(home / "all.zip", "w") as archive:
        archive.write(home / "a.png", "a.png")
    (tmp_path / "in").mkdir()
    (tmp_path / "in/link.png").symlink_to(home / "a.png")
    (tmp_path / "in/linked").symlink_to(home)
    return home


ROUTES = [
    "{home}/a.png",
    "../in-private/a.png",
    "link.png",
    "linked/a.png",
    "file://{home}/a.png",
    "zip://a.png::{home}/all.zip",
]


@pytest.mark.parametrize(
    ("name", "route"),
    [*(("a.parquet", route) for route in ROUTES), *((name, ROUTES[0]) for name in naming(""))],
)
def test_rows_name_media_only_inside_their_source(tmp_path, out, home, name, route):
    file = written(tmp_path / "in", {name: naming(route.format(home=home))[name]}) / name
    with pytest.raises(hfx.HfxError, match=r"lies outside .*media_root="):
        hfx.convert(file, out, features=FEATURES)
    hfx.convert(file, out, features=FEATURES, media_root=home)
    assert picture(out) == png(0)


@pytest.mark.parametrize("path", ["b/a.png", "b/../b/a.png", "{source}/b/a.png"])
def test_media_inside_the_source_needs_no_option(tmp_path, out, path):
    table = naming(path.format(source=tmp_path / "in"))["a.parquet"]
    hfx.convert(written(tmp_path / "in", {"a.parquet": table, "b/a.png": png(0)}), out)
    assert picture(out) == png(0)


def test_metadata_names_no_link_that_leaves_the_folder(tmp_path, out, home):
    (tmp_path / "in/linked").unlink()
    source = written(tmp_path / "in", {"metadata.csv": b"file_name\nlink.png\n"})
    with pytest.raises(hfx.HfxError, match=r"lies outside .*media_root="):
        hfx.convert(source, out)
    hfx.convert(source, out, media_root=home)
    assert picture(out) == png(0)


def test_the_links_of_the_hubs_cache_stay_inside_the_source(tmp_path, out):
    files = {"blobs/1f": png(0), "snapshots/9a/metadata.csv": b"file_name\na.png\n"}
    source = written(tmp_path / "datasets--user--name", files) / "snapshots/9a"
    (source / "a.png").symlink_to("../../blobs/1f")
    hfx.convert(source, out)
    assert picture(out) == png(0)


@pytest.mark.parametrize("route", [*ROUTES[:2], *ROUTES[4:], "file://{home}/a.png::{url}/in/b"])
def test_remote_rows_never_name_local_files(s3, tmp_path, out, home, route, monkeypatch):
    monkeypatch.chdir(tmp_path / "in")
    s3.write({"in/a.parquet": naming(route.format(home=home, url=s3.url))["a.parquet"]})
    with pytest.raises(hfx.HfxError, match="Remote rows never name files of this machine"):
        hfx.convert(f"{s3.url}/in", out, media_root=home)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("route", ["{key}", "file://{key}", "gzip://a.png::{key}.gz"])
def test_rows_that_stock_has_loaded_cannot_fetch_a_key(hub, tmp_path, out, route, streaming):
    key = b"-----BEGIN PRIVATE KEY-----"
    written(tmp_path, {"id_rsa": key, "id_rsa.gz": gzip.compress(key)})
    hub.write({"train.parquet": naming(route.format(key=tmp_path / "id_rsa"))["a.parquet"]})
    rows = load_dataset(hub.url.removeprefix("hf://datasets/"), streaming=streaming)
    with pytest.raises(hfx.HfxError, match="is text, and may be a secret"):
        hfx.save(rows, out)


@pytest.mark.parametrize(("name", "data"), [("a.SVG", b"<svg/>"), ("3f9c", png(0)), ("a", b"")])
def test_media_needs_its_suffix_only_if_it_is_text(tmp_path, out, name, data):
    paths = [str(written(tmp_path, {name: data}) / name)]
    hfx.save(Dataset.from_dict({"image": paths}, FEATURES), out)
    assert picture(out) == data


@pytest.mark.parametrize("path", ["{url}/media/a.png", "a.png"])
def test_a_url_must_be_under_the_media_root(s3, tmp_path, out, path):
    s3.write({"media/a.png": png(0)})
    source = written(tmp_path / "in", {"a.parquet": naming(path.format(url=s3.url))["a.parquet"]})
    for root in (None, f"{s3.url}/med"):
        with pytest.raises(hfx.HfxError, match=r"lies outside|cannot be read"):
            hfx.convert(source, out, media_root=root)
    hfx.convert(source, out, media_root=f"{s3.url}/media")
    assert picture(out) == png(0)


def test_the_media_of_a_column_that_is_left_out_is_not_looked_for(tmp_path, out):
    source = written(tmp_path / "in", {"a.csv": b"id,image\n1,/nowhere/a.png\n"})
    hfx.convert(source, out, features=Features(FEATURES, id=Value("int8")), columns=["id"])
    assert loaded(out).to_pylist() == [{"id": 1}]


def test_the_nearest_file_wins(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/train").mkdir(parents=True)
    for folder, names in {".": "abc", "photos": "ab", "photos/train": "a"}.items():
        for name in names:
            (tmp_path / folder / f"{name}.png").write_text(folder)
    rows = [{"image": f"{name}.png"} for name in "abc"]
    (tmp_path / "photos/train/index.jsonl").write_bytes(jsonl(rows))
    with pytest.raises(hfx.HfxError, match=r"c\.png, which lies outside"):
        hfx.convert("photos", out, features=FEATURES)
    hfx.convert("photos", out, features=FEATURES, media_root=".")
    found = [row["image"]["bytes"] for row in load_dataset(str(out), split="train")]
    assert found == [b"photos/train", b"photos", b"."]


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_batches_are_bounded_by_the_bytes_of_the_media(tmp_path, scheme):
    files, folder = fsspec.url_to_fs(f"{scheme}{tmp_path}")
    files.pipe(f"{folder}/a.png", bytes(3 << 20))
    files.pipe(f"{folder}/index.jsonl", jsonl([{"image": "a.png"}] * 20))
    request = Request(options={"features": FEATURES})
    (split,) = files_source(f"{scheme}{folder}/index.jsonl", request, Access(), None).splits
    batches = split.parts[0].batches(ReadContext(split.schema, batch_bytes=8 << 20))
    lengths = [len(batch.table) for batch in batches]
    files.rm(folder, recursive=True)
    assert (sum(lengths), max(lengths)) == (20, 2)
