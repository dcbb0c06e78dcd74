"""Which files `convert` takes, which configs and splits they become, and Parquet as a source."""

import gzip
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Features, Value, load_dataset

import hfx
from tests.support.checks import (
    assert_same,
    contents,
    ids,
    jsonl,
    manifest,
    numbered,
    shards,
    span,
    splits,
)
from tests.support.places import Local


@pytest.fixture
def corpus(tmp_path):
    """Writes files that each hold one row, numbered in the order given."""

    def write(*names):
        Local(tmp_path / "in").write({name: jsonl([{"id": n}]) for n, name in enumerate(names)})
        return tmp_path / "in"

    return write


def mapping(export):
    configs = {split.config for split in export.splits.values()}
    return {config: ids(export.path, config) for config in configs}


LAYOUTS = {
    "C4": (
        [
            "en/c4-train.00000-of-00002.json.gz",
            "en/c4-train.00001-of-00002.json.gz",
            "en/c4-validation.00000-of-00001.json.gz",
            "en.noclean/c4-train.00000-of-00001.json.gz",
        ],
        {"en": {"train": [0, 1], "validation": [2]}, "en.noclean": {"train": [3]}},
    ),
    "mC4": (
        [
            "multilingual/c4-bg-Latn.tfrecord-00000-of-00001.json.gz",
            "multilingual/c4-bg.tfrecord-00000-of-00001.json.gz",
            "multilingual/c4-bg-Latn-validation.tfrecord-00000-of-00001.json.gz",
        ],
        {"bg-Latn": {"train": [0], "validation": [2]}, "bg": {"train": [1]}},
    ),
    "OSCAR": (
        [
            "de_meta/de_meta_part_10.jsonl.zst",
            "de_meta/de_meta_part_2.jsonl.zst",
            "als_meta/als_meta.jsonl.zst",
        ],
        {"de": {"train": [1, 0]}, "als": {"train": [2]}},
    ),
    "words": (
        ["my_train-0.jsonl", "DEV.json", "test/contest.jsonl"],
        {"default": {"train": [0], "validation": [1], "test": [2]}},
    ),
    "dev and validation": (
        ["dev.jsonl", "validation.jsonl"],
        {"default": {"dev": [0], "validation": [1]}},
    ),
    "no words": (
        ["part_10.jsonl", "part_2.jsonl", "latest.jsonl"],
        {"default": {"train": [2, 1, 0]}},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_configs_and_splits_by_name(corpus, out, layout):
    names, expected = LAYOUTS[layout]
    assert mapping(hfx.convert(corpus(*names), out)) == expected


def test_the_card_of_a_folder_tells_its_configs_and_splits(corpus, out):
    source = corpus("de/a.jsonl", "de/b.jsonl", "fr/a.jsonl", "draft.jsonl", "logo.png")
    configs = [
        {"config_name": "de", "data_files": [{"split": "dev", "path": "de/*.jsonl"}]},
        {"config_name": "all", "data_files": "*/a.jsonl"},
    ]
    (source / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    export = hfx.convert(source, out)
    assert mapping(export) == {"de": {"dev": [0, 1]}, "all": {"train": [0, 2]}}
    assert "Skipped 3 files: README.md, logo.png, draft.jsonl." in export.notes


def test_a_pattern_and_its_dry_run(corpus, out):
    source = corpus("de/a-1.jsonl", "de/a-2-x.jsonl", "fr/b-1.jsonl", "other.jsonl")
    plan = hfx.convert(source, out, pattern="{config}/{split}-*.jsonl", dry_run=True)
    assert "de/a <- de/a-1.jsonl, de/a-2-x.jsonl" in str(plan)
    assert (plan.rows, out.exists()) == (3, False)
    export = hfx.convert(source, out, pattern="{config}/{split}-*.jsonl")
    assert mapping(export) == {"de": {"a": [0, 1]}, "fr": {"b": [2]}}
    assert "other.jsonl" in str(export)


def test_folders_are_one_split_unless_a_pattern_parts_them(corpus, out):
    source = corpus("de/train.jsonl", "fr/train.jsonl")
    assert mapping(hfx.convert(source, out / "one")) == {"default": {"train": [0, 1]}}
    export = hfx.convert(source, out / "two", pattern="{config}/{split}.*")
    assert mapping(export) == {"de": {"train": [0]}, "fr": {"train": [1]}}


def test_a_file_of_no_split_among_others_is_not_guessed(corpus, out):
    source = corpus("train.jsonl", "extra.jsonl")
    with pytest.raises(hfx.HfxError, match=r"extra\.jsonl.*--pattern"):
        hfx.convert(source, out)
    assert mapping(hfx.convert(source, out, split="all_rows", config_name="c")) == {
        "c": {"all_rows": [1, 0]}
    }


def test_files_that_are_not_data_are_skipped_and_named(corpus, out):
    source = corpus("a.jsonl", "checksum.sha256", "README.md", "._a.jsonl", ".git/b.jsonl")
    (source / "stats.json").write_text('{\n  "documents": 1\n}')
    export = hfx.convert(source, out)
    assert load_dataset(str(out), split="train").to_list() == [{"id": 0}]
    assert "Skipped 4 files: ._a.jsonl, README.md, checksum.sha256, stats.json." in export.notes


def test_files_folders_and_globs(corpus, out):
    source = corpus("a/1.jsonl", "a/2.jsonl", "b[1]/3.jsonl", "b1/4.jsonl", "c/d/5.jsonl")
    assert mapping(hfx.convert([source / "b[1]", source / "a/2.jsonl", source / "a"], out))[
        "default"
    ] == {"train": [0, 1, 2]}
    assert ids(hfx.convert(f"{source}/*/[14].jsonl", out / "1").path) == {"train": [0, 3]}
    assert ids(hfx.convert(f"{source}/**/5.*", out / "2").path) == {"train": [4]}
    with pytest.raises(hfx.HfxError, match="no files at"):
        hfx.convert(f"{source}/*.gz", out)


def test_an_unknown_suffix_needs_a_format(corpus, out):
    source = corpus("part-0.dat", "part-1.txt")
    with pytest.raises(hfx.HfxError, match="--format"):
        hfx.convert(source / "part-0.dat", out)
    assert hfx.convert(source, out, format="jsonl").rows == 2


def test_the_source_is_never_changed(corpus, tmp_path):
    source = corpus("a.jsonl")
    (tmp_path / "link").symlink_to(source)
    for dest in (source, tmp_path / "link"):
        with pytest.raises(hfx.HfxError, match="never changes a source"):
            hfx.convert(source, dest)
    for name in ("parquet", "parquet", "second"):
        assert ids(hfx.convert(source, source / name).path) == {"train": [0]}


@pytest.mark.filterwarnings("ignore:load_dataset no longer")
def test_parquet_inputs_inside_the_destination_stay(local):
    numbered(0, 3).to_parquet(f"{local.url}/data/train-00000-of-00001.parquet")
    before = local.contents()
    hfx.convert(f"{local.url}/data", local.url)
    assert before.items() <= local.contents().items()
    assert local.rows() == {"train": [0, 1, 2]}


def test_one_to_one_and_where_each_shard_came_from(corpus, out):
    source = corpus("part_10.json.gz", "part_2.v1.jsonl", "a b[1].ndjson")
    hfx.convert(source, out, one_to_one=True)
    stems = [file.name.split("-", 2)[2].rpartition("-")[0] for file in shards(out)]
    assert stems == ["a_b_1", "part_2.v1", "part_10"]
    assert ids(out) == {"train": [2, 1, 0]}
    hfx.convert(source, out, num_shards=2)
    sources = [shard["sources"] for shard in manifest(out)["splits"][0]["shards"]]
    assert sources == [["a b[1].ndjson", "part_2.v1.jsonl"], ["part_10.json.gz"]]


def test_shards_by_size_from_files_of_any_size(out, tmp_path):
    edges = [0, 1, 1, 40, 3000, 3010, *range(3100, 6001, 100)]
    rows = numbered(0, 6000, 400).to_list()
    files = {
        f"{n}.json.gz": gzip.compress(jsonl(rows[edges[n] : edges[n + 1]]))
        for n in range(len(edges) - 1)
    }
    Local(tmp_path / "in").write(files)
    sizes = hfx.convert(tmp_path / "in", out, max_shard_size="30kB").splits["train"].shard_bytes
    assert max(sizes) <= 30_000
    assert sum(sizes) / len(sizes) >= 22_500
    assert ids(out) == {"train": span(0, 6000)}


def test_a_later_split_joins_the_earlier_one(tmp_path, out):
    Local(tmp_path).write({"train.jsonl": b'{"id":0,"x":"a"}', "test.jsonl": b'{"x":null,"id":1}'})
    for name in ("train.jsonl", "test.jsonl"):
        hfx.convert(tmp_path / name, out)
    assert ids(out) == {"train": [0], "test": [1]}
    assert len({pq.read_schema(file).to_string() for file in shards(out)}) == 1


def test_parquet_is_resharded_and_its_row_groups_repaired(tmp_path, out):
    data = (
        numbered(0, 5000, 100)
        .add_column("label", [0, 1] * 2500)
        .cast_column("label", ClassLabel(names=["a", "b"]))
    )
    table = data.data.table
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        for start, stop in ((0, 0), (0, 1), (1, 4990), (4990, 4990), (4990, 5000)):
            writer.write_table(table[start:stop])
    assert hfx.convert(tmp_path / "a.parquet", out, num_shards=7, verify=True).shards == 7
    assert_same(out, data)


def test_parquet_of_other_tools_with_drifting_columns(tmp_path, out):
    first = {"id": [0], "tag": pa.array(["a"]).dictionary_encode(), "x": [None]}
    second = {"x": [[1]], "id": [1], "m": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))}
    for name, columns in (("0", first), ("1", second), ("2", {"id": ["text"]})):
        pq.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    hfx.convert(tmp_path / "[01].parquet", out, verify=True)
    assert load_dataset(str(out), split="train").to_dict() == {
        "id": [0, 1],
        "tag": ["a", None],
        "x": [None, [1]],
        "m": [None, [{"key": "k", "value": 1}]],
    }
    with pytest.raises(hfx.HfxError, match=r"2\.parquet, column 'id' is string"):
        hfx.convert(tmp_path / "*.parquet", out)
    with pytest.raises(hfx.HfxError, match="'id' does not fit"):
        hfx.convert(tmp_path / "2.parquet", out / "2", features=Features(id=Value("int8")))


def test_a_cut_parquet_file_is_named(tmp_path, out):
    numbered(0, 9).to_parquet(file := tmp_path / "a.parquet")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(hfx.HfxError, match=r"a\.parquet is cut short"):
        hfx.convert(file, out)


@pytest.mark.filterwarnings("ignore:Split")
def test_an_export_keeps_its_configs_splits_and_features(tmp_path, out):
    data = splits(extra=(0, 3), none=(0, 0)).cast_column("id", Value("timestamp[s]"))
    hfx.save(data, tmp_path / "first")
    hfx.save(numbered(3, 5), tmp_path / "first", config_name="other")
    before = contents(tmp_path / "first")
    hfx.convert(tmp_path / "first", out, compression="snappy")
    assert_same(out, data["extra"], "extra")
    assert (list(hfx.load(out)), ids(out, "other")) == (["extra", "none"], {"train": [3, 4]})
    assert contents(tmp_path / "first") == before


def test_sources_that_are_refused(corpus, out, tmp_path):
    numbered(0, 1).save_to_disk(tmp_path / "saved")
    with pytest.raises(hfx.HfxError, match="hfx migrate"):
        hfx.convert(tmp_path / "saved", out)
    with pytest.raises(hfx.HfxError, match="several formats"):
        hfx.convert(corpus("a.jsonl", "b.parquet"), out)
    assert hfx.convert(tmp_path / "in", out, format="json").rows == 1


def test_hive_folders_become_columns(tmp_path, out):
    rows = [
        {"id": 0, "lang": "de", "year": 2024, "zip": "007"},
        {"id": 1, "lang": "fr/ca é", "year": -3, "zip": "12"},
        {"id": 2, "lang": None, "year": None, "zip": "12"},
    ]
    columns = ["lang", "year", "zip"]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path / "in", partition_cols=columns)
    hfx.convert(tmp_path / "in", out, verify=True)
    assert load_dataset(str(out), split="train").sort("id").to_list() == rows


