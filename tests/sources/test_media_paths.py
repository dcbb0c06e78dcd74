"""Where media that is given by a relative path is found, and how much is held at once."""

import fsspec
import pytest
from datasets import Features, Image, load_dataset

import hfx
from hfx.common.options import Access
from hfx.sources.base import ReadContext
from hfx.sources.files import files_source
from hfx.sources.formats import Request
from tests.support.checks import jsonl

FEATURES = Features(image=Image(decode=False))


def test_the_nearest_file_wins(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/train").mkdir(parents=True)
    for folder, names in {".": "abc", "photos": "ab", "photos/train": "a"}.items():
        for name in names:
            (tmp_path / folder / f"{name}.png").write_text(folder)
    rows = [{"image": f"{name}.png"} for name in "abc"]
    (tmp_path / "photos/train/index.jsonl").write_bytes(jsonl(rows))
    hfx.convert("photos", out, features=FEATURES)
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
