"""A glob is a reader too: it gives each row once, and sorted names give row order."""

import gzip

import duckdb
import polars
import pytest
from datasets import load_dataset

import hfx
from hfx.format.names import ShardNames
from tests.support.checks import ids, jsonl, numbered, span, stream
from tests.support.crashes import killed_after, stores_a_shard


def globbed(folder, pattern="data/*.parquet"):
    found = polars.read_parquet(f"{folder}/{pattern}")["id"].to_list()
    rows = duckdb.sql(f"select id from '{folder}/{pattern}'").fetchall()
    assert [row[0] for row in rows] == found
    return found


def test_appended_shards_sort_behind_the_others(out):
    numbered(0, 10).save_to_disk(out)
    ways = [{"num_shards": 3}, {}, {"max_shard_size": "3kB"}, {"num_shards": 2}, {}]
    for place, options in enumerate(ways):
        hfx.save(numbered(10 + 20 * place, 30 + 20 * place, 300), out, append=True, **options)
    assert globbed(out) == ids(out)["train"] == span(0, 110)


@pytest.mark.parametrize("per_folder", [None, 2])
def test_names_sort_in_row_order_whatever_their_tokens(per_folder):
    names = [
        ShardNames("data", "train", token * 12, task, per_folder, run=run).shard(index)
        for run, token in [(None, "f"), (100_001, "c"), (100_002, "0")]
        for task in (0, 1, 2, 3, 100_000)
        for index in (0, 1, 100_000)
    ]
    assert sorted(set(names)) == names


@pytest.mark.parametrize("append", [False, True])
def test_unfinished_shards_are_hidden(local, append):
    hfx.save(numbered(0, 5), local.url)
    with killed_after(2, local, stores_a_shard):
        hfx.save(
            stream(numbered(5, 400, 1000).to_list), local.url, append=append, max_shard_size="12kB"
        )
    assert sum(name.endswith(".staged") for name in local.names()) == 2
    assert globbed(local.url) == globbed(local.url, "**/*.parquet") == span(0, 5)


@pytest.mark.parametrize("stem", ["c4-train.{:05d}-of-00003", "eval_test-{}", "train{}"])
def test_parquet_beside_its_json_is_loaded_once(tmp_path, stem):
    (raw := tmp_path / "c4" / "en").mkdir(parents=True)
    for n in range(3):
        (raw / f"{stem.format(n)}.json.gz").write_bytes(gzip.compress(jsonl([{"id": n}])))
    hfx.convert(raw, tmp_path / "c4" / "parquet", one_to_one=True, split="train")
    loaded = load_dataset(str(tmp_path / "c4"), data_dir="parquet")
    assert {name: list(split["id"]) for name, split in loaded.items()} == {"train": [0, 1, 2]}