def test_a_hive_folder_adds_neither_its_split_nor_a_column_of_the_file(tmp_path, out):
    for split, start in (("train", 0), ("test", 1)):
        numbered(start, start + 1).to_parquet(tmp_path / f"in/split={split}/id=9/a.parquet")
    hfx.convert(tmp_path / "in", out)
    assert_same(out, numbered(1, 2), "test")


def test_a_pattern_makes_configs_of_hive_folders(corpus, out):
    source = corpus("lang=de/y=1/a.jsonl", "lang=fr/y=1/a.jsonl")
    export = hfx.convert(source, out, pattern="lang={config}/**")
    assert mapping(export) == {"de": {"train": [0]}, "fr": {"train": [1]}}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train.jsonl", "eval.jsonl"], ["train", "eval"]),
        (["train/part-0.jsonl", "eval/part-0.jsonl"], ["train", "eval"]),
    ],
)
def test_the_suggested_pattern_keeps_the_files_apart(corpus, out, names, expected):
    source = corpus(*names)
    with pytest.raises(hfx.HfxError, match="do not tell which split") as refusal:
        hfx.convert(source, out)
    pattern = re.search(r"such as --pattern '(.*?)'", str(refusal.value))[1]
    assert list(hfx.convert(source, out, pattern=pattern).splits) == expected


def test_numbered_files_of_one_split_need_no_note(corpus, out):
    assert not hfx.convert(corpus("part-0.jsonl", "part-1.jsonl"), out).notes


def test_a_default_config_that_stays_is_mentioned(corpus, out):
    source = corpus("de/a.jsonl", "fr/a.jsonl")
    hfx.convert(source, out)
    assert "'default' stays" in str(hfx.convert(source, out, pattern="{config}/*"))


def test_inspect_shows_the_version_of_an_export(corpus, out):
    export = hfx.convert(source := corpus("a.jsonl"), out)
    assert f"Version: {export.version}" in str(report := hfx.inspect(out))
    assert (report.version, hfx.inspect(source).version) == (export.version, None)
