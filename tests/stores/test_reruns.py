"""Running a call again, on every kind of store."""

import pytest
from datasets import Dataset, DatasetDict, Features, Image, Value

import hfx
from tests.support.checks import assert_no_leftovers, jsonl, numbered, png, span, splits, stream

UNCHANGED = "nothing was changed"


def state(place):
    return place.contents(), len(place.commits()) if hasattr(place, "commits") else None


@pytest.mark.parametrize("kind", ["dataset", "stream", "json", "saved"])
def test_the_same_rows_change_nothing(place, tmp_path, kind):
    data = splits(train=(0, 9), test=(9, 12))
    data.save_to_disk(tmp_path / "saved")

    def call():
        (tmp_path / "a.jsonl").write_bytes(jsonl(data["train"]))
        if kind == "json":
            return hfx.convert(tmp_path / "a.jsonl", place.url, verify=True)
        if kind == "saved":
            return hfx.migrate(tmp_path / "saved", place.url)
        return hfx.save(stream(data["train"].to_list) if kind == "stream" else data, place.url)

    first = call()
    before = state(place)
    again = call()
    assert state(place) == before
    assert UNCHANGED in str(again)
    assert UNCHANGED not in str(first)
    assert (again.rows, again.bytes, again.load_call) == (first.rows, first.bytes, first.load_call)


@pytest.mark.slow
@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.parametrize("damage", ["missing", "in a page", "in the footer"])
def test_a_rerun_repairs(place, damage, as_stream):
    def save():
        data = numbered(0, 9)
        return hfx.save(stream(data.to_list) if as_stream else data, place.url)

    save()
    (name,) = place.shards()
    if damage == "missing":
        place.delete(name)
    else:
        data = bytearray(place.read(name))
        data[30 if damage == "in a page" else data.rindex(b"parquet-cpp")] ^= 1
        place.write({name: bytes(data)})
    assert UNCHANGED not in str(save())
    assert hfx.verify(place.url).rows == 9
    assert_no_leftovers(place)


def test_the_same_rows_in_other_chunks_change_nothing(local):
    hfx.save(numbered(0, 2000, 20), local.url)
    assert UNCHANGED in str(
        hfx.save(numbered(0, 3000, 20).select(span(0, 2000)[::-1]).sort("id"), local.url)
    )


def licensed(data):
    data["train"].info.license = "mit"
    return data


def formatted(data):
    return data.with_format("numpy")


CHANGES = {
    "a value": (lambda data: data.map(lambda row: {"id": row["id"] or -1}), {}),
    "the order": (lambda data: data.sort("id", reverse=True), {}),
    "a type": (lambda data: data.cast_column("id", Value("int32")), {}),
    "the columns' order": (lambda data: data.select_columns(["text", "id"]), {}),
    "the splits' order": (lambda data: DatasetDict(reversed(data.items())), {}),
    "a split less": (lambda data: DatasetDict(train=data["train"]), {"overwrite": True}),
    "the licence": (licensed, {}),
    "the format": (formatted, {}),
    "the codec": (lambda data: data, {"compression_level": 5}),
    "the shards": (lambda data: data, {"num_shards": 2}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_difference_is_written(local, name):
    change, options = CHANGES[name]
    hfx.save(splits(train=(0, 9), test=(9, 12)), local.url)
    before = local.shards()
    hfx.save(change(splits(train=(0, 9), test=(9, 12))), local.url, **options)
    assert not set(before) & set(local.shards())


def test_a_changed_media_file_is_written_though_the_fingerprint_stays(local, tmp_path):
    data = Dataset.from_dict({"image": [str(tmp_path / "a.png")]}, Features(image=Image()))
    for seed, is_unchanged in [(0, False), (0, True), (1, False)]:
        (tmp_path / "a.png").write_bytes(png(seed))
        assert (UNCHANGED in str(hfx.save(data, local.url))) == is_unchanged
        assert local.load(split="train").data["image"][0].as_py()["bytes"] == png(seed)


def test_convert_appends_the_files_that_are_new(place):
    corpus = place.fresh()
    corpus.write({f"raw/{n}.jsonl": jsonl([{"id": n}]) for n in range(2)})
    hfx.convert(f"{corpus.url}/raw", place.url)
    old = place.shards()
    corpus.write({"raw/2.jsonl": jsonl([{"id": 2}])})
    assert "Skipped 2 files" in str(hfx.convert(f"{corpus.url}/raw", place.url, append=True))
    assert place.shards()[:-1] == old
    before = state(place)
    assert UNCHANGED in str(hfx.convert(f"{corpus.url}/raw/2.jsonl", place.url, append=True))

    corpus.write({"raw/1.jsonl": jsonl([{"id": 7}]), "raw/3.jsonl": jsonl([{"id": 3}])})
    with pytest.raises(hfx.HfxError, match=r"1\.jsonl has changed"):
        hfx.convert(f"{corpus.url}/raw", place.url, append=True)
    assert state(place) == before
    assert place.rows() == {"train": span(0, 3)}


def test_compact_merges_shards_and_keeps_the_rest(place, tmp_path):
    place.write({"README.md": b"---\nlicense: mit\n---\nHello\n"})
    (raw := tmp_path / "raw").mkdir()
    for n in range(3):
        (raw / f"{n}.jsonl").write_bytes(jsonl([{"id": n}]))
        hfx.convert(raw, place.url, append=True)
    export = hfx.compact(place.url, compression="gzip")
    assert (export.shards, len(place.shards()), place.rows()) == (1, 1, {"train": span(0, 3)})
    assert place.read("README.md").startswith(b"---\nlicense: mit\n")
    assert place.read("README.md").endswith(b"---\nHello\n")
    assert_no_leftovers(place)
    assert UNCHANGED in str(hfx.convert(raw, place.url, append=True))
    assert UNCHANGED in str(hfx.compact(place.url, compression="gzip"))
