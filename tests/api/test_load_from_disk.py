"""`hfx.load_from_disk` gives what `load_from_disk` would have."""

import itertools
import json
import shutil
import warnings
from contextlib import contextmanager
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, load_dataset

import hfx
from tests.support.checks import FIXTURES, PUSHED_CARD, contents, numbered, span, splits, values

pytestmark = pytest.mark.usefixtures("cache")


@contextmanager
def warnings_allowed():
    """Those that a save gives about split names and features have tests of their own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield


def described(dataset):
    return dataset.features, dataset.split, dataset.info, dataset.format, values(dataset)


def rich(count):
    info = DatasetInfo("About", "@cite", license="mit", version="1.2.3", supervised_keys=("a", "b"))
    info.splits = datasets.SplitDict({"train": datasets.SplitInfo("train", 10, count)})
    table = pa.table({"id": range(count), "label": [1] * count})
    dataset = Dataset(table, info, datasets.Split.TEST).cast_column("label", ClassLabel(2))
    return dataset.with_format("numpy", ["id"], output_all_columns=True, dtype="float32")


@pytest.mark.parametrize("way", ["saved", "migrated", "not migrated"])
@pytest.mark.parametrize("is_dict", [False, True])
def test_the_kind_format_and_info_come_back(tmp_path, out, way, is_dict):
    data = DatasetDict({"dev-2": rich(3), "train": numbered(0, 2)}) if is_dict else rich(3)
    data.save_to_disk(tmp_path / "stock")
    with warnings_allowed():
        hfx.save(data, out) if way == "saved" else data.save_to_disk(out)
        if way == "migrated":
            hfx.migrate(out)
    opened, expected = hfx.load_from_disk(out), datasets.load_from_disk(tmp_path / "stock")
    assert type(opened) is type(expected)
    if is_dict:
        assert list(opened) == list(expected)
        assert list(map(described, opened.values())) == list(map(described, expected.values()))
        assert described(hfx.load_from_disk(out / "dev-2")) == described(expected["dev-2"])
    else:
        assert described(opened) == described(expected)


def test_local_paths_of_the_author_stay_out(out):
    data = numbered(0, 2)
    data.info.download_checksums = {"/home/ada/secret.csv": {"num_bytes": 1, "checksum": None}}
    hfx.save(data, out)
    assert not any(b"/home/ada" in content for content in contents(out).values())


def test_a_transform_is_left_behind_and_a_missing_library_is_a_warning(out, tmp_path):
    hfx.save(numbered(0, 2).with_transform(lambda batch: {"x": batch["id"]}), out)
    assert hfx.load_from_disk(out)[1] == {"id": 1, "text": ""}
    numbered(0, 2).save_to_disk(saved := tmp_path / "saved")
    state = json.loads((saved / "state.json").read_bytes())
    (saved / "state.json").write_text(json.dumps(state | {"_format_type": "jax"}))
    hfx.migrate(saved)
    with pytest.warns(UserWarning, match="format 'jax' was not set"):
        assert hfx.load_from_disk(saved)[1]["id"] == 1


def test_a_dict_of_one_split_stays_a_dict(out, tmp_path):
    for data in numbered(0, 2), pa.table({"id": [0, 1]}):
        hfx.save({"train": data}, out)
        assert hfx.load_from_disk(out).num_rows == {"train": 2}
        hfx.save(data, out)
        assert hfx.load_from_disk(out).num_rows == {"train": 2}
        hfx.save(data, tmp_path / "alone")
        assert hfx.load_from_disk(tmp_path / "alone").num_rows == 2


def test_splits_that_were_widened_get_their_own_features_back(out):
    narrow = {
        "n": pa.array([1], pa.int8()),
        "half": pa.array([0.5], pa.float32()),
        "day": pa.array([3], pa.date32()),
        "s": [[{"a": 1, "none": None}]],
        "price": [7],
    }
    wide = {
        "n": [0.5],
        "half": [0.1],
        "day": pa.array([0], pa.date64()),
        "s": [[{"a": 0.5, "none": ["y"]}]],
        "price": [Decimal("0.25")],
    }
    data = DatasetDict(test=Dataset(pa.table(narrow)), train=Dataset(pa.table(wide)))
    with warnings_allowed():
        hfx.save(data, out)
    assert list(load_dataset(str(out))) == ["test", "train"]
    for name, opened in hfx.load_from_disk(out).items():
        assert described(opened) == described(data[name])
        assert values(opened.data.table) == values(data[name])


def test_a_split_may_lack_one_of_the_columns(out):
    with warnings_allowed():
        hfx.save({"train": numbered(0, 2), "test": numbered(0, 1).remove_columns("text")}, out)
    opened = hfx.load_from_disk(out, columns=["text", "id"])
    assert opened.column_names == {"train": ["text", "id"], "test": ["id"]}


def test_a_second_split_makes_a_dict(out):
    hfx.save(numbered(0, 2), out)
    hfx.save(numbered(2, 4), out, append=True)
    assert list(hfx.load_from_disk(out)["id"]) == span(0, 4)
    hfx.save(numbered(4, 5), out, split="test")
    opened = hfx.load_from_disk(out)
    assert (opened.num_rows, opened["test"].split) == ({"train": 4, "test": 1}, "test")


@pytest.mark.parametrize("is_saved", [False, True])
def test_splits_columns_and_memory(out, is_saved):
    data = splits(train=(0, 10), test=(10, 13))
    data.save_to_disk(out) if is_saved else hfx.save(data, out)
    wanted = {"test": span(10, 13), "train[:20%]": [0, 1], "train[-2:]+test[:1]": [8, 9, 10]}
    for split, ids in (wanted | {"all": span(0, 13), "train[3:3]": []}).items():
        assert list(hfx.load_from_disk(out, split=split)["id"]) == ids
    assert hfx.load_from_disk(out, split=datasets.Split.TEST, columns=["id"])[0] == {"id": 10}
    assert hfx.load_from_disk(out, columns=["text", "id"])["test"].column_names == ["text", "id"]
    kept = hfx.load_from_disk(out, True)
    shutil.rmtree(out)
    assert (list(kept["train"]["id"]), kept["train"].cache_files) == (span(0, 10), [])


def test_refusals_name_what_there_is(out, tmp_path):
    hfx.save(numbered(0, 2), out, config_name="de")
    assert len(hfx.load_from_disk(out)) == 2
    hfx.save(numbered(0, 3), out, config_name="fr")
    assert len(hfx.load_from_disk(out, name="fr")) == 3
    for arguments, message in [
        ({"name": "it"}, "no config 'it'.*de, fr"),
        ({"name": "de", "split": "dev"}, "no split 'dev'.*train"),
        ({"name": "de", "split": "train[a]"}, "not a range of rows"),
        ({"name": "de", "columns": ["x"]}, "no column 'x'.*'id', 'text'"),
    ]:
        with pytest.raises(hfx.HfxError, match=message):
            hfx.load_from_disk(out, **arguments)
    (tmp_path / "lines").mkdir()
    (tmp_path / "lines/a.jsonl").write_text("{}")
    for path, message in [("", "several datasets"), ("no", "no files"), ("lines", "no Parquet")]:
        with pytest.raises(hfx.HfxError, match=message):
            hfx.load_from_disk(tmp_path / path)


@pytest.mark.parametrize("release", ["1.2.1", "1.6.2", "1.18.4", "2.14.4", "5.2.0"])
def test_old_directories_open_as_they_migrate(release, tmp_path):
    folders = (FIXTURES / "saved" / release / name for name in OLD_CASES)
    for folder in filter(lambda folder: folder.exists(), folders):
        with warnings_allowed():
            hfx.migrate(folder, tmp_path / folder.name)
        before, after = hfx.load_from_disk(folder), hfx.load_from_disk(tmp_path / folder.name)
        assert type(before) is type(after)
        pairs = (
            zip(before.values(), after.values(), strict=True)
            if isinstance(before, dict)
            else [(before, after)]
        )
        for one, other in pairs:
            assert described(one) == described(other)


OLD_CASES = "array2d", "empty_split", "format", "image", "multishard", "nested", "train_test_split"


@pytest.mark.parametrize("name", ["corpus", "episodes", "migrated", "saved"])
def test_exports_of_the_first_release_open(name):
    folder = FIXTURES / "format-1" / name
    for config in {split.config for split in hfx.verify(folder).splits.values()}:
        opened, stock = hfx.load_from_disk(folder, name=config), hfx.load(folder, config)
        assert isinstance(opened, DatasetDict)
        assert {key: (each.features, values(each)) for key, each in opened.items()} == {
            key: (each.features, values(each)) for key, each in stock.items()
        }


def test_a_pushed_dataset_opens_as_stock_loads_it(out):
    (out / "data").mkdir(parents=True)
    for number in range(2):
        rows = rich(3).with_format(None)
        rows.to_parquet(out / f"data/train-0000{number}-of-00002.parquet")
    for card in (b"# No YAML", PUSHED_CARD):
        (out / "README.md").write_bytes(card)
        opened, stock = hfx.load_from_disk(out)["train"], load_dataset(str(out))["train"]
        assert (opened.features, values(opened)) == (stock.features, values(stock))


def test_files_folders_globs_and_partitions_of_other_tools(out):
    for name, columns in {
        "lang=de/2": {"id": [0]},
        "lang=de/10": {"id": [1], "new": ["x"]},
        "lang=fr/0": {"id": [2]},
    }.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), out / f"{name}.parquet")
    (out / "_SUCCESS").touch()
    whole = hfx.load_from_disk(out, split="train")
    assert whole[[2, 0, 1]] == {
        "id": [2, 0, 1],
        "lang": ["fr", "de", "de"],
        "new": [None, None, "x"],
    }
    assert hfx.load_from_disk(out / "lang=fr/0.parquet")["train"][:] == {"id": [2]}
    assert list(hfx.load_from_disk(f"{out}/lang=de/*.parquet")["train"]["id"]) == [0, 1]


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/0"])
@pytest.mark.parametrize(
    "card", ["", "---\nconfigs:\n- config_name: a\n  data_files: '*.parquet'\n---"]
)
def test_a_table_whose_log_hides_rows_is_refused(out, log, card):
    (out / log).parent.mkdir(parents=True)
    (out / log).write_text("{}")
    (out / "README.md").write_text(card)
    pq.write_table(pa.table({"id": [1]}), out / "part-0.parquet")
    for path, call in itertools.product([out, f"{out}/*.parquet"], [hfx.load_from_disk, hfx.files]):
        with pytest.raises(hfx.HfxError, match=r"(Delta|Iceberg|Hudi) table"):
            call(path)


def test_the_files_are_in_row_order(out, tmp_path):
    hfx.save(splits(train=(0, 30), test=(30, 32)), out, num_shards={"train": 12, "test": 1})
    hfx.save(numbered(32, 34), out, split="train", append=True)

    def ids(files):
        return [n for file in files for n in pq.read_table(file)["id"].to_pylist()]

    assert ids(hfx.files(out, split="train")) == [*span(0, 30), 32, 33]
    assert ids(hfx.files(out, "default")) == [*span(0, 30), 32, 33, 30, 31]
    numbered(0, 1).save_to_disk(tmp_path / "saved")
    with pytest.raises(hfx.HfxError, match="hfx migrate"):
        hfx.files(tmp_path / "saved")


def test_the_summary_names_both_ways_to_load(out):
    export = hfx.save(numbered(0, 2), out, config_name="de")
    assert len(eval(export.open_call)) == 2
    assert export.load_call in str(export)
    assert export.open_call in str(export)
    assert "hfx.load_from_disk(" in export._repr_html_()
