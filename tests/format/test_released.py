"""What is stored keeps opening: in later releases of hfx, and in earlier ones of `datasets`."""

import json
import os
import shutil
import subprocess

import pytest
from datasets import (
    Array2D,
    ClassLabel,
    Dataset,
    Features,
    Image,
    Sequence,
    Value,
)

import hfx
from hfx import episodes
from tests.support.checks import FIXTURES, assert_no_leftovers, manifest, png, span

OLD_READERS = list(filter(None, os.environ.get("HFX_TEST_OLD_READERS", "").split(os.pathsep)))
EXPORTS = [
    *(f"format-1/{kind}" for kind in ("saved", "migrated", "corpus", "episodes")),
    *(f"format-1-07f7160/{kind}" for kind in ("appended", "compacted", "episodes")),
]


@pytest.mark.filterwarnings("ignore:Split")
@pytest.mark.parametrize("kind", EXPORTS)
def test_an_export_of_format_1_loads_verifies_and_takes_an_append(local, kind):
    shutil.copytree(FIXTURES / kind, local.url)
    expected = json.loads((FIXTURES / f"{kind}.expected.json").read_bytes())
    loaded = hfx.load(local.url)
    assert {name: split.to_list() for name, split in loaded.items()} == expected
    assert local.load(split="train").to_list() == expected["train"]
    opened = hfx.load_from_disk(local.url, split="train")
    rows = hfx.verify(local.url).rows
    if kind.endswith("appended"):  # Its field of JSON text takes only JSON.
        (file := local.root.with_name("more.jsonl")).write_text('{"id": 0, "v": "a", "late": null}')
        hfx.convert(file, local.url, append=True)
    else:
        hfx.save(loaded["train"].select([0]), local.url, split="train", append=True)
    assert local.load(split="train").to_list() == expected["train"] + expected["train"][:1]
    assert (appended := hfx.verify(local.url)).rows == rows + 1
    assert hfx.compact(local.url).version == appended.version
    assert all(
        shard["footer"] for split in manifest(local.url)["splits"] for shard in split["shards"]
    )
    assert opened.to_list() == expected["train"]
    assert_no_leftovers(local)
    if kind == "format-1/episodes":
        assert episodes.metadata(local.url)[0]["minari"]["dataset_id"] == "nested-v0"


def test_episodes_of_format_1_keep_their_lengths_and_metadata():
    path = FIXTURES / "format-1-07f7160/episodes"
    assert episodes.open(path).lengths.tolist() == [3, 4]
    assert episodes.metadata(path)[0]["arrays"]["mask/train"].tolist() == [b"demo_0"]


def test_the_files_that_format_1_recorded_are_known_and_its_rejects_do_not_follow(local, out):
    shutil.copytree(FIXTURES / "format-1-07f7160/appended", local.url)
    assert "no new files" in str(
        hfx.convert(FIXTURES / "format-1-07f7160/raw", local.url, append=True)
    )
    hfx.convert(local.url, out / "converted")
    hfx.save(hfx.load_from_disk(local.url), out / "saved")
    assert (len([*local.root.rglob("rejects*")]), [*out.rglob("rejects*")]) == (1, [])


@pytest.mark.parametrize("release", ["unfinished-1", "unfinished-1-07f7160"])
@pytest.mark.parametrize("kind", ["save", "append", "migration"])
def test_an_export_that_a_release_left_unfinished_is_finished(local, release, kind):
    """It was killed among its shards, or for the last two, just after its commit."""
    shutil.copytree(FIXTURES / release / kind, local.url)
    for removal in manifest(local.url)["migrated"] if kind == "migration" else ():
        if removal["path"] in local.names():  # Git keeps no modification times.
            os.utime(local.root / removal["path"], ns=(0, int(removal["stamp"].split("-")[1])))
    if kind == "migration":
        hfx.migrate(local.url)
    else:
        data = Dataset.from_dict({"id": range(3 * (kind == "append"), 9)})
        hfx.save(data, local.url, append=kind == "append", num_shards=3)
    assert local.rows() == {"train": span(0, 9)}
    assert_no_leftovers(local)


PRINT_ALL = """
import json, sys, datasets
print(json.dumps(datasets.load_dataset(sys.argv[1], split="train")[:]))
"""
READ = """
import json, sys, datasets
datasets.config.USE_PARQUET_EXPORT = False
path = sys.argv[1]
plain = datasets.load_dataset(path, split="train", cache_dir=sys.argv[2])
stream = datasets.load_dataset(path, split="train", streaming=True)
files = path + "/data/*"
bare = datasets.load_dataset("parquet", data_files=files, split="train", cache_dir=sys.argv[2])
found = [
    [[{**row, "image": row["image"].size} for row in each], each.features["tags"].feature.names]
    for each in (plain, stream, bare)
]
print(json.dumps([found, plain.features["pair"].length]))
"""


@pytest.mark.skipif(not OLD_READERS, reason="HFX_TEST_OLD_READERS names no interpreters")
@pytest.mark.parametrize("python", OLD_READERS)
def test_old_releases_of_datasets_read_long_lists_of_integers(out, python):
    tokens = [[n * m % 1000 for m in range(n)] for n in range(1, 200)]
    columns = {"tokens": tokens, "pixels": [[[[n % 256, 0]] * 2 for n in row] for row in tokens]}
    hfx.save(Dataset.from_dict(columns), out)
    result = subprocess.run([python, "-c", PRINT_ALL, out], capture_output=True, text=True)
    assert json.loads(result.stdout or "null") == columns, result.stderr


@pytest.mark.skipif(not OLD_READERS, reason="HFX_TEST_OLD_READERS names no interpreters")
@pytest.mark.parametrize("python", OLD_READERS)
def test_old_releases_of_datasets_read_an_export(out, tmp_path, python):
    features = Features(
        tags=Sequence(ClassLabel(names=["O", "B"])),
        spans=[{"start": Value("int32"), "words": Sequence(Value("string"))}],
        matrix=Sequence(Sequence(Value("float32"))),
        pair=Sequence(Value("int8"), 2),
        array=Array2D((None, 2), "int8"),
        image=Image(),
    )
    row = {"tags": [1], "spans": [{"start": 1, "words": ["a"]}], "matrix": [[0.5]], "pair": [1, 2]}
    row |= {"array": [[1, 2]], "image": {"bytes": png(0), "path": None}}
    rows = [row, {**row, "pair": None}]
    hfx.save(Dataset.from_list(rows, features), out)
    result = subprocess.run(
        [python, "-c", READ, out, tmp_path / "cache"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    expected = [[{**row, "image": [8, 8]} for row in rows], ["O", "B"]]
    assert json.loads(result.stdout) == [[expected] * 3, 2]
